"""Evaluating the policy in a run folder."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from mex_torch.envs.make import make_env
from mex_torch.measure.evaluation import Evaluation, evaluate
from mex_torch.policy import load
from mex_torch.run.folder import RunFolder
from mex_torch.run.seeds import split_seed
from mex_torch.settings import resolve


def evaluate_run(run_dir: Path, changes: dict[str, Any]) -> Evaluation:
    """With no `changes` to the run's settings, this repeats its final evaluation."""
    settings = resolve(RunFolder(run_dir).read_settings().model_dump() | changes)
    torch.set_num_threads(settings.threads)
    policy = load(run_dir)
    seed = split_seed(settings.seed).evaluation
    with closing(make_env(settings.env, settings.env_kwargs)) as env:
        return evaluate(policy, env, settings.eval_episodes, seed, settings.eval_max_steps)
