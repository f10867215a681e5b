"""Usage: CONFIG FOLDER. Runs CONFIG again and again, each time sending it SIGKILL one disk write later.

Even runs die just before the write is made durable, with its file cut in half as a write in progress
would leave it. Odd runs die just after. Forking saves importing torch each time.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch.optim.adam  # noqa: F401

from mex_torch import train


def die_at_write(target, folder):
    moments, fsync, replace = itertools.count(), os.fsync, Path.replace

    def die():
        for log in [*folder.glob("episodes.csv"), *folder.glob("events.*")]:
            with log.open("ab") as file:
                file.write(b"17,")  # the start of a row or record that was never finished
        os.kill(os.getpid(), signal.SIGKILL)

    def before(descriptor):
        if next(moments) == target:
            for partial in folder.glob("*.partial"):
                os.truncate(partial, partial.stat().st_size // 2)
            die()
        fsync(descriptor)

    def after(path, destination):
        replace(path, destination)
        # Nothing is written to the logs once the summary is.
        if next(moments) == target and destination.name != "summary.json":
            die()

    os.fsync, Path.replace = before, after


for target in itertools.count():
    folder = Path(sys.argv[2], f"{target:03}")
    if not (child := os.fork()):
        die_at_write(target, folder)
        train(config=sys.argv[1], run_dir=folder, quiet=True)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
