"""What a run shows in TensorBoard. docs/runs.md explains each tag."""

import math
import time
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard.summary import hparams, text

from mex_torch.agents.naming import is_default
from mex_torch.measure.evaluation import Evaluation
from mex_torch.run.event_log import EventLog
from mex_torch.run.loop import Step
from mex_torch.settings import Settings
from mex_torch.settings.constants import CONSTANTS

_LOG_EVERY = 250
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
    return {"eval/return": evaluation.mean, **cut}


class Board:
    """Turns steps and evaluations into TensorBoard's scalars."""

    def __init__(
        self, path: Path, settings: Settings, first_step: int, unlogged_rewards: list[float]
    ) -> None:
        first_new_step = first_step + 1 if first_step else 0
        self.events = EventLog(path, first_new_step)
        self._settings = settings
        self.unlogged_rewards = unlogged_rewards
        self._last_log = first_step, time.perf_counter()
        indented = "".join(f"    {line}\n" for line in settings.to_toml().splitlines())
        self.events.add(first_new_step, text("settings", indented))

    def record(self, step: Step) -> None:
        self.unlogged_rewards.append(step.reward)
        if episode := step.episode:
            self.events.add_scalars(
                step.number,
                {
                    "train/return": episode.total_reward,
                    "train/length": episode.length,
                    "value/predicted": episode.predicted.optimistic,
                    "value/achieved": episode.discounted_return,
                    "value/optimism": episode.predicted.optimistic - episode.predicted.plain,
                },
            )
            if measured := episode.measured:
                figures = ((_MEASURED_TAGS[name], value) for name, value in measured._asdict().items())
                self.events.add_scalars(
                    step.number, {tag: value for tag, value in figures if not math.isnan(value)}
                )
        if step.number % _LOG_EVERY == 0 or step.number == self._settings.steps:
            self._log_training(step)

    def record_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self.events.add_scalars(step, evaluation_scalars(evaluation))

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
        self.events.add_scalars(step.number, scalars | step.measurements())

    def close(self) -> None:
        self.events.close()
