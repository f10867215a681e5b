"""Copies and pickles of an `Agent`, and the agent of a run."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from helpers import leaves, slow
from tasks import Walk
from test_agent import drive, new_agent

import mex_torch
from mex_torch import Agent, MexError

WAYS = [copy.deepcopy, copy.copy, lambda each: pickle.loads(pickle.dumps(each))]


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("CartPole-v1", {"burst_growth": 5}),
        ("CartPole-v1", {"encoder": torch.nn.Linear(4, 5)}),
        ("Pendulum-v1", {"name": "mex-rnn", "sequence_length": 4}),
        ("tasks:Rooms-v0", {"name": "ps-mb", "planning_steps": 1, "members": 2}),
        ("mex/Tiger-v0", {"name": "mex-pomdp", "latent_states": 3, "latent_members": 2}),
        *slow(("CartPole-v1", {"compile": True})),
    ],
    ids=str,
)
def test_a_copy_leaves_the_original_alone_and_goes_on_as_it_would(env_id, settings):
    env = gymnasium.make(env_id)
    agent, start = new_agent(env, **settings), env.reset(seed=0)
    for way, steps in zip(WAYS, (35, 9, 9), strict=True):
        twin, before = way(agent), leaves(agent.state_dict())
        actions, _ = drive(twin, copy.deepcopy(env), steps, start)
        assert leaves(agent.state_dict()) == before != leaves(twin.state_dict())
        own_actions, start = drive(agent, env, steps, start)
        assert own_actions == actions and leaves(agent.state_dict()) == leaves(twin.state_dict())
    assert agent.learner.updates


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_made_between_act_and_observe_has_each_envs_mask(way):
    envs = [Walk(), Walk()]
    agent, starts = new_agent(envs[0]), [env.reset(seed=0) for env in envs]
    agent.notes = ["the caller's own"]
    for index, (observation, _) in enumerate(starts):
        agent.act(observation, [index, 1, 0], env_index=index)
    twin = way(agent)
    for index, (observation, _) in enumerate(starts):
        twin.observe(observation, 0, *envs[index].step(0)[1::-1], False, False, env_index=index)
    assert twin.learner.experience.replay.forbidden(np.arange(2), 0).tolist() == [[1, 0, 1], [0, 0, 1]]
    assert twin.notes == agent.notes


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_of_a_policy_acts_the_same(way):
    agent = new_agent(env := gymnasium.make("Pendulum-v1"))
    drive(agent, env, 33)
    policy, observations = agent.policy(), np.random.default_rng(0).random((5, 3))
    assert (way(policy).predict(observations)[0] == policy.predict(observations)[0]).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_with_a_torchscript_encoder_it_is_copied_and_pickling_is_refused():
    agent = new_agent(gymnasium.make("CartPole-v1"), encoder=torch.jit.script(torch.nn.Linear(4, 5)))
    assert leaves(copy.deepcopy(agent).state_dict()) == leaves(agent.state_dict())
    with pytest.raises(MexError, match="TorchScript"):
        pickle.dumps(agent)


@pytest.mark.parametrize(("replay_size", "kept"), [(1_000_000, 100), (75, 75), (20, 20)])
def test_the_agent_of_a_run_keeps_replay_size_transitions(train, tmp_path, replay_size, kept):
    agent = mex_torch.load_agent(train("CartPole-v1", steps=30, replay_size=replay_size).run_dir)
    drive(agent, gymnasium.make("CartPole-v1"), 35)
    agent.save(tmp_path / "agent.pt")
    drive(agent := Agent.load(tmp_path / "agent.pt"), gymnasium.make("CartPole-v1"), 35)
    assert len(agent.learner.experience.replay) == kept


def test_the_agent_of_a_run_has_a_replay_that_fits_in_memory(train, monkeypatch):
    folder = train("CartPole-v1", steps=30).run_dir
    monkeypatch.setattr("mex_torch.settings.machine.memory", lambda: 2**27)
    assert 10_000 < mex_torch.load_agent(folder).learner.experience.replay.capacity < 200_000
