"""Times, which are taken with the machine otherwise idle."""

from functools import partial

import speed
import time_to_policy
from table import Measure, Table

from suites.tasks import NO_OPTIMISM, ONE_SEED


def _contenders(task: str, sb3: str, sbx: str) -> dict[str, Measure]:
    timed = partial(time_to_policy.seconds, task=task)
    return {
        "`mex-mf`": partial(timed, contender="mex-torch"),
        "Its first run": partial(timed, contender="mex-torch", is_first_run=True),
        "Stable-Baselines3": partial(timed, contender=f"stable_baselines3:{sb3}"),
        "SBX": partial(timed, contender=f"sbx:{sbx}"),
    }


_TIMED = {
    "CartPole, 475, PPO / DQN": _contenders("CartPole", "PPO", "DQN"),
    "Pendulum, −200, SAC": _contenders("Pendulum", "SAC", "SAC")
    | {"RLtools": partial(time_to_policy.seconds, task="Pendulum", contender="rltools")},
    "LunarLander, 200, PPO": _contenders("LunarLander", "PPO", "PPO"),
    "Hopper, 2500, PPO / SAC": _contenders("Hopper", "PPO", "SAC"),
}

TIME_TO_POLICY = Table(
    "Task, goal, peers' algorithms",
    _TIMED,
    own_seeds={(row, "Its first run"): ONE_SEED for row in _TIMED}
    | {("Hopper, 2500, PPO / SAC", peer): ONE_SEED for peer in ("Stable-Baselines3", "SBX")},
    is_timed=True,
)


def _speeds(env: str, algorithm: str, width: int, steps: int) -> dict[str, Measure]:
    """`steps` are timed. Whatever is uncompiled is several times slower, and gets a quarter of them."""
    sizes = {"env": env, "hidden": [width] * 2, "batch_size": width, "updates_per_step": 1}
    ours = partial(speed.ours, untimed=min(4_000, 2 * steps), timed=steps, compile=True, **sizes)
    theirs = partial(speed.theirs, algorithm=algorithm, env=env, width=width, untimed=512, timed=steps)
    return {
        "Default": ours,
        "`--eta inf`": partial(ours, **NO_OPTIMISM),
        "`--no-compile`": partial(ours, compile=False, untimed=1_200, timed=steps // 4),
        "SBX": partial(theirs, library="sbx", burst=64),
        "Stable-Baselines3": partial(theirs, library="stable_baselines3", burst=1, timed=steps // 4),
    }


SPEED = Table(
    "Task, peers' algorithm, width",
    {
        "CartPole, DQN, 64": _speeds("CartPole-v1", "DQN", 64, 10_240),
        "Pendulum, TD3, 64": _speeds("Pendulum-v1", "TD3", 64, 10_240),
        "HalfCheetah, TD3, 256": _speeds("HalfCheetah-v5", "TD3", 256, 1_280),
    },
    is_timed=True,
)

TABLES = {"time-to-policy": TIME_TO_POLICY, "speed": SPEED}
