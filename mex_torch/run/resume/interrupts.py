"""Deferring Ctrl-C, SIGTERM and SIGHUP to the end of a step, where a run can be saved whole."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Self

# `timeout` and other launchers pass on a signal that the whole process group has just received.
_ECHO_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and it can be resumed."""

    def __init__(self, run_dir: Path, step: int, saved_step: int, signal_number: int) -> None:
        saved = "and saved" if step == saved_step else f"with a checkpoint from step {saved_step:,}"
        super().__init__(f"Stopped at step {step:,}, {saved} in {run_dir}.")
        self.add_note(f"To go on, call train again with resume={str(run_dir)!r}.")
        self.run_dir = run_dir
        self.signal_number = signal_number


class Signalled(BaseException):
    """Carries a deferred signal out of the loop. `DeferredSignals.check` raises it."""


class DeferredSignals:
    """Holds the first signal back. A second one interrupts at once, in case the env hangs."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous_handlers: dict[int, Any] = {}

    def check(self) -> None:
        if self.received:
            raise Signalled

    def __enter__(self) -> Self:
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Windows has no SIGHUP, and under nohup it is to be ignored.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                numbers.append(signal.SIGHUP)
            self._previous_handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
