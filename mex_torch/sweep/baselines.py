"""Stable-Baselines3's agents as methods of a sweep: its own defaults, with our envs, evaluation and logs."""

import copy
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import gymnasium

from mex_torch.agents.policy import Policy
from mex_torch.agents.torch_state import torch_threads
from mex_torch.envs import normalisers, randomness
from mex_torch.envs.api import numbers_in
from mex_torch.envs.identity import check_same_task
from mex_torch.errors import MexError
from mex_torch.measure.evaluation import Evaluation, Training, evaluate, make_plan, seems_endless
from mex_torch.run.envs import CopyFailed, Envs
from mex_torch.run.folder import RunFolder, make_folder
from mex_torch.run.goal import Goal
from mex_torch.run.logs import figure_log
from mex_torch.run.logs.board import evaluation_scalars
from mex_torch.run.logs.summary import Summary, summarise
from mex_torch.settings import Settings, resolve
from mex_torch.settings.seeds import split_seed

_SMALLEST_IMAGE = 36  # that SB3's convolutions take


def train_baseline(path: Path, given: dict[str, Any], on_step: Callable[[int], None]) -> None:
    """It has no checkpoint, so whatever `path` holds of the same run is played again from the start."""
    folder = RunFolder(path)
    settings = folder.settings_to_resume(given) if folder.is_started else resolve(given)
    if not settings.steps:
        raise MexError(f"{settings.agent} cannot learn from a log. Give --steps at least 1.")
    if (earlier := folder.read_summary()) and earlier["steps"] > settings.steps:
        raise MexError(f"This run has already taken {earlier['steps']:,} steps. Give --steps at least that.")
    with torch_threads(settings.threads), ExitStack() as resources:
        envs = Envs(settings.env, settings, None, resources)
        check_same_task(
            earlier["task"] if earlier else {}, envs.identify_task(), "Sweep into another folder."
        )
        envs.make_copy_if_needed()
        randomness.seed_spaces(envs.training, split_seed(settings.seed).env)
        watcher = _Watcher(envs, settings, folder, on_step)
        make_folder(path, "--out")
        resources.enter_context(folder.locked())
        if not folder.is_started:
            folder.require_unused()
        folder.start_over(settings)
        folder.events.begin(0)
        summary = watcher.train()
        folder.catch_up()
        if not folder.failures():
            folder.write_summary(summary)
        if failures := folder.failures():
            raise MexError(f"{failures[0]} A baseline has no checkpoint to restore it from, so sweep again.")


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
    replay = {} if settings.agent == "sb3-ppo" else {"buffer_size": min(settings.replay_size, settings.steps)}
    seed = split_seed(settings.seed).agent
    try:
        return algorithm(network, env, seed=seed, device=settings.device, **replay)
    except (AssertionError, NotImplementedError) as error:
        raise MexError(f"{settings.agent} cannot learn this env: {str(error).rstrip('.')}.") from error


class _Greedy:
    """A snapshot of the model's policy."""

    def __init__(self, network: Any, statistics: normalisers.Statistics) -> None:
        self._network, self.normalisers = network, statistics

    def predict(self, observation: Any, state: None, action_masks: Any) -> Any:
        action, _ = self._network.predict(observation, deterministic=True)
        return action[()], None  # a discrete action as a number, since some envs hash it


class _BeforeReset(gymnasium.Wrapper):
    """SB3 resets the env before it tells its callback that an episode has ended."""

    def __init__(self, envs: Envs, call: Callable[[], None]) -> None:
        super().__init__(envs.training)
        self._carried, self._call = envs.carried, call

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._call()
        result = self.env.reset(seed=seed, options=options)
        if not self._carried.has_been_reset:
            self._carried.after_first_reset()
        return result


class _Watcher:
    """As for our agents, an evaluation that could disturb the training episode waits for its end."""

    def __init__(
        self, envs: Envs, settings: Settings, folder: RunFolder, on_step: Callable[[int], None]
    ) -> None:
        self._envs, self._settings, self._folder, self._on_step = envs, settings, folder, on_step
        self._goal = Goal(settings)
        self._episodes = self._longest = self._last_end = 0
        self._waiting: list[tuple[_Greedy, Training]] = []
        self._evaluation: Evaluation | None = None  # of the current step, if it has had one
        self._is_solved = False
        self._model = _model(_BeforeReset(envs, self._play_waiting), settings)
        self._blank = copy.deepcopy(self._model.policy)  # once it has acted, it cannot be copied

    def train(self) -> Summary:
        start = time.monotonic()
        self._model.learn(self._settings.steps, callback=self._goes_on)
        if self._settings.eval_episodes and not self._evaluation:
            self._request()
        self._play_waiting()
        return summarise(
            self._settings,
            self._envs,
            self._evaluation,
            steps=self._model.num_timesteps,
            episodes=self._episodes,
            seconds=time.monotonic() - start,
            solved=self._goal.is_met(self._episodes, self._evaluation),
        )

    def _goes_on(self, variables: dict[str, Any], _: Any) -> bool:
        step, settings, envs = self._model.num_timesteps, self._settings, self._envs
        if not self._is_solved:
            self._evaluation = None
        if variables["dones"][0]:
            self._end_episode(step, variables["infos"][0])
        self._on_step(step)
        if (
            settings.eval_episodes
            and settings.eval_every
            and step % settings.eval_every == 0
            and not self._is_solved
        ):
            self._request()
        is_endless = seems_endless(envs.training, step - self._last_end, self._longest)
        if envs.copy_is_independent or (envs.copy and is_endless):
            self._play_waiting()
        return step < settings.steps and not (self._is_solved or self._goal.is_met(self._episodes, None))

    def _end_episode(self, step: int, info: dict[str, Any]) -> None:
        self._episodes += 1
        self._goal.end_episode(info)
        total, length = info["episode"]["r"], info["episode"]["l"]
        self._longest, self._last_end = max(self._longest, length), step
        self._folder.episodes.append(step, total, length)
        self._folder.events.add_scalars(step, {"train/return": total, "train/length": length})
        own = numbers_in(info)
        own.pop("TimeLimit.truncated", None)  # SB3 adds it
        self._record_figures(step, figure_log.tagged(figure_log.TRAINING, own))

    def _record_figures(self, step: int, figures: dict[str, float]) -> None:
        if figures:
            self._folder.events.add_scalars(step, figures)
            self._folder.figures.add(step, figures)

    def _request(self) -> None:
        step = self._model.num_timesteps
        if not self._waiting or self._waiting[-1][1].steps < step:
            network = copy.deepcopy(self._blank)
            network.load_state_dict(self._model.policy.state_dict())
            policy = _Greedy(network, normalisers.statistics(self._envs.training))
            self._waiting.append((policy, Training(step, self._longest)))

    def _play_waiting(self) -> None:
        settings, seed = self._settings, split_seed(self._settings.seed).evaluation
        while self._waiting:
            policy, training = self._waiting[0]
            try:
                with self._envs.evaluating(is_last=False) as (env, after_reset):
                    plan = make_plan(settings, env, training)
                    evaluation = evaluate(
                        cast(Policy, policy), env, settings, plan, seed, lambda _: after_reset()
                    )
            except CopyFailed:
                continue
            del self._waiting[0]
            self._folder.evaluations.append(training.steps, evaluation.mean, evaluation.cut_short)
            self._folder.events.add_scalars(training.steps, evaluation_scalars(evaluation))
            self._record_figures(training.steps, figure_log.tagged(figure_log.EVALUATION, evaluation.info))
            is_reached = self._goal.is_reached_by(evaluation)
            if training.steps == self._model.num_timesteps:
                self._evaluation, self._is_solved = evaluation, is_reached
            elif is_reached:
                self._request()  # that policy had waited, and it is the current one that counts
