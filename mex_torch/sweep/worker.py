"""The process that trains one run of a sweep, or a stack of them. `process.py` starts it.

It reads its runs from its input. It stops, saving them, when the sweep deletes its permit file or dies.
It answers in lines of JSON, and prints everything else to its log.
"""

import json
import os
import signal
import sys
import threading
import time
import tomllib
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from mex_torch.errors import MexError
from mex_torch.settings import BASELINES

_SECONDS_BETWEEN_POLLS = 0.1
_WARNINGS_SENT = 10  # the rest stay in the log, since an env may word a new one at every step


def main() -> None:
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    request = json.load(sys.stdin)
    runs = {Path(folder): tomllib.loads(text) for folder, text in request["runs"].items()}
    threading.Thread(
        target=_stop_with_sweep, args=[Path(request["permit"]), request["parent"]], daemon=True
    ).start()

    from mex_torch.run.lockstep import Ending, train_together
    from mex_torch.sweep.baselines import train_baseline

    def answer(folder: Path, **news: Any) -> None:
        with suppress(OSError):
            os.write(answers, json.dumps([str(folder), news]).encode() + b"\n")

    def on_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"warning: {message}", file=sys.stderr)
        if str(message) not in warned and len(warned) < _WARNINGS_SENT:
            warned.append(str(message))
            answer(next(iter(runs)), warnings=warned)

    def on_step(folder: Path, step: int) -> None:
        answer(folder, step=step)

    def on_end(folder: Path, ending: Ending) -> None:
        if ending is None:
            answer(folder, finished=True)
        elif isinstance(ending, MexError):
            print(f"{folder.name}: {ending}", file=sys.stderr)
            answer(folder, error=str(ending))
        elif isinstance(ending, Exception):
            traceback.print_exception(ending)
            answer(folder, error=f"{type(ending).__name__}: {ending}")

    warned: list[str] = []
    warnings.showwarning = on_warning
    if next(iter(runs.values())).get("agent") not in BASELINES:
        train_together(runs, on_step, on_end)
        return
    for folder, given in runs.items():
        try:
            train_baseline(folder, given, partial(on_step, folder))
            on_end(folder, None)
        except Exception as error:
            on_end(folder, error)


def _stop_with_sweep(permit: Path, parent: int) -> None:
    """It polls, since on Windows a thread that blocks on a pipe can deadlock the import of SciPy."""
    with suppress(psutil.NoSuchProcess):
        sweep = psutil.Process(parent)
        while permit.exists() and sweep.is_running() and sweep.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_POLLS)
    permit.unlink(missing_ok=True)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()
