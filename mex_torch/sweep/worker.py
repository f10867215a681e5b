"""The process that trains one run of a sweep, or a stack of them. `process.py` starts it.

It reads its runs from the first line of its input, and stops, saving them, when that input closes: so it
never outlives a sweep that was killed. It answers in lines of JSON, and prints everything else to its log.
"""

import json
import os
import signal
import sys
import threading
import tomllib
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mex_torch.errors import MexError
from mex_torch.settings import BASELINES

_WARNINGS_SENT = 10  # the rest stay in the log, since an env may word a new one at every step


def main() -> None:
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    runs = {Path(folder): tomllib.loads(text) for folder, text in json.loads(sys.stdin.readline()).items()}
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    sys.path.append(str(Path.cwd()))  # as the command line does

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


def _stop_when_input_closes() -> None:
    # Not through sys.stdin, whose lock a waiting thread would hold at exit.
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()
