"""What a run shows in TensorBoard. docs/runs.md lists the tags."""

import math
import re
import time
from statistics import fmean

from torch.utils.tensorboard.summary import hparams, image, text

from mex_torch.agents.agent import Agent
from mex_torch.agents.naming import is_default
from mex_torch.envs.api import numbers_in
from mex_torch.measure.evaluation import Evaluation
from mex_torch.run.collect.collector import Step
from mex_torch.run.folder import RunFolder
from mex_torch.run.logs import figure_log
from mex_torch.run.logs.action_figures import action_histograms, action_noise
from mex_torch.run.logs.optimism_map import optimism_map
from mex_torch.settings.constants import CONSTANTS

_LOG_EVERY, _ACTIONS_EVERY = 250, 1_000
_FIRST_MAP, _MAP_STEPS = 1_000, re.compile("[12468]0{3,}")  # a picture is slow, so they get ever rarer
_MEASURED_TAGS = {
    "regret": "regret/episode",
    "total_regret": "regret/total",
    "prediction_error": "regret/prediction_error",
    "bias": "regret/bias",
    "played_regret": "regret/played",
    "training_error": "gec/training_error",
    "gec": "gec/lower_bound",
    "gec_ratio": "gec/ratio",
}


def evaluation_scalars(evaluation: Evaluation) -> dict[str, float]:
    cut = {"eval/cut_short": evaluation.cut_short} if evaluation.cut_short else {}
    play = evaluation.play
    endings = {"eval/length": play.length, "eval/terminated": play.terminated} if play else {}
    success = {} if evaluation.success is None else {"eval/success": evaluation.success}
    return {"eval/return": evaluation.mean, **cut, **endings, **success}


class Board:
    """Turns steps and evaluations into TensorBoard's scalars and pictures, and the user's own figures."""

    def __init__(
        self, folder: RunFolder, agent: Agent, first_step: int, unlogged_rewards: list[float]
    ) -> None:
        self._agent, self._figures, settings = agent, folder.figures, agent.settings
        first_new_step = first_step + 1 if first_step else 0
        self.events = folder.events
        self.events.begin(first_new_step)
        self._settings = settings
        self.unlogged_rewards = unlogged_rewards
        self._last_log = first_step, time.perf_counter()
        indented = "".join(f"    {line}\n" for line in settings.to_toml().splitlines())
        self.events.add(first_new_step, text("settings", indented))

    def record(self, step: Step) -> None:
        self.unlogged_rewards.append(step.transition.reward)
        if episode := step.episode:
            self.events.add_scalars(
                step.number,
                {
                    "train/return": episode.total_reward,
                    "train/length": episode.length,
                    "train/terminated": float(step.transition.terminated),
                    "value/predicted": episode.predicted.optimistic,
                    "value/achieved": episode.achieved,
                    "value/optimism": episode.predicted.optimistic - episode.predicted.plain,
                },
            )
            self.record_figures(step.number, figure_log.TRAINING, numbers_in(step.info))
            if measured := episode.measured:
                figures = ((_MEASURED_TAGS[name], value) for name, value in measured._asdict().items())
                self.events.add_scalars(
                    step.number, {tag: value for tag, value in figures if not math.isnan(value)}
                )
        if step.number % _LOG_EVERY == 0 or step.number == self._settings.steps:
            self._log_training(step)
            if step.number % _ACTIONS_EVERY == 0 or step.number == self._settings.steps:
                for summary in action_histograms(self._agent, min(step.number, _ACTIONS_EVERY)):
                    self.events.add(step.number, summary)
            is_due = (
                _MAP_STEPS.fullmatch(str(step.number)) or step.number == self._settings.steps >= _FIRST_MAP
            )
            if is_due and (picture := optimism_map(self._agent)) is not None:
                self.events.add(step.number, image("exploration/map", picture, dataformats="HWC"))

    def record_figures(self, step: int, prefix: str, figures: dict[str, float] | None) -> None:
        if figures:
            self.events.add_scalars(step, tagged := figure_log.tagged(prefix, figures))
            self._figures.add(step, tagged)

    def record_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self.events.add_scalars(step, evaluation_scalars(evaluation))
        self.record_figures(step, figure_log.EVALUATION, evaluation.info)

    def record_result(self, step: int, mean_return: float) -> None:
        """A row in the HParams tab, where finished runs are compared."""
        values = {
            name: value if isinstance(value, int | float) and math.isfinite(value) else str(value)
            for name, value in self._settings.model_dump().items()
            if name not in CONSTANTS or not is_default(self._settings, name)
        }
        result = {"eval/final_return": mean_return}
        # With no declared experiment, TensorBoard shows first the settings in which the runs differ.
        _, start, end = hparams(values, result)
        self.events.add(step, start)
        self.events.add(step, end)
        self.events.add_scalars(step, result)

    def _log_training(self, step: Step) -> None:
        (last_step, last_time), now = self._last_log, time.perf_counter()
        scalars = {
            "speed/steps_per_second": (step.number - last_step) / (now - last_time),
            "train/reward_per_step": fmean(self.unlogged_rewards),
        }
        self.unlogged_rewards, self._last_log = [], (step.number, now)
        if terms := step.terms:
            scalars["objective/value"] = terms.value.mean().item() / float(terms.data_size)
            scalars["objective/loss"] = terms.mean_loss.mean().item()
        self.events.add_scalars(step.number, scalars | step.measurements() | action_noise(self._agent))
