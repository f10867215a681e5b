"""Deferring Ctrl-C and SIGTERM to the end of a step, where a run can be saved whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and it has been saved."""

    def __init__(self, run_dir: Path, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped at step {step:,}, and saved in {run_dir}.")
        self.run_dir = run_dir
        self.signal_number = signal_number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals received. A second one interrupts at once, in case the env hangs."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    # Python lets only the main thread handle signals.
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
