"""What an update may and may not do, on any device."""

import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, resume, weights

from mex_torch import Agent
from mex_torch.agents import table
from mex_torch.hypotheses.discrete_q import DiscreteQ

IMAGES = {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]}


def test_an_agent_that_is_dropped_frees_its_replay_at_once():
    agent = Agent("mex-mf", spaces.Discrete(2), spaces.Discrete(2), warm_up_steps=1)
    for _ in range(3):
        agent.observe(0, agent.act(0), 1.0, 0, False, False)
    replay = weakref.ref(agent.learner.experience.replay)
    del agent
    assert replay() is None


def test_compiling_what_cannot_be_compiled_gets_a_note(train):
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
    monkeypatch.setattr("mex_torch.agents.agent.check_device", lambda device: None)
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
    train("CartPole-v1", agent="mex-counting", steps=230, compile=True, **SMALL)
    assert len(calls) == 30
