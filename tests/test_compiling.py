"""Compiled kernels against torch's, and compiled runs against plain ones."""

import math
import tomllib
from functools import partial
from itertools import pairwise

import gymnasium
import numpy as np
import pytest
import torch
from helpers import ACCELERATED, SMALL, assert_same_run, assert_same_story, leaves, resume, weights

from mex_torch import Agent
from mex_torch.agents import accelerate
from mex_torch.agents.accelerate import Accelerated, compiling
from mex_torch.agents.accelerate.recording import record
from mex_torch.agents.accelerate.reuse import shared_addresses
from mex_torch.agents.accelerate.translating import translate
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.networks.encoder import Encoder, Inputs
from mex_torch.networks.recurrence import Recurrence

pytestmark = [
    pytest.mark.skipif(not compiling.has_compiler(), reason="needs a C compiler"),
    pytest.mark.filterwarnings("error:Compiling failed"),
]


@pytest.fixture
def left_to_torch(monkeypatch):
    """For each function that is compiled, the names of its kernels that are not."""
    found = []

    def compiled(calls, kernels, result):
        found.append([call.op.name() for call in calls if translate(call) is None])
        return compiling.compiled(calls, kernels, result)

    monkeypatch.setattr(accelerate, "compiled", compiled)
    return found


def assert_compiles_to_the_same(function, draw, left_to_torch, tolerance=2e-5):
    """It is recorded on other arguments than it is compared on."""
    fast = Accelerated(function, torch.device("cpu"), is_pure=True, compiles=True)
    fast(*draw())
    for _ in range(2):
        arguments = draw()
        ours = fast(*arguments)
        theirs = function(*map(torch.from_numpy, arguments))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert left_to_torch == [[]]


def test_products_of_any_shape_and_layout(left_to_torch):
    rng = np.random.default_rng(0)
    sizes = rng.choice([1, 2, 5, 7, 8, 9, 16, 17, 31, 64, 70, 128, 300], (80, 3))

    def products(a, b, sparse):
        results = [sparse @ b[:, :20], sparse.T @ b[: len(sparse), :9], sparse[:1] @ b[:, :16]]
        for case, (rows, inner, columns) in enumerate(sizes):
            left = a[:inner, :rows].T if case % 2 else a[:rows, :inner]
            right = b[:columns, :inner].T if case % 3 else b[:inner, :columns]
            results.append(torch.addmm(b[0, :columns], left, right) if case % 5 else left @ right)
        return results

    def draw():
        sparse = rng.standard_normal((37, 300), np.float32) * (rng.random((37, 300)) < 0.01)
        return *rng.standard_normal((2, 300, 300), np.float32), sparse

    assert_compiles_to_the_same(products, draw, left_to_torch, tolerance=1e-4)


def test_elementwise_kernels_keep_infinities_and_nan(left_to_torch):
    rng = np.random.default_rng(0)

    def everything(x, y, bound):
        unary = (
            torch.exp,
            torch.sigmoid,
            torch.tanh,
            torch.relu,
            torch.abs,
            torch.rsqrt,
            torch.sinh,
            torch.log,
        )
        return [
            *(each(x.T) for each in unary),
            *(x + y, x - 2 * y, 1 - x, x / y, x.square(), x.clamp(-1, 1), x.clamp(max=bound), x * bound),
            *(x < y, ~(x >= 0), torch.where(x > y, x, y[:1]), x.masked_fill(y > 0, -math.inf)),
            *(
                x.amax(dim=1),
                x.amin(dim=0),
                (x > 0).sum(dim=0),
                x[2:].mean(dim=1, keepdim=True),
                (x > 0).float(),
            ),
            *(
                x.argmax(dim=0),
                *x[2:].max(dim=1),
                x.index_select(1, y[2:].argmax(dim=1)),
                torch.stack([x, y], 1),
            ),
        ]

    def draw():
        x, y = (rng.standard_normal((2, 9, 7)) * 10 ** rng.uniform(-4, 1.5, (2, 9, 7))).astype(np.float32)
        x[0] = math.inf, -math.inf, 0, 200, -200, 1e-30, 80
        x[1, rng.integers(7)] = math.nan
        return x, y, np.array(rng.random())

    assert_compiles_to_the_same(everything, draw, left_to_torch)


def with_gradients(module, forward):
    def function(*inputs):
        outputs = forward(*inputs)
        return outputs, torch.autograd.grad(sum(each.square().sum() for each in outputs), module.weights)

    return function


@pytest.mark.parametrize("shape", [(7, 7, 3), (30, 21, 2)])
def test_convolutions_and_their_gradients(left_to_torch, shape):
    rng, encoder = (
        np.random.default_rng(0),
        Encoder(Inputs(0, 0, 0, [shape]), 5, (4, 3), torch.Generator().manual_seed(0)),
    )
    function = with_gradients(encoder, lambda pixels: [encoder(pixels)[:, :2]])
    assert_compiles_to_the_same(
        function, lambda: [rng.standard_normal((3, math.prod(shape)), np.float32)], left_to_torch, 2e-4
    )


@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (3, 1), (5, 9)])
def test_the_lstm_and_its_gradients(left_to_torch, batch, steps):
    rng, lstm = np.random.default_rng(0), Recurrence(3, 1, 10, 8, torch.Generator().manual_seed(0))
    shapes = (batch, steps, 3), (batch, steps, 2), (batch, 20)
    assert_compiles_to_the_same(
        with_gradients(lstm, lstm),
        lambda: [rng.standard_normal(each, np.float32) for each in shapes],
        left_to_torch,
        1e-4,
    )


@pytest.mark.parametrize(
    ("env", "settings"),
    [ACCELERATED[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in ACCELERATED[1:])],
    ids=str,
)
def test_a_compiled_run_learns_the_same_and_resumes_exactly(train, left_to_torch, monkeypatch, env, settings):
    # A Q that starts at zero has ties, which rounding would break differently.
    monkeypatch.setattr("mex_torch.networks.MLP.scale_outputs", lambda *_: None)

    def run(steps, **changes):
        return train(
            env, steps=steps, warm_up_steps=40, burst_growth=15, **SMALL | settings | changes
        ).run_dir

    plain, compiled = weights(run(60)), run(60, compile=True)
    assert len(left_to_torch) >= 2
    assert (
        0 < (weights(compiled) - plain).norm() < 0.02 * (plain - weights(run(60, learning_rate=1e-12))).norm()
    )
    assert_same_run(compiled, resume(run(51, compile=True), steps=60).run_dir)


@pytest.fixture
def soon(monkeypatch):
    """Compiling begins at step 230."""
    monkeypatch.setattr(DiscreteQ, "updates_before_compiling", 30)


def recorded_choice(folder):
    return tomllib.loads((folder / "config.toml").read_text())["compile"]


def test_a_run_compiles_once_it_is_long_enough_however_it_is_broken_up(train, soon, left_to_torch):
    in_parts = train("CartPole-v1", steps=229, **SMALL).run_dir
    train("CartPole-v1", steps=260, compile=False, **SMALL)
    assert not left_to_torch
    whole = train("CartPole-v1", steps=260, **SMALL).run_dir
    assert left_to_torch == [[], []]
    for steps in (230, 245, 260):
        resume(in_parts, steps=steps)
    assert_same_run(whole, in_parts)


def test_an_agent_compiles_once_it_has_run_long_enough(soon, left_to_torch, tmp_path):
    env = gymnasium.make("CartPole-v1")
    agent, seen = (
        Agent("mex-mf", env.observation_space, env.action_space, hidden=[8], updates_per_step=1),
        np.random.default_rng(0).random((251, 4)),
    )
    for step in range(240):
        assert step >= 229 or not left_to_torch
        agent.observe(seen[step], step % 2, 1.0, seen[step + 1], False, False)
    assert left_to_torch
    agent.save(tmp_path / "agent.pt")
    both = agent, Agent.load(tmp_path / "agent.pt")
    for step in range(240, 250):
        for each in both:
            each.observe(seen[step], each.act(seen[step]), 1.0, seen[step + 1], False, False)
    assert leaves(both[0].state_dict()) == leaves(both[1].state_dict())


def test_with_no_compiler_a_run_is_replayed(train, soon, monkeypatch, tmp_path):
    plain = train("CartPole-v1", steps=240, compile=False, **SMALL).run_dir
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    by_default = train("CartPole-v1", steps=240, **SMALL).run_dir
    assert recorded_choice(by_default) is False
    assert_same_story(plain, by_default)
    begun = train("CartPole-v1", steps=210, **SMALL).run_dir
    with pytest.warns(UserWarning, match="Compiling failed.*cannot run .*absent"):
        assert_same_run(plain, train("CartPole-v1", steps=240, compile=True, **SMALL).run_dir)
    monkeypatch.delenv("CC")
    assert_same_run(plain, resume(begun, steps=240, compile="auto").run_dir)


def test_a_resume_with_no_compiler_says_so_and_does_not_stick(train, soon, left_to_torch, monkeypatch):
    folder = train("CartPole-v1", steps=210, **SMALL).run_dir
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Compiling failed.*o'brien"):
        patch.setenv("CC", "/no/such/o'brien/cc")
        resume(folder, steps=235)
    left_to_torch.clear()
    resume(folder, steps=240)
    assert recorded_choice(folder) == "auto" and left_to_torch


def test_c_is_never_given_the_memory_of_another_device(monkeypatch):
    monkeypatch.setattr(accelerate, "compiled", None)
    monkeypatch.setattr(accelerate, "to_tensor", lambda value, device: torch.tensor(value))
    with pytest.raises(UserWarning, match=r"Compiling failed.*mps"):
        Accelerated(lambda x: 3 * x, torch.device("mps"), is_pure=True, compiles=True)(np.float32(2))


def test_what_is_built_is_cached_and_a_damaged_or_unwritable_cache_is_harmless(monkeypatch, tmp_path):
    builds, run = [], compiling._run
    monkeypatch.setattr(
        compiling, "_run", lambda command, source: builds.append("-shared" in command) or run(command, source)
    )

    def triple(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        return Accelerated(lambda x: 3 * x, torch.device("cpu"), is_pure=True, compiles=True)(
            np.float32(2)
        ).item()

    assert (triple("first"), triple("first"), sum(builds)) == (6, 6, 1)
    (built,) = tmp_path.glob("first/mex-torch/*")
    (tmp_path / "damaged/mex-torch").mkdir(parents=True)
    (tmp_path / "damaged/mex-torch" / built.name).write_bytes(built.read_bytes()[: built.stat().st_size // 4])
    (tmp_path / "a file").touch()
    assert (triple("damaged"), triple("a file"), sum(builds)) == (6, 6, 3)


def test_intermediates_share_memory_but_never_with_a_live_tensor_or_the_result():
    def chain(x):
        held = x + 1
        for _ in range(6):
            x = x * 2
        return x + held

    recording = record(partial(chain, torch.ones(100)))
    addresses = shared_addresses(recording.calls, kept=recording.result)
    held, *doubled = (addresses[call.result.data_ptr()] for call in recording.calls[:-1])
    assert len(set(doubled)) == 2
    assert all(first != second for first, second in pairwise(doubled))
    assert held not in doubled
    assert recording.result.data_ptr() not in {*addresses, *addresses.values()}
