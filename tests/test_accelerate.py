"""Replayed updates, against the plain ones that they stand for."""

import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ACCELERATED, SMALL, assert_same_run, assert_same_story, resume, run_plainly, weights

from mex_torch import Agent
from mex_torch.agents import accelerate, table
from mex_torch.agents.accelerate import Accelerated
from mex_torch.hypotheses.discrete_q import DiscreteQ

IMAGES = {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]}


def accelerated(function):
    return Accelerated(function, torch.device("cpu"), is_pure=True, compiles=False)


def test_a_replay_sees_new_arguments_and_runs_no_python():
    total, calls = torch.zeros(2), []

    def add_a_square(number):
        calls.append(1)
        return total.add_(number.square()).sum()

    function = accelerated(add_a_square)
    assert [function(np.full(2, number, np.float32)).item() for number in (1, 2, 3)] == [2, 10, 28]
    assert len(calls) == 1


@pytest.mark.parametrize(
    "function", [lambda x: x.item() + x, lambda x: x[x > 0].sum(), lambda x: x + torch.rand(1)]
)
def test_what_a_replay_would_get_wrong_runs_plainly(function):
    total = torch.zeros(1)
    plain_or_not = accelerated(lambda x: function(total.add_(x)))
    first, second = (plain_or_not(np.float32([each])).item() for each in (-1, 3))
    assert total.item() == 2
    assert second > 1.99 and second - first != 3


@pytest.mark.parametrize(("env", "settings"), [*ACCELERATED, ("mex/RiverSwim-v0", {"measure": "regret"})])
def test_a_replayed_run_is_the_plain_run_to_the_bit(train, monkeypatch, env, settings):
    attempts, recorded, record = [], [], Accelerated._record
    monkeypatch.setattr(
        Accelerated,
        "_record",
        lambda *given: attempts.append(1) or recorded.append(record(*given)) or recorded[-1],
    )
    replayed = train(env, steps=260, **SMALL, **settings)
    assert len(recorded) == len(attempts) >= 2
    run_plainly(monkeypatch)
    assert_same_story(replayed.run_dir, train(env, steps=260, **SMALL, **settings).run_dir)


def test_a_failure_to_replay_changes_nothing(train, monkeypatch):
    replayed = train("CartPole-v1", steps=220, **SMALL).run_dir
    monkeypatch.setattr(accelerate, "bind", lambda call: lambda: 1 / 0)
    assert_same_run(replayed, train("CartPole-v1", steps=220, **SMALL).run_dir)


def test_an_agent_that_is_dropped_frees_its_replay_at_once():
    agent = Agent("mex-mf", spaces.Discrete(2), spaces.Discrete(2), warm_up_steps=1)
    for _ in range(3):
        agent.observe(0, agent.act(0), 1.0, 0, False, False)
    replay = weakref.ref(agent.learner.experience.replay)
    del agent
    assert replay() is None


def test_compiling_what_is_not_replayed_gets_a_note(train):
    with pytest.warns(UserWarning, match="--compile does nothing"):
        train("FrozenLake-v1", agent="mex-pomdp", steps=1, compile=True)


@pytest.mark.parametrize(
    "task",
    [
        {"env": "CartPole-v1", "horizon": 2, "replay_size": 50},  # its table has to grow
        {"env": "Taxi-v4"},
        {"env": "Pendulum-v1", "agent": "mex-rnn"},
        IMAGES,
    ],
)
@pytest.mark.slow
def test_a_replay_on_the_device_gives_the_same_run(train, monkeypatch, task):
    on_the_host = train(steps=240, **task, **SMALL).run_dir
    begun_on_the_host = train(steps=100, **task, **SMALL).run_dir
    monkeypatch.setattr("mex_torch.batches._is_remote", lambda device: True)
    for run in train(steps=240, **task, **SMALL), resume(begun_on_the_host, steps=240):
        torch.testing.assert_close(weights(run.run_dir), weights(on_the_host), atol=1e-4, rtol=0)


@pytest.mark.parametrize("agent", ["mex-mf", "ps-mf"])
@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize("observations", [spaces.Box(0, 1, (3,)), spaces.Box(0, 255, (6, 6, 3), np.uint8)])
def test_an_update_never_reads_from_its_device(monkeypatch, agent, observations, actions):
    """A meta tensor has no values, so whatever would make a GPU synchronise fails on it."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # in place, as for CUDA
    monkeypatch.setattr("mex_torch.agents.agent._check_device", lambda device: None)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *args, **kwargs: None)  # it has no meta kernel
    run_plainly(monkeypatch)
    driven = Agent(agent, observations, actions, device="meta", hidden=[8], replay_size=9, warm_up_steps=5)
    for _ in range(8):
        driven.observe(observations.sample(), actions.sample(), 1, observations.sample(), True, False)
    assert driven.learner.terms.mean_loss.is_meta
    with pytest.raises(RuntimeError, match="meta"):
        driven.learner.check_health()


def test_a_subclass_runs_its_own_python_at_every_update(train, monkeypatch):
    calls = []

    class Counting(DiscreteQ):
        def terms(self, batch):
            calls.append(1)
            return super().terms(batch)

    def build(spaces, settings, generator):
        return Counting(spaces.features, spaces.actions.size, settings, generator)

    monkeypatch.setitem(table.CLASSES, "counting", build)
    train("CartPole-v1", agent="mex-counting", steps=230, **SMALL)
    assert len(calls) == 30
