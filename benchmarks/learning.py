"""The learning figures of docs/results.md: `python benchmarks/learning.py --agent mex-mb`.

Each finished run is appended to OUT/AGENT.jsonl, so running it again does only what is missing.
"""

import argparse
import math
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from jobs import run_missing
from learning_tasks import DeepSeaTask, ExactTask, LongLockTask, ReturnTask, Task, ThresholdTask, TMazeTask

# Public .POMDP files, by Cassandra and others. Tasks that need one are left out without it.
POMDP_FILES = Path(__file__).parents[2] / "shared/pomdp/files"

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "eta-inf": {"eta": math.inf},
    "dithered": {"eta": math.inf, "dither": 0.1},
    "dynamics-only": {"model_outcome_optimism": 0},
    "outcomes-only": {"model_dynamics_optimism": 0},
    "literal": {"value_term": "literal"},
    "authors": {"value_term": "authors"},
}


SAMPLE_EFFICIENCY: dict[str, Task] = {
    "CartPole-475": ThresholdTask("CartPole-v1", 475),
    "Pendulum-200": ThresholdTask("Pendulum-v1", -200),
}

MODEL_FREE: dict[str, Task] = {
    "DeepSea": DeepSeaTask(["default", "eta-inf", "literal"]),
    "DeepSea-x1000": DeepSeaTask(["default", "eta-inf"], reward_scale=1000),
    "DeepSea-x0.001": DeepSeaTask(["default", "eta-inf"], reward_scale=0.001),
    "DeepSea-dense": DeepSeaTask(["default", "eta-inf"], dense_features=32),
    "DeepSea-noisy": DeepSeaTask(["default", "eta-inf"], noisy=True, episodes=3_000),
    "CartPole": ReturnTask("CartPole-v1", 50_000, ["default", "dithered"]),
    "Acrobot": ReturnTask("Acrobot-v1", 50_000, ["default", "dithered"]),
    "MountainCar": ReturnTask("MountainCar-v0", 60_000, ["default", "dithered"]),
    "FrozenLake": ReturnTask("FrozenLake-v1", 50_000, ["default", "dithered"]),
    "Pendulum": ReturnTask("Pendulum-v1", 20_000, ["default", "dithered"]),
    "MountainCarContinuous": ReturnTask(
        "MountainCarContinuous-v0", 30_000, ["default", "eta-inf", "dithered"]
    ),
    "Taxi": ReturnTask("Taxi-v4", 20_000, ["default", "dithered"]),
    "MiniGrid": ReturnTask(
        "minigrid:MiniGrid-Empty-Random-6x6-v0",
        20_000,
        ["default", "dithered"],
        {"wrappers": ["minigrid.wrappers:ImgObsWrapper"]},
    ),
    "HalfCheetah": ReturnTask("HalfCheetah-v5", 20_000, ["default", "dithered"]),
}

_REPEATED = {"wrappers": ["mex_torch.envs.wrappers:RepeatAction(2)"]}

# These need the extras box2d, mujoco and dm-control.
ORDINARY: dict[str, Task] = {
    "LunarLander": ReturnTask("LunarLander-v3", 100_000, ["default"]),
    "Taxi-no-mask": ReturnTask("Taxi-v4", 100_000, ["default"], {"action_mask": "ignore"}),
    "BipedalWalker": ReturnTask("BipedalWalker-v3", 100_000, ["default"]),
    **{
        f"{body}-100k": ReturnTask(f"{body}-v5", 100_000, ["default"])
        for body in ("Hopper", "Walker2d", "HalfCheetah", "Ant")
    },
    **{
        task: ReturnTask(f"shimmy:dm_control/{task}-v0", 50_000, ["default"], _REPEATED)
        for task in ("walker-walk", "cheetah-run")
    },
}

_IRRELEVANT = {"wrappers": ["mex_torch.envs.wrappers:AddIrrelevantFeatures"]}
_WITH_COST = {"wrappers": ["mex_torch.envs.wrappers:ActionCost(0.2)", *_REPEATED["wrappers"]]}
_IMAGE = {"wrappers": ["minigrid.wrappers:ImgObsWrapper"], "eval_episodes": 100}
_SPARSE_CARTPOLE = "shimmy:dm_control/cartpole-swingup_sparse-v0"
_BESIDE_DITHER = ["default", "dithered"]

SPARSE: dict[str, Task] = {
    "SwingUp-irrelevant": ThresholdTask("mex/SwingUp-v0", 100, _BESIDE_DITHER, 20_000, 1_000, _IRRELEVANT),
    "Car-irrelevant": ThresholdTask(
        "MountainCarContinuous-v0", 90, _BESIDE_DITHER, 20_000, 1_000, _IRRELEVANT
    ),
    **{
        name + suffix: ThresholdTask("mex/Maze-v0", 0.9, _BESIDE_DITHER, steps, 2_000, actions | features)
        for name, actions in (("Maze", {}), ("ContinuousMaze", {"env_kwargs": {"continuous": True}}))
        for suffix, steps, features in (("", 40_000, {}), ("-irrelevant", 80_000, _IRRELEVANT))
    },
    "cartpole-sparse": ReturnTask(_SPARSE_CARTPOLE, 50_000, _BESIDE_DITHER, _REPEATED),
    "cartpole-sparse-cost": ReturnTask(_SPARSE_CARTPOLE, 150_000, _BESIDE_DITHER, _WITH_COST),
    "DoorKey": ReturnTask("minigrid:MiniGrid-DoorKey-8x8-v0", 150_000, _BESIDE_DITHER, _IMAGE),
    "MultiRoom": ReturnTask("minigrid:MiniGrid-MultiRoom-N4-S5-v0", 500_000, _BESIDE_DITHER, _IMAGE),
}

MODEL_BASED: dict[str, Task] = {
    "DeepSea": DeepSeaTask(["default", "eta-inf", "literal"]),
    "FrozenLake": ReturnTask(
        "FrozenLake-v1", 20_000, ["default", "eta-inf", "literal"], {"eval_episodes": 1_000}
    ),
    "Pendulum": ReturnTask("Pendulum-v1", 5_000, ["default", "eta-inf"]),
    "CartPole": ReturnTask("CartPole-v1", 10_000, ["default", "eta-inf"]),
    "MountainCarContinuous": ReturnTask("MountainCarContinuous-v0", 15_000, ["default", "eta-inf"]),
    "SwingUp": ThresholdTask(
        "mex/SwingUp-v0", 100, ["default", "dynamics-only", "outcomes-only", "eta-inf"], 5_000, 500
    ),
}

NEEDING_MEMORY: dict[str, Task] = {
    "TMaze": TMazeTask(),
    "CartPole-no-velocity": ReturnTask(
        "CartPole-v1", 100_000, ["default"], {"wrappers": ["mex_torch.envs.wrappers:HideFeatures([1, 3])"]}
    ),
    "RepeatPreviousEasy": ReturnTask(
        "popgym:popgym-RepeatPreviousEasy-v0", 300_000, ["default"], {"eval_episodes": 100}
    ),
}

LATENT: dict[str, Task] = {
    "Tiger": ExactTask("mex/Tiger-v0", 4, as_share=False),
    "Lock": ExactTask("mex/Lock-v0", 6, ["default", "eta-inf"]),
    "Lock-10": LongLockTask(),
} | {
    name: ExactTask(path, 6)
    for name in ("cheese", "paint")
    if (path := POMDP_FILES / f"{name}.95.POMDP").exists()
}

TASKS = {
    "mex-mf": MODEL_FREE | ORDINARY | SPARSE | SAMPLE_EFFICIENCY | {"TMaze": TMazeTask()},
    "mex-mb": MODEL_BASED | SAMPLE_EFFICIENCY,
    "mex-rnn": NEEDING_MEMORY,
    "mex-pomdp": LATENT,
    "mex-psr": LATENT,
}


def measure(agent: str, task: str, variant: str, seed: int) -> dict[str, Any]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {"agent": agent, "run_dir": run_dir, "eval_every": 0, "quiet": True} | VARIANTS[variant]
        score = TASKS[agent][task].score(seed, **settings)
    costs = {
        "seconds": round(time.perf_counter() - start),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,  # Linux counts KiB
    }
    return {"score": score} | costs


def print_row(task: str, variant: str, runs: list[dict[str, Any]]) -> None:
    scores = [run["score"] for run in runs]
    cells = [
        task,
        variant,
        f"{statistics.median(scores):.4g}",
        ", ".join(f"{score:.4g}" for score in scores),
        max(run["seconds"] for run in runs),
        max(run["peak_mib"] for run in runs),
    ]
    print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", choices=TASKS, default="mex-mf")
    parser.add_argument("--tasks", nargs="+", metavar="TASK", help="default: all of the agent's")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="default: each task's own")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/learning-benchmark"))
    arguments = parser.parse_args()

    agent, tasks = arguments.agent, TASKS[arguments.agent]
    if unknown := set(arguments.tasks or ()) - set(tasks):
        parser.error(f"{agent} has no task {min(unknown)}. Choose from {', '.join(tasks)}.")

    rows = [
        (task, variant)
        for task in arguments.tasks or tasks
        for variant in arguments.variants or tasks[task].variants
    ]
    jobs = [(agent, *row, seed) for row in rows for seed in arguments.seeds]
    runs = run_missing(measure, jobs, arguments.out / f"{agent}.jsonl", arguments.workers, isolated=True)
    print("\n| Task | Variant | Median | Each seed | Most seconds | Most MiB |\n|---|---|---|---|---|---|")
    for row in rows:
        print_row(*row, [runs[agent, *row, seed] for seed in arguments.seeds])


if __name__ == "__main__":
    main()
