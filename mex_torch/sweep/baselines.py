"""Stable-Baselines3's agents as methods of a sweep: its own defaults, with our envs, evaluation and logs."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import gymnasium

from mex_torch.envs.make import make_env
from mex_torch.errors import MexError
from mex_torch.measure.evaluation import Evaluation, evaluate
from mex_torch.policy import Policy
from mex_torch.run import event_log
from mex_torch.run.folder import RunFolder, make_folder
from mex_torch.run.goal import Goal
from mex_torch.run.seeds import split_seed
from mex_torch.run.summary import Summary, summarise
from mex_torch.run.training import torch_threads
from mex_torch.settings import Settings, resolve

_SMALLEST_IMAGE = 36  # that SB3's convolutions take
_STEPS_BETWEEN_REPORTS = 50


def train_baseline(path: Path, given: dict[str, Any], on_step: Callable[[int], None]) -> None:
    """It has no checkpoint, so whatever `path` holds of the same run is played again from the start."""
    folder = RunFolder(path)
    settings = folder.settings_to_resume(given) if folder.is_started else resolve(given)
    if (earlier := folder.read_summary()) and earlier["steps"] > settings.steps:
        raise MexError(f"This run has already taken {earlier['steps']:,} steps. Give --steps at least that.")
    with torch_threads(settings.threads), ExitStack() as resources:
        seed = split_seed(settings.seed).construction
        env, eval_env = (
            resources.enter_context(closing(make_env(settings.env, settings, seed))) for _ in range(2)
        )
        model = _model(env, settings)
        make_folder(path, "--out")
        resources.enter_context(folder.locked())
        if not folder.is_started:
            folder.require_unused()
        folder.start_over(settings)
        with closing(event_log.EventLog(path, 0)) as events:
            summary = _Watcher(model, eval_env, settings, folder, events, on_step).train()
            events.sync()
        folder.write_summary(summary)


def _model(env: gymnasium.Env, settings: Settings) -> Any:
    try:
        import stable_baselines3
        from stable_baselines3.common.preprocessing import is_image_space
    except ImportError:
        raise MexError(
            f"{settings.agent} needs Stable-Baselines3. Run: pip install stable-baselines3"
        ) from None
    space, network = env.observation_space, "MlpPolicy"
    if isinstance(space, gymnasium.spaces.Dict):
        network = "MultiInputPolicy"
    elif is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_IMAGE:
        network = "CnnPolicy"
    algorithm = getattr(stable_baselines3, settings.agent.removeprefix("sb3-").upper())
    # No more than the run can fill, since SB3 allocates its replay at once.
    capacity = min(settings.replay_size, settings.steps)
    seed = split_seed(settings.seed).agent
    try:
        return algorithm(network, env, buffer_size=capacity, seed=seed, device=settings.device)
    except (AssertionError, NotImplementedError) as error:
        raise MexError(f"{settings.agent} cannot learn this env: {str(error).rstrip('.')}.") from error


class _Greedy:
    def __init__(self, model: Any) -> None:
        self._model = model

    def predict(self, observation: Any, state: None, action_masks: Any) -> Any:
        action, _ = self._model.predict(observation, deterministic=True)
        return action[()], None  # a discrete action as a number, since some envs hash it


class _Watcher:
    def __init__(
        self,
        model: Any,
        eval_env: gymnasium.Env,
        settings: Settings,
        folder: RunFolder,
        events: event_log.EventLog,
        on_step: Callable[[int], None],
    ) -> None:
        self._model, self._eval_env, self._settings = model, eval_env, settings
        self._folder, self._events, self._on_step = folder, events, on_step
        self._goal = Goal(settings)
        self._episodes = 0
        self._evaluation: Evaluation | None = None  # of the current step, if it has had one

    def train(self) -> Summary:
        start = time.monotonic()
        self._model.learn(self._settings.steps, callback=self._goes_on)
        evaluation = self._evaluation or self._evaluate()
        return summarise(
            self._settings,
            self._eval_env,
            evaluation,
            steps=self._model.num_timesteps,
            episodes=self._episodes,
            seconds=time.monotonic() - start,
            solved=self._goal.is_met(self._episodes, evaluation),
        )

    def _goes_on(self, variables: dict[str, Any], _: Any) -> bool:
        step, every = self._model.num_timesteps, self._settings.eval_every
        if variables["dones"][0]:
            self._end_episode(step, variables["infos"][0])
        if step % _STEPS_BETWEEN_REPORTS == 0:
            self._on_step(step)
        self._evaluation = self._evaluate() if every and step % every == 0 else None
        return step < self._settings.steps and not self._goal.is_met(self._episodes, self._evaluation)

    def _end_episode(self, step: int, info: dict[str, Any]) -> None:
        self._episodes += 1
        self._goal.end_episode(info)
        total, length = info["episode"]["r"], info["episode"]["l"]
        self._folder.append_episode(self._episodes, step, total, length)
        self._events.add_scalars(step, {"train/return": total, "train/length": length})

    def _evaluate(self) -> Evaluation:
        policy, seed = cast(Policy, _Greedy(self._model)), split_seed(self._settings.seed).evaluation
        evaluation = evaluate(policy, self._eval_env, self._settings, seed, lambda episode: None)
        self._events.add_scalars(self._model.num_timesteps, {"eval/return": evaluation.mean})
        return evaluation
