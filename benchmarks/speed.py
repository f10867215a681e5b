"""Speed beside SBX, Stable-Baselines3 and an earlier checkout: `python benchmarks/speed.py`.

It needs a quiet machine, and the extras benchmarks and mujoco. Each timing is a process of its own, on one
core. The rivals take turns, so that a slow spell of the machine falls on all. All log to TensorBoard.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
WARM_UP = 200


class Timing(NamedTuple):
    """What one process trains."""

    library: str  # ours, earlier, sbx or sb3
    settings: dict[str, Any]
    untimed: int  # steps, in which compiling and short bursts fall
    timed: int


def sized(env: str, width: int) -> dict[str, Any]:
    return {"env": env, "hidden": [width] * 2, "batch_size": width, "updates_per_step": 1}


def beside_sbx(env: str, algorithm: str) -> dict[str, Timing]:
    task = sized(env, 64)
    theirs = {
        f"SBX, bursts of {burst}": Timing(
            "sbx", task | {"algorithm": algorithm, "burst": burst}, 1_024, 10_240
        )
        for burst in (16, 64)
    }
    ours = {"--eta inf": {"eta": math.inf}, "default": {}, "--no-compile": {"compile": False}}
    return theirs | {name: Timing("ours", task | each, 4_000, 10_000) for name, each in ours.items()}


def beside_earlier(settings: dict[str, Any], untimed: int, timed: int) -> dict[str, Timing]:
    return {
        "earlier": Timing("earlier", settings, untimed, timed),
        "default": Timing("ours", settings, untimed, timed),
    }


MINIGRID = {"env": "minigrid:MiniGrid-DoorKey-8x8-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]}
CHEETAH = sized("HalfCheetah-v5", 256)
NO_COMPILER = {"compile": False}

# In each, the fastest rival is the unit of the ratios.
PARTS = {
    "cartpole": beside_sbx("CartPole-v1", "DQN"),
    "pendulum": beside_sbx("Pendulum-v1", "TD3"),
    "cheetah": {
        "Stable-Baselines3": Timing("sb3", CHEETAH | {"algorithm": "TD3", "burst": 1}, 400, 1_000),
        "--eta inf": Timing("ours", CHEETAH | {"eta": math.inf}, 1_000, 1_000),
        "default": Timing("ours", CHEETAH, 1_000, 1_000),
    },
    "model": beside_earlier({"env": "Acrobot-v1", "agent": "mex-mb", "planning_steps": 2}, 1_000, 1_000),
    "recurrent": beside_earlier({"env": "CartPole-v1", "agent": "mex-rnn"}, 4_000, 4_000),
    "images": beside_earlier(MINIGRID, 2_000, 2_000),
    "ps": beside_earlier({"agent": "ps-mf"}, 2_000, 2_000),
    "ucb": beside_earlier({"agent": "ucb-mf"}, 2_000, 2_000),
    "cartpole-uncompiled": beside_earlier(NO_COMPILER, 2_000, 4_000),
    "pendulum-uncompiled": beside_earlier(NO_COMPILER | {"env": "Pendulum-v1"}, 2_000, 2_000),
}


def their_speed(timing: Timing, seed: int, device: str, folder: str) -> float:
    import torch

    torch.set_num_threads(1)
    library, settings = __import__("sbx" if timing.library == "sbx" else "stable_baselines3"), timing.settings
    model = getattr(library, settings["algorithm"])(
        "MlpPolicy",
        settings["env"],
        learning_starts=WARM_UP,
        batch_size=settings["batch_size"],
        train_freq=settings["burst"],
        gradient_steps=settings["burst"],
        policy_kwargs={"net_arch": settings["hidden"]},
        tensorboard_log=folder,
        seed=seed,
        device=device,
    )
    model.learn(timing.untimed)
    start = time.perf_counter()
    model.learn(timing.timed, reset_num_timesteps=False)
    return timing.timed / (time.perf_counter() - start)


def our_speed(timing: Timing, seed: int, device: str, folder: str) -> float:
    import mex_torch

    steps, times = timing.untimed + timing.timed, []
    mex_torch.train(
        **timing.settings,
        steps=steps,
        seed=seed,
        device=device,
        eval_every=0,
        eval_episodes=1,
        run_dir=folder,
        quiet=True,
        callbacks=lambda event: event.step in (timing.untimed, steps) and times.append(time.perf_counter()),
    )
    return timing.timed / (times[1] - times[0])


def run(checkout: Path, *arguments: Any) -> str:
    """Python, with `checkout`'s package."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=variables, text=True)


def compare(part: str, earlier: Path, seeds: list[int], device: str) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in PARTS[part]}
    for seed in seeds:
        for name, timing in PARTS[part].items():
            checkout = earlier if timing.library == "earlier" else ROOT
            speeds[name].append(float(run(checkout, __file__, "--time", json.dumps([timing, seed, device]))))
    rivals = [speeds[name] for name, timing in PARTS[part].items() if timing.library != "ours"]
    for name, each in speeds.items():
        ratios = [mine / max(theirs) for mine, *theirs in zip(each, *rivals, strict=True)]
        print(f"| {part} | {name} | {statistics.median(each):,.0f} | {spread(ratios)} |", flush=True)


def whole_command(earlier: Path, seeds: list[int]) -> None:
    def seconds(checkout: Path, seed: int) -> float:
        start = time.perf_counter()
        run(checkout, checkout / "train.py", "--seed", str(seed))
        return time.perf_counter() - start

    seconds(ROOT, 0)  # fills the cache
    before, now = zip(*((seconds(earlier, seed), seconds(ROOT, seed)) for seed in seeds), strict=True)
    print(f"\nSeconds for python train.py. Earlier: {spread(before)}. Now: {spread(now)}.")


def spread(values: Any) -> str:
    return f"**{statistics.median(values):.3g}** ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "command"], default=[*PARTS, "command"])
    parser.add_argument("--earlier", type=Path, help="another checkout. Without it, its parts are skipped")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        timing = Timing(*arguments.time[0])
        speed = their_speed if timing.library in ("sbx", "sb3") else our_speed
        return print(speed(timing, *arguments.time[1:], "run"))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    earlier = arguments.earlier and arguments.earlier.resolve()
    print("| Part | Agent | Steps a second | Ratio |\n|---|---|---|---|")
    for part in filter(PARTS.get, arguments.parts):
        if earlier or "earlier" not in PARTS[part]:
            compare(part, earlier, arguments.seeds, arguments.device)
    if earlier and "command" in arguments.parts:
        whole_command(earlier, arguments.seeds)


if __name__ == "__main__":
    main()
