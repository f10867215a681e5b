"""Speed and memory over a long run: `python benchmarks/endurance.py`.

A virtual machine's speed can halve within a run, so short new runs take turns with the long one.
The script exits with an error if the long run ends over 20% slower than those, or if memory grows
by over 5% after the replay's second filling. Memory wobbles by up to about 4%, as Python rebuilds
the replay's dictionary and the allocator keeps or returns the old one.
"""

import argparse
import sys
import tempfile
import time
from statistics import mean, median
from typing import NamedTuple

import psutil

import mex_torch

WINDOWS = 10
SAMPLES_PER_WINDOW = 20
UNTIMED, TIMED = 250, 300  # steps of a new run


class Window(NamedTuple):
    last_step: int
    speed: float  # in steps a second
    new_speed: float  # of the new runs that took turns with it
    memory: float  # the median, in MiB


def seconds_a_step_when_new(env: str) -> float:
    times = []
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {"steps": UNTIMED + TIMED, "eval_episodes": 1, "run_dir": run_dir, "quiet": True}
        mex_torch.train(env=env, callbacks=lambda _: times.append(time.perf_counter()), **settings)
    return (times[-1] - times[-1 - TIMED]) / TIMED


def measure(env: str, steps: int, replay_size: int) -> list[Window]:
    process, size = psutil.Process(), steps // WINDOWS
    windows, memory, when_new = [], [], []
    seconds, resumed = 0.0, time.perf_counter()

    def sample(event) -> None:
        nonlocal seconds, resumed
        if event.step % (size // SAMPLES_PER_WINDOW):
            return
        seconds += time.perf_counter() - resumed
        memory.append(process.memory_info().rss / 2**20)
        when_new.append(seconds_a_step_when_new(env))
        if len(memory) == SAMPLES_PER_WINDOW:
            windows.append(Window(event.step, size / seconds, 1 / mean(when_new), median(memory)))
            print("| {:,} | {:.0f} | {:.0f} | {:.0f} |".format(*windows[-1]), flush=True)
            memory.clear()
            when_new.clear()
            seconds = 0.0
        resumed = time.perf_counter()

    print("| Step | Steps a second | Of a new run | MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {"steps": steps, "replay_size": replay_size, "eval_every": 0}
        mex_torch.train(env=env, run_dir=run_dir, quiet=True, callbacks=sample, **settings)
    return windows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--replay-size", type=int, default=150_000)
    arguments = parser.parse_args()

    windows = measure(arguments.env, arguments.steps, arguments.replay_size)
    speed = windows[-1].speed / windows[-1].new_speed
    print(f"\nThe last tenth ran at {speed:.0%} of the speed of a new run.")
    settled = [each.memory for each in windows if each.last_step >= 2 * arguments.replay_size]
    growth = max(settled) / settled[0] - 1 if settled else 0
    if settled:
        print(f"With the replay full, memory grew by {growth:.1%}.")
    return int(speed < 0.8 or growth > 0.05)


if __name__ == "__main__":
    sys.exit(main())
