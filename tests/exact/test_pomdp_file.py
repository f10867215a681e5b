"""The .POMDP reader, on files written here."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
from helpers import ROOT

from mex_torch import MexError
from mex_torch.envs.tasks.pomdps import Tiger
from mex_torch.exact import TooLarge, read_pomdp, solve

SAMPLE = (ROOT / "envs/tiger.POMDP").read_text()
PREAMBLE = "states: a b c\nactions: go\nobservations: 2\n"
TABLES = "T: * identity\nO: * uniform\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "task.POMDP"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_pomdp(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r").encode("utf-16"),
        ("# café \x85 T: 9 \x0c O: 9\n" + SAMPLE).encode("latin-1"),
        " ".join(line.partition("#")[0] for line in SAMPLE.splitlines()).replace(" : ", ":"),
        SAMPLE.replace("reward", "rewards\ndiscount : .9").replace("0.15", "1.5E-1").replace("0.85", "+.85"),
        SAMPLE.replace("* -1", "* : -1").replace("* 10", "* : 10").replace("* uniform", "* : uniform"),
        SAMPLE.replace("reward", "cost")
        .replace("* 10", "* -1e1")
        .replace("-100", "100")
        .replace("-1\n", "1\n"),
        SAMPLE.replace("-100", "-\n100").replace("* -1", "* - 1").replace("* 10", "* + 10"),
        SAMPLE.replace("* uniform", "* reset"),
    ],
    ids=[
        "plain",
        "BOM and CRLF",
        "UTF-16",
        "Latin-1",
        "one line",
        "numbers",
        "extra colons",
        "costs",
        "signs",
        "reset",
    ],
)
def test_each_dialect_gives_the_same_model(read, content):
    model, tiger = read(content), Tiger().model
    for table in ("transitions", "emissions", "rewards"):
        assert getattr(model, table)(0) == pytest.approx(getattr(tiger, table)(0))


@pytest.mark.parametrize(
    ("start", "weights"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: reset", [1, 1, 1]),
        ("start: .25 0 .75", [1, 0, 3]),
        ("start: 0 1 0", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: b", [0, 1, 0]),
        ("start: a c", [1, 0, 1]),
        ("start include: 0 b", [1, 1, 0]),
        ("start exclude : a", [0, 1, 1]),
    ],
)
def test_each_form_of_start_is_read_and_is_what_reset_means(read, start, weights):
    model = read(f"{PREAMBLE}{start}\n{TABLES}T: go : b reset")
    assert model.start == pytest.approx(np.array(weights) / sum(weights))
    assert model.transitions(0)[0, 1] == pytest.approx(model.start)


def test_reset_in_an_observation_row_is_the_start_or_is_refused_where_that_cannot_fit(read):
    start, row = "start: .25 0 .75\n", "O: go : b reset"
    model = read(PREAMBLE.replace("2", "3") + start + TABLES + row)
    assert model.emissions(0)[0, 1].tolist() == [0.25, 0, 0.75]
    assert read(PREAMBLE + TABLES + row).emissions(0)[0, 1].tolist() == [0.5, 0.5]
    with pytest.raises(MexError, match="3 states, not 2 observations"):
        read(PREAMBLE + start + TABLES + row)


def test_a_file_with_no_observations_is_an_mdp(read):
    model = read("states: 2 actions: 2 T: * uniform R: 0 1 2 3 4 R: 1 : 0 : * 5 R: 1 : 1 0 2")
    assert model.rewards(0).tolist() == [[1.5, 3.5], [5, 1]]
    assert solve(model, 1).value == (5 + 3.5) / 2, "it sees the first state"


def random_file(seed):
    """Statements of every form in a random order, and the arrays that assigning them in turn gives."""
    rng = np.random.default_rng(seed)
    sizes = dict(zip("sao", rng.integers(1, 4, 3).tolist(), strict=True))
    axes = {"T": "ass", "O": "aso", "R": "asso"}
    tables = {name: np.zeros([sizes[axis] for axis in axes[name]]) for name in axes}
    lines = [
        f"{keyword}: {' '.join(f'x{index}' for index in range(sizes[keyword[0]]))}"
        for keyword in rng.permutation(["states", "actions", "observations"])
    ]

    def assign(name, index, values):
        fields = [rng.choice([f"x{each}", str(each)]) if isinstance(each, int) else "*" for each in index]
        numbers = rng.choice([" ", "\n"]).join(map(repr, np.ravel(values).tolist()))
        lines.append(f"{name}: {rng.choice([':', ' : ']).join(fields)} {numbers}")
        tables[name][tuple(index)] = values

    for name in ["T", "O", *rng.choice(list("TORR"), 20)]:
        shape, is_first = tables[name].shape, not tables[name].any()
        count = rng.integers(2, 5) if name == "R" else 1 if is_first else rng.integers(1, 3)
        index = [
            slice(None) if is_first or rng.random() < 0.4 else int(rng.integers(n)) for n in shape[:count]
        ]
        if name == "R":
            assign(name, index, rng.integers(-2, 3, shape[count:]) / 4)
        elif count == 2 and rng.random() < 0.5:
            assign(name, [*index, slice(None)], 0)
            assign(name, [*index, int(rng.integers(shape[-1]))], 1)
        else:
            assign(name, index, rng.dirichlet(np.ones(shape[-1]), shape[count:-1]))
    return "\n".join(lines), tables


@pytest.mark.parametrize("seed", range(40))
def test_the_last_statement_to_touch_an_entry_wins(read, seed):
    text, tables = random_file(seed)
    model = read(text)
    assert model.transitions(0) == pytest.approx(tables["T"])
    assert model.emissions(0) == pytest.approx(tables["O"])
    assert model.rewards(0) == pytest.approx(np.einsum("ast,ato,asto->as", *tables.values()))
    assert all(model.payoff(*index) == reward for index, reward in np.ndenumerate(tables["R"]))


def test_a_damaged_file_is_read_or_refused_and_nothing_else(read):
    rng, outcomes = random.Random(0), set()
    strays = [":", "*", "-1", "1e999", "nan", "9" * 5000, "uniform", "reset", "start", "R:", "\0", "é", ""]
    for _ in range(600):
        words = rng.choice([SAMPLE, random_file(rng.randrange(9))[0]]).replace("\n", "\n ").split(" ")
        for _ in range(rng.randint(1, 3)):
            words[rng.randrange(len(words))] = rng.choice(rng.choice([strays, words]))
        try:
            outcomes.add(bool(np.isfinite(read(" ".join(words)).rewards(0)).all()))
        except MexError as error:
            outcomes.add("refused" if len(str(error)) < 500 else "refused at length")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("T: go : a\n.5 .6 0", "line 6: the row T: go : a sums to 1.1, not 1, in 'T: go : a .5 .6 0'"),
        ("T: go : d : a 1", "line 6: 'd' is not one of the 3 states, in 'T: go : d : a 1'"),
        ("O: go : a : 2 1", "line 6: '2' is not one of the 2 observations"),
        ("T: go\n1 0 0\n0 1,0 0\n0 0 1", "line 8: '1,0' is not a number"),
        ("T: go : a 1 0", "line 6: expected 3 numbers, but found 2"),
        ("T: go : a 1 -1 1", "line 6: the chance -1 is negative"),
        ("R: go 1", "line 6: R takes 2 to 4 indices, not 1"),
        ("R: * : * : * : * 1e999", "line 6: a number is too large"),
        ("O: go identity", "line 6: identity cannot be used here"),
        ("\nOO: go uniform", "line 7: OO, .* is not supported"),
        ("Q: 1", "line 6: 'Q' is no keyword"),
        ("states: 4", "line 6: states was already given on line 1"),
        ("start: .5 .4 0", "line 6: the start sums to 0.9"),
        ("start exclude: a b c", "line 6: no state is left"),
        ("discount: 2", "line 6: the discount must be from 0 to 1"),
    ],
)
def test_an_error_names_its_line_cause_and_statement(read, statements, message):
    with pytest.raises(MexError, match=f"task.POMDP: {message}"):
        read(PREAMBLE + TABLES + statements)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "states must be declared"),
        ("states: a a", "the name 'a' is used twice"),
        (PREAMBLE + "T: * identity", "the row O: go : a is never set"),
        (b"\x89PNG\r\n\x1a\n", "line 1: expected a keyword and a colon"),
    ],
)
def test_an_incomplete_file_is_refused(read, content, message):
    with pytest.raises(MexError, match=message):
        read(content)


def peak_mib(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "sizes", ["states: 99999999999", "states: 5000 actions: 900", f"actions: {'9' * 9999}"]
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(read, sizes):
    def refuse():
        with pytest.raises(TooLarge, match="line 1"):
            read(f"{sizes} observations: 2 {TABLES}")

    assert peak_mib(refuse) < 1


def test_a_large_file_never_builds_its_whole_reward_table(read):
    lines = ["states: 900 actions: 5 observations: 30 O: * uniform R: * : * : 1 : 0 30"]
    for action, state in itertools.product(range(5), range(900)):
        lines.append(f"T: {action} : {state} : {(state + action) % 900} 1")

    def check():
        assert np.argwhere(read("\n".join(lines)).rewards(0).round(9) == 1)[:2].tolist() == [[0, 1], [1, 0]]

    assert peak_mib(check) < 300
