"""Evaluating the policy in a run folder."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from mex_torch.envs.actions import actions_of
from mex_torch.envs.make import make_env
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError
from mex_torch.measure.evaluation import Evaluation, evaluate
from mex_torch.measure.gif import GifRecorder
from mex_torch.policy import load
from mex_torch.run.folder import BEST_POLICY_FILE, RunFolder
from mex_torch.run.seeds import split_seed
from mex_torch.settings import resolve


def evaluate_run(run_dir: Path, best: bool, gif: Path | None, changes: dict[str, Any]) -> Evaluation:
    """With no `changes` to the run's settings, this repeats its final evaluation, or its best."""
    stored = RunFolder(run_dir).read_settings()
    settings = resolve(stored.model_dump() | changes)
    if gif is not None:
        if gif.suffix.lower() != ".gif" or not gif.parent.is_dir():
            raise MexError(f"Cannot write {gif}. Give a name that ends in .gif, in a folder that exists.")
        settings = settings.model_copy(
            update={"env_kwargs": settings.env_kwargs | {"render_mode": "rgb_array"}}
        )
    torch.set_num_threads(settings.threads)
    policy = load(run_dir / BEST_POLICY_FILE if best else run_dir)
    # Built from the run's own seed, so that another --seed gives new episodes of the same task.
    with closing(make_env(settings.env, settings, split_seed(stored.seed).construction)) as env:
        trained_on = policy.state_dict()
        layouts = Observations.of(env.observation_space).layout, actions_of(env.action_space).layout
        if layouts != (trained_on["observations"], trained_on["actions"]):
            raise MexError("The env's spaces differ from those this policy was trained on. Use the same env.")
        seed = split_seed(settings.seed).evaluation
        if gif is None:
            return evaluate(policy, env, settings, seed, lambda episode: None)
        recorder = GifRecorder(env)
        evaluation = evaluate(policy, env, settings, seed, recorder.watch)
        recorder.save(gif)
        return evaluation
