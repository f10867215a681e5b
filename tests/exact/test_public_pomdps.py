"""Public .POMDP files, against pomdp-solve's parse and values. They are not ours to ship."""

import csv
import json
from functools import cache

import numpy as np
import pytest
from helpers import ROOT

from mex_torch import MexError
from mex_torch.exact import read_pomdp, solve, to_psr
from mex_torch.exact.psr import psr_rank

PUBLIC = ROOT.parent / "shared/pomdp"
REFUSED = {"ejs7.POMDP": "sums to 1.1", "floatreset.v0.pomdp": "OO"}

if not PUBLIC.exists():
    pytest.skip(f"there is no {PUBLIC}", allow_module_level=True)


@cache
def model_of(name):
    return read_pomdp(PUBLIC / "files" / name)


def rows_of(name):
    with (PUBLIC / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def dense(entries, shape):
    table = np.zeros(shape)
    for *index, chance in entries:
        table[tuple(index)] = chance
    return table


@pytest.mark.parametrize("name", sorted(path.name for path in PUBLIC.glob("files/*")))
def test_a_file_is_read_as_the_reference_solver_reads_it(name):
    if name in REFUSED:
        with pytest.raises(MexError, match=REFUSED[name]):
            model_of(name)
        return
    model = model_of(name)
    if not (path := PUBLIC / f"parsed/{name}.json").exists():
        assert model.transitions(0).sum(axis=2) == pytest.approx(1)
        return
    parsed = json.loads(path.read_text())
    sign = -1 if parsed["values"] == "cost" else 1
    np.testing.assert_allclose(
        model.transitions(0), dense(parsed["T"], model.transitions(0).shape), atol=1e-5
    )
    np.testing.assert_allclose(sign * model.rewards(0), parsed["expected_R"], rtol=1e-5, atol=1e-5)
    if parsed["observations"]:
        np.testing.assert_allclose(
            model.emissions(0), dense(parsed["O"], model.emissions(0).shape), atol=1e-5
        )
        np.testing.assert_allclose(model.start, parsed["start"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "horizon", "value"),
    [(row["file"], row["horizon"], row["value"]) for row in rows_of("values.tsv") if row["horizon"] != "inf"],
)
def test_the_optimal_value_is_the_reference_solvers(name, horizon, value):
    assert solve(model_of(name), int(horizon)).value == pytest.approx(float(value), abs=1e-4)


@pytest.mark.parametrize("row", rows_of("psr_ranks.tsv"), ids=lambda row: row["file"])
def test_the_psr_has_the_listed_rank_and_the_same_probabilities(row):
    model, rng = model_of(row["file"]), np.random.default_rng(0)
    assert psr_rank(model, rewards=False) == int(row["rank"])
    psr = to_psr(model)
    assert len(psr.core_tests[0]) == int(row["rank_with_rewards"])
    for _ in range(10):
        history = (model.observations,)
        for action in rng.integers(model.actions, size=6).tolist():
            longer = [(*history, action, seen) for seen in range(model.observations)]
            chances = np.array([model.probability(each) for each in longer])
            assert [psr.probability(each) for each in longer] == pytest.approx(chances, abs=1e-9)
            history = longer[rng.choice(len(longer), p=chances / chances.sum())]
