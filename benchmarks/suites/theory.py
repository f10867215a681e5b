"""Exact regret, and the theory's other quantities."""

from functools import partial

import finite_classes
import regret
import tabular_baselines
from table import Methods, Table, grid

from suites.tasks import NO_OPTIMISM

_REGRET_TASKS = {"RiverSwim": regret.river, "Noisy DeepSea 10": regret.noisy_sea}

AGENT_REGRET = Table(
    "Method",
    {
        f"`{agent}{flag}`": {
            task: partial(regret.of_an_agent, make=make, agent=agent, **settings)
            for task, make in _REGRET_TASKS.items()
        }
        for agent in ("mex-mf", "ps-mf", "ucb-mf", "mex-mb")
        for flag, settings in (("", {}), (" --eta inf", NO_OPTIMISM))
        if not flag or agent.startswith("mex")
    }
    | {
        name + suffix: {"RiverSwim": partial(regret.of_a_baseline, plan=plan, pooled=bool(suffix))}
        for suffix in ("", ", one model for all steps")
        for name, plan in (("PSRL", tabular_baselines.psrl), ("UCBVI", tabular_baselines.ucbvi))
    },
)

_RULES: Methods = {f"`{rule}`": {"rule": rule} for rule in ("mex", "ps", "ucb")}
_ON_RIVER = partial(regret.on_a_finite_class, make=regret.river)

FINITE_REGRET = Table(
    "Task, loss",
    grid(
        {
            "RiverSwim, likelihood": partial(_ON_RIVER, class_of=finite_classes.rivers),
            "Revealing POMDP, likelihood": partial(
                regret.on_a_finite_class, make=regret.revealing, class_of=finite_classes.revealing_pomdps
            ),
            "RiverSwim, minimax": partial(_ON_RIVER, class_of=finite_classes.river_q_tables),
            "RiverSwim, trajectory average": partial(
                _ON_RIVER, class_of=finite_classes.river_q_tables, bellman_loss="average", batch_episodes=25
            ),
        },
        _RULES | {"`mex`, η = ∞": NO_OPTIMISM},
    ),
    seeds=range(501, 511),
)

E2D = Table(
    "Task",
    grid(
        {
            "An action names the best arm": partial(regret.on_arms, has_clue=True),
            "That action says nothing": partial(regret.on_arms, has_clue=False),
        },
        _RULES | {"`e2d`": {"rule": "e2d"}},
    ),
    seeds=range(501, 511),
)

_DIMENSIONS = (2, 4, 8, 16)

GEC = Table(
    "Dimension",
    {
        str(size): {f"{n} states": partial(regret.linear_gec, states=n, dimension=size) for n in (10, 100)}
        for size in _DIMENSIONS
    },
    beside={str(size): {"Bound": f"{regret.linear_gec_bound(size):,.0f}"} for size in _DIMENSIONS},
)


TABLES = {"agent-regret": AGENT_REGRET, "finite-regret": FINITE_REGRET, "e2d": E2D, "gec": GEC}
