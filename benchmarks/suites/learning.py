"""How the agents learn and explore, on tasks like those that the defaults were tuned on."""

import math
from functools import partial
from typing import Any

import games
import scoring
from table import Measure, Methods, Table, columns, grid

from suites.tasks import (
    BESIDE_EPSILON_GREEDY,
    EPSILON_GREEDY,
    NO_OPTIMISM,
    WRAPPERS,
    dm_control,
    reaches,
    returns,
)


def _sea(size: int, **settings: Any) -> Measure:
    return partial(scoring.episodes_to_solve_sea, size=size, **settings)


_CAR = reaches(90, "MountainCarContinuous-v0", 10_000, 1_000)
_SWING_UP = reaches(100, "mex/SwingUp-v0", 12_000, 1_000)
_CARTPOLE = reaches(475, "CartPole-v1", 20_000, 250)
_PENDULUM = reaches(-200, "Pendulum-v1", 20_000, 250)

CLASSIC = Table(
    "Task, steps",
    grid(
        {
            "Acrobot, 50k": returns("Acrobot-v1", 50_000),
            "MountainCar, 60k": returns("MountainCar-v0", 60_000),
        },
        {"`mex-mf`": {}},
    ),
    beside=columns(
        ["RL Baselines3 Zoo"],
        {
            "Acrobot, 50k": ["DQN −76.6 at 100k"],
            "MountainCar, 60k": ["DQN −100.8 at 120k"],
        },
    ),
)

LOCOMOTION = Table(
    "Task",
    grid(
        {body: returns(f"{body}-v5", 100_000) for body in ("Hopper", "HalfCheetah")}
        | {"cheetah-run": dm_control("cheetah-run")},
        {"`mex-mf`": {}},
    ),
    beside=columns(
        ("SAC", "MR.Q", "Best published"),
        {
            "Hopper": (1_103, 2_249, "SimbaV2 3,386"),
            "HalfCheetah": (6_156, 7_872, "FlashSAC 9,815"),
            "cheetah-run": (310, 648, "XQC 722"),
        },
    ),
)

_SEA_METHODS: dict[str, tuple[dict[str, Any], int]] = {  # with the deepest sea that each is run on
    "`mex-mf`": ({}, 50),
    "`mex-mf --eta inf --dither 0.1`": (EPSILON_GREEDY, 20),
    "`mex-mb`": ({"agent": "mex-mb"}, 20),
    "`mex-mb --eta inf`": ({"agent": "mex-mb"} | NO_OPTIMISM, 20),
    "Bootstrapped DQN": ({"agent": "ps-mf", "members": 20} | NO_OPTIMISM, 20),
    "SB3's DQN": ({"agent": "sb3-dqn"}, 20),
}

DEEP_SEA = Table(
    "Size",
    {
        str(size): {label: _sea(size, **how) for label, (how, most) in _SEA_METHODS.items() if size <= most}
        for size in (10, 20, 30, 50)
    },
)

SPARSE_STEPS = Table(
    "Task, goal, steps allowed",
    grid(
        {
            "MountainCarContinuous, 90, 10k": _CAR,
            "Swing-up, 100, 12k": _SWING_UP,
            "Swing-up with 16 irrelevant features, 100, 12k": partial(
                _SWING_UP, wrappers=[WRAPPERS + "AddIrrelevantFeatures"]
            ),
            "Maze, 0.9, 60k": reaches(0.9, "mex/Maze-v0", 60_000, 2_000),
        },
        BESIDE_EPSILON_GREEDY,
    ),
)

_DOOR_KEY = {"wrappers": ["minigrid.wrappers:ImgObsWrapper"], "eval_episodes": 100}

SPARSE_RETURNS = Table(
    "Task, steps",
    grid(
        {
            "Noisy DeepSea 10, 10k": scoring.noisy_sea_return,
            "cartpole-swingup_sparse, 100k": dm_control("cartpole-swingup_sparse"),
            "MiniGrid DoorKey-8x8, 150k": returns("minigrid:MiniGrid-DoorKey-8x8-v0", 150_000, **_DOOR_KEY),
        },
        BESIDE_EPSILON_GREEDY,
    ),
    beside=columns(
        ["Published"],
        {
            "cartpole-swingup_sparse, 100k": ["SAC 0 to 266; MR.Q 287; BRO 797"],
            "MiniGrid DoorKey-8x8, 150k": ["DEIR 0.91 at 123k"],
        },
    ),
)

SENSITIVITY = Table(
    "Setting",
    {
        label: {"Episodes": _sea(20, **given)}
        for label, given in (
            {f"`--eta {eta}`": {"eta": eta} for eta in (0.01, 0.1, 10, 100, math.inf)}
            | {f"`--value-term {term}`": {"value_term": term} for term in ("literal", "authors")}
        ).items()
    },
)

_MODEL_BASED: Methods = {
    "`mex-mb`": {"agent": "mex-mb"},
    "`mex-mb --eta inf`": {"agent": "mex-mb"} | NO_OPTIMISM,
}
_ONLY_IN_DYNAMICS = {"Optimism only in the dynamics": {"agent": "mex-mb", "model_outcome_optimism": 0}}

MODEL_BASED = Table(
    "Task, goal, steps allowed",
    grid(
        {"CartPole, 475, 20k": _CARTPOLE, "Pendulum, −200, 20k": _PENDULUM},
        {"`mex-mf`": {}, "`mex-mb`": {"agent": "mex-mb"}},
    )
    | grid({"MountainCarContinuous, 90, 10k": _CAR}, _MODEL_BASED)
    | grid(
        {
            "Swing-up, 100, 12k": _SWING_UP,
            "Hidden door, 65, 12k": reaches(65, "mex/HiddenDoor-v0", 12_000, 1_000),
        },
        _MODEL_BASED | _ONLY_IN_DYNAMICS,
    ),
)

RECURRENT = Table(
    "Task, steps",
    grid(
        {
            "T-maze of length 20, 50k": scoring.share_of_right_turns,
            "CartPole without velocities, 50k": returns(
                "CartPole-v1", 50_000, wrappers=[WRAPPERS + "HideFeatures([1, 3])"]
            ),
        },
        {"`mex-rnn`": {"agent": "mex-rnn"}, "`mex-mf`": {}},
    ),
)

LATENT = Table(
    "Task",
    grid(
        {
            "Tiger, horizon 4": partial(scoring.share_of_optimum, env="mex/Tiger-v0", horizon=4),
            "Lock, horizon 10: episodes until it opens": scoring.episodes_to_open_lock,
        },
        {
            "`mex-pomdp`": {"agent": "mex-pomdp"},
            "`mex-pomdp --eta inf`": {"agent": "mex-pomdp"} | NO_OPTIMISM,
            "`mex-psr`": {"agent": "mex-psr"},
        },
    ),
)

_EXPLOITABLE = "exploitability in hundredths of a win"

GAMES = Table(
    "Game, steps, measure",
    grid(
        {
            "Tic-tac-toe, 100k, lines of play that beat it": partial(games.losing_lines, steps=100_000),
            **{
                f"{label}, {_EXPLOITABLE}": partial(games.exploitability, env=f"mex/{name}-v0", steps=steps)
                for label, name, steps in (
                    ("Biased rock-paper-scissors, 10k", "MatrixGame", 10_000),
                    ("Heist, 10k", "Heist", 10_000),
                    ("Soccer, 200k", "Soccer", 200_000),
                )
            },
            "Connect Four, 1M, % won against a 4-ply search": partial(games.connect_four, steps=1_000_000),
        },
        BESIDE_EPSILON_GREEDY,
    ),
)

TABLES = {
    "classic": CLASSIC,
    "locomotion": LOCOMOTION,
    "deep-sea": DEEP_SEA,
    "sparse-steps": SPARSE_STEPS,
    "sparse-returns": SPARSE_RETURNS,
    "sensitivity": SENSITIVITY,
    "model-based": MODEL_BASED,
    "recurrent": RECURRENT,
    "latent": LATENT,
    "games": GAMES,
}
