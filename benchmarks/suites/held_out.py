"""Tasks that were run only to be reported. Never choose a design or a default by them."""

from functools import partial

import scoring
from table import Measure, Table, columns, each, grid

from suites.tasks import ONE_SEED, dm_control, returns

_FROZEN = {
    "finger-spin": (475, 733, 948, 819, 745, 979),
    "finger-turn_hard": (165, 230, 484, 269, 533, 516),
    "reacher-hard": (602, 806, 414, 923, 890, 889),
    "hopper-stand": (31, 177, 28, 347, 507, 862),
    "quadruped-walk": (114, 884, 487, 920, 906, 810),
    "walker-run": (111, 479, 723, 610, 693, 672),
    "fish-swim": (80, 122, 205, 109, 514, 194),
    "pendulum-swingup": (818, 617, 724, 680, 826, 819),
}

DM_CONTROL = Table(
    "Task",
    grid({task: dm_control(task) for task in _FROZEN}, {"`mex-mf`": {}, "`mex-mb`": {"agent": "mex-mb"}}),
    own_seeds={(task, "`mex-mb`"): ONE_SEED for task in _FROZEN},
    beside=columns(
        ("SAC", "MR.Q", "TD-MPC2", "DR.Q", "SimbaV2", "BRO"),
        _FROZEN | {"Mean": (300, 506, 502, 585, 702, 718)},
    ),
    has_mean=True,
)

_MINATAR = {
    "Asterix": (17, 22),
    "Breakout": (10, 50),
    "Freeway": (50, 63),
    "Seaquest": (20, 54),
    "SpaceInvaders": (44, 145),
}

MINATAR = Table(
    "Game",
    grid(
        {
            game: returns(f"envs.minatar_games:MinAtar/{game}-v1", 1_000_000, eval_episodes=50)
            for game in _MINATAR
        },
        {"`mex-mf`": {}, "SB3's DQN": {"agent": "sb3-dqn"}},
    ),
    seeds=ONE_SEED,
    beside=columns(("DQN at 5M", "PPO at 20M"), _MINATAR),
)


def _popgym(task: str) -> dict[str, Measure]:
    given = {"env": f"popgym:popgym-{task}-v0", "steps": 200_000, "eval_episodes": 100}
    return {
        "`mex-rnn`": returns(agent="mex-rnn", **given),
        "SB3's RecurrentPPO": partial(scoring.recurrent_ppo_return, **given),
        "SB3's PPO": returns(agent="sb3-ppo", **given),
    }


POPGYM = Table(
    "Task",
    {task: _popgym(task) for task in ("RepeatFirstEasy", "CountRecallEasy", "NoisyPositionOnlyCartPoleEasy")},
    seeds=ONE_SEED,
)

_ON_ANY = {"`mex-mf`": {}, "SB3's PPO": {"agent": "sb3-ppo"}}
_FLAT = ["gymnasium.wrappers:FlattenObservation"]  # Stable-Baselines3 takes no Tuple

THIRD_PARTY = Table(
    "Env, task, steps",
    {
        "`highway-fast-v0`, driving, 20k": each(
            returns("highway_env:highway-fast-v0", 20_000, eval_episodes=50),
            _ON_ANY | {"SB3's DQN": {"agent": "sb3-dqn"}},
        ),
        "`Cont-CC-PMSM-v0`, a motor's current, 50k": each(
            returns("gym_electric_motor:Cont-CC-PMSM-v0", 50_000, horizon=1_000, wrappers=_FLAT),
            _ON_ANY | {"SB3's SAC": {"agent": "sb3-sac"}},
        ),
        "`mobile-small-central-v0`, a mobile network, 100k": each(
            returns("mobile_env:mobile-small-central-v0", 100_000, eval_episodes=50), _ON_ANY
        ),
    },
    seeds=ONE_SEED,
)

TABLES = {"dm-control": DM_CONTROL, "minatar": MINATAR, "popgym": POPGYM, "third-party": THIRD_PARTY}
