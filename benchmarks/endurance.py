"""Speed and memory over a long run, for docs/results.md: `python benchmarks/endurance.py`.

Run it on a quiet machine. It exits with an error if speed falls by over 20%, or if memory grows by
over 5% after the replay's second filling. Memory wobbles by up to about 4%, as Python rebuilds the
replay's dictionary and the allocator keeps or returns the old one.
"""

import argparse
import sys
import tempfile
import time
from statistics import median

import psutil

import mex_torch

WINDOWS = 10
SAMPLES_PER_WINDOW = 50


def measure(env: str, steps: int, replay_size: int) -> list[tuple[int, float, float]]:
    """For each tenth of the run: its last step, its steps a second, and its median memory in MiB."""
    process, window = psutil.Process(), steps // WINDOWS
    rows, memory, started = [], [], time.perf_counter()

    def sample(event) -> None:
        nonlocal started
        if event.step % (window // SAMPLES_PER_WINDOW) == 0:
            memory.append(process.memory_info().rss / 2**20)
        if event.step % window == 0:
            now = time.perf_counter()
            rows.append((event.step, window / (now - started), median(memory)))
            print("| {:,} | {:.0f} | {:.0f} |".format(*rows[-1]), flush=True)
            started = now
            memory.clear()

    print("| Step | Steps a second | MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {"steps": steps, "replay_size": replay_size, "eval_every": 0}
        mex_torch.train(env=env, run_dir=run_dir, quiet=True, callbacks=sample, **settings)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--replay-size", type=int, default=150_000)
    arguments = parser.parse_args()

    rows = measure(arguments.env, arguments.steps, arguments.replay_size)
    speed = rows[-1][1] / rows[0][1]
    print(f"\nThe last tenth ran at {speed:.0%} of the speed of the first.")
    settled = [memory for step, _, memory in rows if step >= 2 * arguments.replay_size]
    growth = max(settled) / settled[0] - 1 if settled else 0
    if settled:
        print(f"With the replay full, memory grew by {growth:.1%}.")
    return int(speed < 0.8 or growth > 0.05)


if __name__ == "__main__":
    sys.exit(main())
