"""`mex_torch.train`: from what the user asked for to a finished run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import torch

from mex_torch.agents.table import build_agent
from mex_torch.envs.known import time_limit
from mex_torch.envs.make import PYTHON_OBJECT, EnvSource, make_env
from mex_torch.envs.randomness import seeded_globals
from mex_torch.errors import MexError
from mex_torch.parsing import read_toml
from mex_torch.policy import Policy
from mex_torch.run.callbacks import Callback, callback_list
from mex_torch.run.evaluator import Evaluator
from mex_torch.run.folder import RunFolder
from mex_torch.run.interrupts import DeferredSignals
from mex_torch.run.loop import Loop
from mex_torch.run.player import Player
from mex_torch.run.runner import Runner
from mex_torch.run.seeds import split_seed
from mex_torch.settings import Settings, resolve

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    run_dir: Path
    policy: Policy
    summary: dict[str, Any]  # as in summary.json


def train(
    agent: str | None = None,
    env: EnvSource | None = None,
    *,
    run_dir: AnyPath | None = None,
    resume: AnyPath | None = None,
    config: AnyPath | None = None,
    quiet: bool = False,
    callbacks: Callback | Iterable[Callback] = (),
    **settings: Any,
) -> Run:
    """Train `agent` (default "mex-mf") on `env`: a Gymnasium id, an instance, or a function that makes one.

    Each callback is called with an event after every step, and may call its `stop()`.
    The other arguments are the command line's flags, such as `steps=30_000, seed=0, eta=2.0`.
    Raises `MexError` for bad input. On Ctrl-C it saves the run, and then raises `KeyboardInterrupt`.
    """
    callbacks = callback_list(callbacks)
    given = (read_toml(Path(config)) if config is not None else {}) | settings
    if agent is not None:
        given["agent"] = agent
    if isinstance(env, str):
        given["env"] = env
    elif env is not None and resume is None:
        given["env"] = PYTHON_OBJECT
    if resume is not None and run_dir is not None and Path(resume).resolve() != Path(run_dir).resolve():
        raise MexError("A resumed run stays in its own folder. Drop --run-dir.")
    resumed = None if resume is None else RunFolder(Path(resume))
    resolved = resumed.settings_to_resume(given) if resumed else resolve(given)
    source = resolved.env if env is None else env
    place = resumed or (None if run_dir is None else Path(run_dir))
    with torch_threads(resolved.threads), ExitStack() as resources:
        runner = open_run(source, resolved, place, callbacks, DeferredSignals(), resources)
        for _ in resources.enter_context(closing(runner.run(quiet))):
            pass
        return Run(runner.folder.path, runner.loop.agent.policy(), runner.summary)


def open_run(
    source: EnvSource,
    settings: Settings,
    place: RunFolder | Path | None,
    callbacks: list[Callback],
    signals: DeferredSignals,
    resources: ExitStack,
) -> Runner:
    """A `RunFolder` is resumed. Otherwise `place` is where a new run goes, by default under runs/."""
    settings.to_toml()  # fails here, before anything is written, if the settings cannot be saved
    seeds = split_seed(settings.seed)
    train_env, eval_env = _open_envs(source, settings, seeds.construction, resources)
    resources.enter_context(seeded_globals(seeds.env))
    spaces = train_env.observation_space, train_env.action_space
    learner = build_agent(*spaces, settings, seeds.agent, time_limit(train_env))
    resources.callback(learner.close)
    player = Player(train_env, learner.observations, learner.actions, learner.settings)
    loop = Loop(learner, resources.enter_context(closing(player)), seeds.env)

    folder = place if isinstance(place, RunFolder) else RunFolder.create(place, settings)
    resources.enter_context(folder.locked())
    runner = Runner(loop, Evaluator(loop, eval_env, folder), folder, callbacks, signals)
    if folder is place:
        folder.read_checkpoint(runner.load_state_dict)
    else:
        folder.require_unused()
    return runner


def _open_envs(
    source: EnvSource, settings: Settings, seed: int, stack: ExitStack
) -> tuple[gymnasium.Env, gymnasium.Env | None]:
    """An env to train in, and one to evaluate in if a second can be made. An instance is left open."""
    train_env = make_env(source, settings, seed)
    if isinstance(source, gymnasium.Env):
        return train_env, None
    stack.enter_context(closing(train_env))
    eval_env = make_env(source, settings, seed)
    # A factory such as `lambda: env` hands out one env twice.
    if eval_env.unwrapped is train_env.unwrapped:
        return train_env, None
    return train_env, stack.enter_context(closing(eval_env))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
