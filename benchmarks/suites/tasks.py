"""Tasks and methods that several tables share."""

import math
from functools import partial
from typing import Any

import scoring
from table import Measure, Methods

NO_OPTIMISM = {"eta": math.inf}
EPSILON_GREEDY = {"eta": math.inf, "dither": 0.1}
BESIDE_EPSILON_GREEDY: Methods = {"Default": {}, "`--eta inf --dither 0.1`": EPSILON_GREEDY}
ONE_SEED = range(501, 502)  # for a long run
WRAPPERS = "mex_torch.envs.wrappers:"


def returns(env: str, steps: int, **settings: Any) -> Measure:
    return partial(scoring.final_return, env=env, steps=steps, **settings)


def reaches(goal: float, env: str, steps: int, every: int) -> Measure:
    return partial(scoring.steps_to_goal, env=env, goal=goal, steps=steps, eval_every=every)


def dm_control(task: str) -> Measure:
    """100k steps of the simulator."""
    return returns(f"shimmy:dm_control/{task}-v0", 50_000, wrappers=[WRAPPERS + "RepeatAction(2)"])
