"""The measures of hardness, on four kinds of task: `python benchmarks/complexity.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mex_torch import MexError, complexity, exact
from mex_torch.envs.tasks.mdps import LinearMDP
from mex_torch.envs.tasks.pomdps import Decodable, Revealing, random_rows
from mex_torch.exact.regularity import regular_alpha

HORIZON, MEMBERS, EPISODES, EPSILON, GAMMA = 3, 12, 8, 0.02, 0.1
_MARKS = {"exact": "", "lower bound": "≥ ", "upper bound": "≤ "}

Class = list[exact.POMDP]  # the first is the truth. All share their rewards, which are within [0, 1]


def at_the_end(rewards: np.ndarray) -> np.ndarray:
    return np.array([0 * rewards] * (HORIZON - 1) + [rewards])


def tabular(rng: np.random.Generator) -> Class:
    rewards, start = at_the_end(rng.random((2, 4))), np.full(4, 0.25)
    return [exact.MDP(random_rows(rng, 2, 4, 4), rewards, start) for _ in range(MEMBERS)]


def linear(rng: np.random.Generator) -> Class:
    features = LinearMDP(states=6, actions=2, dimension=2).features
    rewards = at_the_end(features @ [0, 1])
    return [exact.MDP(features @ random_rows(rng, 2, 6), rewards) for _ in range(MEMBERS)]


def block(rng: np.random.Generator) -> Class:
    """As MDPs over six observations, each of which comes from one of three hidden states."""
    emissions = Decodable().model.emissions(0)[0]
    decoder, rewards = (emissions > 0).T, at_the_end(rng.random((2, 3)))
    return [
        exact.MDP(decoder @ random_rows(rng, 2, 3, 3) @ emissions, rewards @ decoder.T)
        for _ in range(MEMBERS)
    ]


def revealing(rng: np.random.Generator) -> Class:
    emissions, rewards = Revealing().model.emissions(0)[0], at_the_end(rng.random((2, 3)))
    return [
        exact.POMDP(random_rows(rng, 2, 3, 3), emissions, rewards, None, emissions) for _ in range(MEMBERS)
    ]


def po_bilinear_rank(models: Class) -> complexity.Result:
    """Each model's link function, for a random policy with no memory."""
    tables = np.random.default_rng(0).integers(2, size=(len(models), HORIZON, models[0].observations))
    policies = [lambda step, window, table=table: table[step, window[-1]] for table in tables]
    pairs = [
        (each, complexity.link_function(model, each, HORIZON))
        for model, each in zip(models, policies, strict=True)
    ]
    return complexity.po_bilinear_rank(pairs, models[0], HORIZON)


def by_type(kind: str) -> dict[str, Callable[[Class], Any]]:
    def bilinear(models: Class) -> complexity.Result:
        return complexity.bilinear_rank(models, models[0], HORIZON, kind)

    name = kind.capitalize()
    return {
        f"Bellman eluder dimension, {name}": lambda m: complexity.bellman_eluder_dimension(
            m, m[0], EPSILON, HORIZON, kind
        ),
        f"Bilinear rank, {name}": bilinear,
        f"Information gain, {name}": lambda m: complexity.information_gain(bilinear(m).witness.x, EPISODES),
        f"Witness rank, {name}": lambda m: complexity.witness_rank(m, m[0], HORIZON, kind),
        f"GEC, {name}": lambda m: complexity.gec(m, m[0], EPISODES, HORIZON, kind),
    }


MEASURES = {
    **dict(sorted((by_type("q-type") | by_type("v-type")).items())),
    "PO-bilinear rank": po_bilinear_rank,
    "DEC": lambda m: complexity.dec(m, m[0], GAMMA, HORIZON),
    "Optimistic DEC": lambda m: complexity.optimistic_dec(m, m[0], GAMMA, HORIZON),
    "Decoupling coefficient": lambda m: complexity.decoupling_coefficient(m, m[0], HORIZON),
    "Gap to realizability": lambda m: complexity.realizability(m, m[0], HORIZON),
    "Gap to completeness": lambda m: complexity.bellman_completeness(m, m[0], HORIZON),
    "α, as a regular PSR": lambda m: complexity.regular_psr(m[0], 1, HORIZON),
    "α, as a generalized regular PSR": lambda m: complexity.Result(
        regular_alpha(m[0], HORIZON), "lower bound", None
    ),
}


def table() -> str:
    kinds = {"Tabular MDP": tabular, "Linear MDP": linear, "Block MDP": block, "Revealing POMDP": revealing}
    classes = [make(np.random.default_rng(0)) for make in kinds.values()]

    def cell(measure: Callable[[Class], Any], models: Class) -> str:
        try:
            result = measure(models)
        except MexError as error:
            if "MDPs" not in str(error):
                raise
            return "for MDPs only"
        return f"{_MARKS[result.kind]}{round(result.value, 9) + 0:.2g}".replace("-", "−")

    rows = [["Measure", *kinds], ["---"] * (1 + len(kinds))]
    rows += [[name, *(cell(measure, each) for each in classes)] for name, measure in MEASURES.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
