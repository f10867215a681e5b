"""The process that trains some runs of a sweep, one after another. `process.py` starts it.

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
from pathlib import Path
from typing import Any

import psutil

from mex_torch.errors import MexError
from mex_torch.settings import BASELINES

_SECONDS_BETWEEN_POLLS = 0.1
_STEPS_BETWEEN_REPORTS = 50
_WARNINGS_SENT = 10  # the rest stay in the log, since an env may word a new one at every step


def main() -> None:
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    request = json.load(sys.stdin)
    runs = {Path(folder): tomllib.loads(text) for folder, text in request["runs"].items()}
    threading.Thread(
        target=_stop_with_sweep, args=[Path(request["permit"]), request["parent"]], daemon=True
    ).start()

    from mex_torch.run.folder import RunFolder
    from mex_torch.run.resume.interrupts import Interrupted
    from mex_torch.run.training import train
    from mex_torch.sweep.baselines import train_baseline

    def answer(folder: Path, **news: Any) -> None:
        with suppress(OSError):
            os.write(answers, json.dumps([str(folder), news]).encode() + b"\n")

    def on_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        with suppress(OSError):  # a log that cannot be written must not end the run
            print(f"warning: {message}", file=sys.stderr)
        if str(message) not in warned and len(warned) < _WARNINGS_SENT:
            warned.append(str(message))
            answer(next(iter(runs)), warnings=warned)

    def run(folder: Path, given: dict[str, Any]) -> None:
        def on_step(step: int) -> None:
            if step % _STEPS_BETWEEN_REPORTS == 0:
                answer(folder, step=step)

        if given.get("agent") in BASELINES:
            train_baseline(folder, given, on_step)
        else:
            place: dict[str, Any] = {"resume" if RunFolder(folder).is_started else "run_dir": folder}
            train(quiet=True, callbacks=lambda event: on_step(event.step), **place | given)

    warned: list[str] = []
    warnings.showwarning = on_warning
    for folder, given in runs.items():
        try:
            run(folder, given)
            answer(folder, finished=True)
        except Interrupted:
            return
        except MexError as error:
            print(f"{folder.name}: {error}", file=sys.stderr)
            answer(folder, error=str(error))
        except Exception as error:
            traceback.print_exception(error)
            answer(folder, error=f"{type(error).__name__}: {error}")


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
