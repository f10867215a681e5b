"""Compiled functions and runs, against plain ones.

A build takes seconds, so most tests here run the trace itself in place of what IREE would make of it.
"""

import itertools
import random
import subprocess
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from helpers import COMPILED, SMALL, assert_same_run, leaves, resume, slow, weights
from torch import nn

from mex_torch import Agent
from mex_torch.agents.compile import function as compiling
from mex_torch.agents.compile import runtime
from mex_torch.agents.compile.function import Compiled
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.networks.matrix_game import equilibrium

pytestmark = pytest.mark.filterwarnings("error:Compiling failed")

ONE_HOT = "mex/DeepSea-v0", {"env_kwargs": {"size": 10}}


def run_trace(trace):
    return partial(runtime._function(trace.source), None, *trace.arguments)


@pytest.fixture
def builds(monkeypatch):
    """The traces that would have been built."""
    traces = []
    monkeypatch.setattr(compiling, "compiled", lambda trace: traces.append(trace) or run_trace(trace))
    return traces


def switched_on(function, device="cpu"):
    wrapped = Compiled(function, torch.device(device))
    wrapped.is_on = True
    return wrapped


def test_a_compiled_function_sees_new_arguments_changes_its_state_and_runs_no_python():
    total, calls = torch.zeros(2), []

    def add_a_square(number):
        calls.append(1)
        return total.add_(number.square()).sum()

    function = switched_on(add_a_square)
    assert function(np.full(2, 1.0)).item() == 2
    calls.clear()
    assert [function(np.full(2, number)).item() for number in (2.0, 3.0)] == [10, 28]
    assert total.tolist() == [14, 14] and not calls


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.item() + x, "into Python"),
        (lambda x: x[x > 0].sum(), "shape depends"),
        (lambda x: x + torch.rand(1), "random"),
    ],
)
def test_what_compiling_would_get_wrong_runs_plainly_and_says_why(builds, function, reason):
    total = torch.zeros(1)
    plain = switched_on(lambda x: function(total.add_(x)))
    with pytest.warns(UserWarning, match=f"Compiling failed.*{reason}"):
        first = plain(np.float32([-1])).item()
    second = plain(np.float32([3])).item()
    assert total.item() == 2 and not builds
    assert second > 1.99 and second - first != 3


def test_a_build_that_gives_other_numbers_is_refused_and_changes_nothing(train, monkeypatch):
    def with_no_gradient_through_relu(trace):
        source = trace.source.replace(
            "torch.ops.aten.threshold_backward.default", "(lambda first, *_: first)"
        )
        return partial(runtime._function(source), None, *trace.arguments)

    monkeypatch.setattr(compiling, "compiled", with_no_gradient_through_relu)
    with pytest.warns(UserWarning, match="Compiling failed.*another result"):
        refused = train("CartPole-v1", steps=220, compile=True, **SMALL).run_dir
    assert_same_run(refused, train("CartPole-v1", steps=220, compile=False, **SMALL).run_dir)


@pytest.mark.parametrize("wrong_calls", [1, 2])
def test_one_call_that_differs_is_taken_for_rounding_and_two_are_not(wrong_calls):
    total, errors = torch.zeros(1), iter([1] * wrong_calls)
    calls = (lambda: total.add_(1 + next(errors, 0)), lambda: total.add_(1))
    check = partial(compiling._check, *calls, [total], [])
    if wrong_calls == 1:
        check()
        assert total.item() == compiling._CHECKED_CALLS
    else:
        with pytest.raises(RuntimeError, match="another result"):
            check()


def test_a_result_may_differ_by_rounding_at_every_call_but_by_no_more(monkeypatch):
    def doubled(error):
        def off_by_error(trace):
            source = trace.source.replace("torch.ops.aten.mul.Tensor", f"(lambda x, y: x * y + {error})")
            return partial(runtime._function(source), None, *trace.arguments)

        monkeypatch.setattr(compiling, "compiled", off_by_error)
        return switched_on(lambda x: x * 2)(np.float32([1])).item()

    assert doubled(1e-4) == pytest.approx(2.0001)
    with pytest.warns(UserWarning, match="Compiling failed.*another result"):
        assert doubled(0.5) == 2


def test_a_compiler_that_cannot_start_is_named(train, monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "_SCRIPT", tmp_path / "broken.py")
    runtime._SCRIPT.write_text("import a_compiler")
    with pytest.warns(UserWarning, match="Compiling failed.*No module named 'a_compiler'"):
        failed = train("CartPole-v1", steps=220, compile=True, **SMALL).run_dir
    assert_same_run(failed, train("CartPole-v1", steps=220, compile=False, **SMALL).run_dir)


def test_the_compiler_is_never_given_the_memory_of_another_device(builds):
    with pytest.raises(UserWarning, match="Compiling failed"):
        switched_on(lambda x: 3 * x, "meta")(np.float32(2))
    assert not builds


def assert_learns_the_same_and_resumes_exactly(train, monkeypatch, env, settings):
    # A Q that starts at zero has ties, which rounding would break differently.
    monkeypatch.setattr("mex_torch.networks.MLP.scale_outputs", lambda *_: None)

    def run(steps, **changes):
        return train(
            env, steps=steps, warm_up_steps=40, burst_growth=15, **SMALL | settings | changes
        ).run_dir

    plain, fast = weights(run(60)), run(60, compile=True)
    assert (weights(fast) - plain).norm() < 0.02 * (plain - weights(run(60, learning_rate=1e-12))).norm()
    assert_same_run(fast, resume(run(51, compile=True), steps=60).run_dir)


@pytest.mark.parametrize(
    ("env", "settings"),
    [*COMPILED[:2], ONE_HOT, *slow(*COMPILED[2:])],
    ids=str,
)
def test_a_trace_repeats_the_update(train, builds, monkeypatch, env, settings):
    assert_learns_the_same_and_resumes_exactly(train, monkeypatch, env, settings)
    assert len(builds) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *(COMPILED[index] for index in (0, 1, 2, 7, 8)),
        ("Pendulum-v1", {"agent": "mex-mb", "planning_steps": 1, "actor_delay": 1}),
        ONE_HOT,
        ("CartPole-v1", {"encoder": "torch.nn:Linear(4, 6)"}),
    ],
    ids=str,
)
def test_a_compiled_run_learns_the_same_and_resumes_exactly(train, monkeypatch, env, settings):
    made, build = [], compiling.compiled
    monkeypatch.setattr(compiling, "compiled", lambda trace: made.append(1) or build(trace))
    assert_learns_the_same_and_resumes_exactly(train, monkeypatch, env, settings)
    assert len(made) >= 2


@pytest.mark.slow
def test_large_convolutions_and_what_iree_lacks_stay_in_torch():
    layer, rng = nn.Conv2d(4, 16, 7, 4), np.random.default_rng(0)

    def function(images):
        features = layer(images).relu().flatten(1)[:, :64]
        for _ in range(12):
            features = (features * 0.9).sin()
        return torch.special.i0e(features).sum(), *torch.autograd.grad(features.sum(), [*layer.parameters()])

    fast = switched_on(function)
    for _ in range(2):
        images = rng.standard_normal((8, 4, 84, 84), np.float32)
        torch.testing.assert_close(fast(images), function(torch.from_numpy(images)), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_small_convolutions_of_any_shape_give_torch_s_values_and_gradients(channels_last):
    torch.manual_seed(0)
    networks = nn.ModuleList(
        [
            nn.Sequential(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0)), nn.ReLU(), nn.Conv2d(6, 5, 3, padding=1)),
            nn.Conv2d(4, 3, 2, 3, bias=False),
            nn.Conv2d(4, 2, 3, dilation=2),
            nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 5)),
        ]
    )

    def function(images):
        maps = images.permute(0, 3, 1, 2) if channels_last else images
        features = torch.cat([network(maps).flatten(1) for network in networks], 1)
        return features, *torch.autograd.grad(features.sin().sum(), [*networks.parameters()])

    fast, rng = switched_on(function), np.random.default_rng(0)
    for _ in range(2):
        images = rng.standard_normal((3, 9, 7, 4) if channels_last else (3, 4, 9, 7), np.float32)
        torch.testing.assert_close(fast(images), function(torch.from_numpy(images)), rtol=1e-3, atol=1e-3)
    assert fast.is_on


@pytest.mark.slow
def test_matrix_games_are_solved_by_one_module(monkeypatch):
    """An operator that IREE refuses would cut each pivot in two, at many times the cost."""
    made, build, rng = [], runtime._cached, np.random.default_rng(0)
    monkeypatch.setattr(runtime, "_cached", lambda request: made.append(build(request)) or made[-1])

    def value(payoffs):
        return equilibrium(payoffs, payoffs > -9).value(payoffs)

    fast = switched_on(value)
    for _ in range(2):
        payoffs = rng.standard_normal((4, 3, 3), np.float32)
        torch.testing.assert_close(fast(payoffs), value(torch.from_numpy(payoffs)))
    assert [len(parts) for _, parts, _ in made] == [1]


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(DiscreteQ, "updates_worth_compiling", 50)
    monkeypatch.setattr("mex_torch.agents.schedule._UNCOMPILED_SHARE", 0.2)


def test_only_a_long_run_compiles_and_it_is_the_same_however_it_is_broken_up(train, soon, builds):
    short = train("CartPole-v1", steps=249, **SMALL).run_dir
    train("CartPole-v1", steps=280, compile=False, **SMALL)
    train("CartPole-v1", callbacks=lambda event: event.step == 210 and event.stop(), **SMALL)
    assert not builds
    whole = train("CartPole-v1", steps=280, burst_growth=50, **SMALL).run_dir
    assert len(builds) == 2
    in_parts = train("CartPole-v1", steps=250, burst_growth=50, **SMALL).run_dir
    for steps in (261, 280):
        resume(in_parts, steps=steps)
    assert_same_run(whole, in_parts)
    builds.clear()
    resume(short, steps=260)
    assert len(builds) == 2


def test_an_agent_compiles_once_it_has_run_long_enough(soon, builds, tmp_path):
    env = gymnasium.make("CartPole-v1")
    agent = Agent("mex-mf", env.observation_space, env.action_space, hidden=[8], updates_per_step=1)
    seen = np.random.default_rng(0).random((251, 4))
    for step in range(240):
        assert step > 220 or not builds
        agent.observe(seen[step], step % 2, 1.0, seen[step + 1], False, False)
    assert builds
    agent.save(tmp_path / "agent.pt")
    both = agent, Agent.load(tmp_path / "agent.pt")
    for step in range(240, 250):
        for each in both:
            each.observe(seen[step], each.act(seen[step]), 1.0, seen[step + 1], False, False)
    assert leaves(both[0].state_dict()) == leaves(both[1].state_dict())


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * (self.calls < 1e9)


class Drawing(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * random.random()


@pytest.mark.parametrize("kind", [Counting, Drawing])
def test_an_encoder_whose_python_changes_is_not_frozen(train, builds, kind):
    with pytest.warns(UserWarning, match="--compile does nothing"):
        train("CartPole-v1", encoder=kind(4, 3), steps=205, compile=True, **SMALL)
    assert not builds
    train("CartPole-v1", encoder=nn.Linear(4, 3), steps=205, compile=True, **SMALL)
    assert builds


def test_other_seeds_and_rates_share_a_build_and_other_sizes_do_not(train, builds):
    for changes in (
        {"seed": 0},
        {"seed": 1, "learning_rate": 0.01, "discount": 0.9, "eta": 3.0},
        {"return_steps": 2},
    ):
        train("CartPole-v1", steps=202, compile=True, **SMALL, **changes)
    first, second, other = (trace.source for trace in builds if "threshold_backward" in trace.source)
    assert first == second != other


@pytest.mark.slow
def test_what_is_built_is_cached_and_a_damaged_or_unwritable_cache_is_harmless(monkeypatch, tmp_path):
    counter, run = itertools.count(), subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *given, **named: (next(counter), run(*given, **named))[1])

    def triple(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        return switched_on(lambda x: 3 * x)(np.float32(2)).item()

    assert (triple("cache"), triple("cache")) == (6, 6)
    (built,) = tmp_path.glob("cache/mex-torch/*")
    built.write_bytes(built.read_bytes()[:-9])
    (tmp_path / "a file").touch()
    assert (triple("cache"), triple("cache"), triple("a file"), next(counter)) == (6, 6, 6, 3)
