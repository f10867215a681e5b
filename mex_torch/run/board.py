"""What a run shows in TensorBoard. docs/runs.md explains each tag."""

import math
import time
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from mex_torch.objective import Terms
from mex_torch.run.loop import Step
from mex_torch.settings import Settings

_LOG_EVERY = 250
_FLUSH_SECONDS = 5


class Board:
    def __init__(self, path: Path, settings: Settings, first_step: int) -> None:
        # The purge hides what a killed run logged after its checkpoint. Fresh runs purge too,
        # because TensorBoard's reader ignores the first purge that it meets.
        first_new_step = first_step + 1 if first_step else 0
        self._writer = SummaryWriter(path, purge_step=first_new_step, flush_secs=_FLUSH_SECONDS)
        self._settings = settings
        self._terms: Terms | None = None
        self._last_log = first_step, time.perf_counter()
        indented = "".join(f"    {line}\n" for line in settings.to_toml().splitlines())
        self._writer.add_text("settings", indented, first_new_step)

    def record(self, step: Step) -> None:
        self._terms = step.terms or self._terms
        if episode := step.episode:
            self._log(
                step.number,
                {
                    "train/return": episode.total_reward,
                    "train/length": episode.length,
                    "value/predicted": episode.predicted.optimistic,
                    "value/achieved": episode.discounted_return,
                    "value/optimism": episode.predicted.optimistic - episode.predicted.plain,
                },
            )
        if step.number % _LOG_EVERY == 0 or step.number == self._settings.steps:
            self._log_training(step.number)

    def record_evaluation(self, step: int, mean_return: float) -> None:
        self._log(step, {"eval/return": mean_return})

    def record_result(self, step: int, mean_return: float) -> None:
        """A row in the HParams tab, where finished runs are compared."""
        values = {
            name: value if isinstance(value, int | float) and math.isfinite(value) else str(value)
            for name, value in self._settings.model_dump().items()
        }
        self._writer.add_hparams(values, {"eval/final_return": mean_return}, run_name=".", global_step=step)

    def _log_training(self, step: int) -> None:
        (last_step, last_time), now = self._last_log, time.perf_counter()
        self._last_log = step, now
        scalars = {"speed/steps_per_second": (step - last_step) / (now - last_time)}
        if terms := self._terms:
            scalars["objective/value"] = terms.value.mean().item() / terms.data_size
            scalars["objective/loss"] = terms.mean_loss.mean().item()
        self._log(step, scalars)

    def _log(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
