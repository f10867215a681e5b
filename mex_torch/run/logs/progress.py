"""Progress for the person watching: a bar in a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mex_torch.run.collect.collector import Episode, Step
from mex_torch.settings.text import figure

_AVERAGED_EPISODES = 20
_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_BETWEEN_LINES = 10.0
_LONGEST_ESTIMATE = 999 * 86_400  # a run that a callback is to stop may be given any number of steps


class _Console(Console):
    """A console that outlives a closed pipe."""

    def on_broken_pipe(self) -> None:
        """By default rich would exit."""
        self.quiet = True


class Display:
    """Errors in writing are ignored: a closed terminal or pipe must not end a run."""

    def __init__(self, first_step: int, last_step: int, quiet: bool) -> None:
        self._console = _Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._in_terminal = self._console.is_interactive and not quiet
        self._first_step, self._last_step = first_step, last_step
        self._started = self._last_shown = time.monotonic()
        # Redrawn from here, since a refresh thread would contend with training for the interpreter.
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,
            expand=True,
        )
        self._task = self._bar.add_task("", total=last_step, completed=first_step)
        if self._in_terminal:
            self._bar.start()

    def show(self, step: int, text: Callable[[], str], force: bool, untrained: int = 0) -> None:
        """Unless forced, it does nothing if it has just shown something. The speed follows `text`.

        `untrained` is how much of `step` took no work, such as the rest of a run that stopped early.
        """
        now = time.monotonic()
        pause = _SECONDS_BETWEEN_REDRAWS if self._in_terminal else _SECONDS_BETWEEN_LINES
        if now - self._last_shown < pause and not force:
            return
        self._last_shown, status = now, text()
        if speed := (step - untrained - self._first_step) / max(now - self._started, 1e-9):
            left = timedelta(seconds=round(min((self._last_step - step) / speed, _LONGEST_ESTIMATE)))
            status += f"  {speed:,.0f} steps/s  {left} left"
        if self._in_terminal:
            with suppress(OSError):
                self._bar.update(self._task, completed=step, description=status, refresh=True)
        else:
            self.say(status)

    def say(self, line: str) -> None:
        with suppress(OSError, UnicodeEncodeError):
            self._console.print(line)

    def close(self) -> None:
        if self._in_terminal:
            with suppress(OSError):
                self._bar.stop()


class ProgressDisplay(Display):
    """The progress of one run."""

    def __init__(self, first_step: int, last_step: int, quiet: bool) -> None:
        super().__init__(first_step, last_step, quiet)
        self._episodes: deque[Episode] = deque(maxlen=_AVERAGED_EPISODES)
        self._total_reward = 0.0

    def record(self, step: Step) -> None:
        self._total_reward += step.transition.reward
        if step.episode:
            self._episodes.append(step.episode)
        self.show(step.number, lambda: self._status(step.number), force=step.number >= self._last_step)

    def record_updates(self, made: int, left: int) -> None:
        """Of those that come before the first step, whose time does not count towards the steps' speed."""
        self.show(
            self._first_step, lambda: f"learning from the log: update {made:,}/{made + left:,}", not left
        )
        self._started = time.monotonic()

    def _status(self, step: int) -> str:
        if self._episodes:
            returns, lengths = zip(
                *((each.total_reward, each.length) for each in self._episodes), strict=True
            )
            recent = f"return while exploring {figure(fmean(returns), 4)}  length {figure(fmean(lengths), 3)}"
        else:
            recent = f"reward a step {self._total_reward / (step - self._first_step):.4g}"
        return f"step {step:,}/{self._last_step:,}  {recent}"
