"""What the tests of local and Ray sweeps share."""

import subprocess
import sys
import time

QUICK = ["--hidden", "8", "--batch-size", "8", "--eval-episodes", "1"]

# A user's own module. It stalls at step 230 for as long as its folder has a file named wait.
STALLING_ENV = """
import os, pathlib, time
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Stalling(CartPoleEnv):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.steps = pathlib.Path(folder), 0

    def step(self, action):
        self.steps += 1
        if self.steps == 230 and (self.folder / "wait").exists():
            (self.folder / "pid.partial").write_text(str(os.getpid()))
            (self.folder / "pid.partial").replace(self.folder / "pid")
            while (self.folder / "wait").exists():
                time.sleep(0.02)
        return super().step(action)

gymnasium.register("Stalling-v0", Stalling, max_episode_steps=500)
"""


def stalling_task(folder, steps=300):
    (folder / "stalling.py").write_text(STALLING_ENV)
    (folder / "wait").touch()
    task = ["--env", "stalling:Stalling-v0", "--env-kwargs", repr({"folder": str(folder)})]
    return [*task, "--steps", str(steps), "--checkpoint-every", "110", *QUICK]


def start_sweep(folder, *flags, env=None):
    command = [sys.executable, "-P", "-m", "mex_torch", "sweep", "--out", "out", *flags]
    return subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    try:
        return process.communicate(timeout=600)[0]
    finally:
        process.kill()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    return result


def stalled_worker(folder, sweep):
    wait_for((folder / "pid").exists, sweep)
    return int((folder / "pid").read_text())
