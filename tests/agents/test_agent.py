"""`mex_torch.Agent`, in a user's own loop."""

import copy
import math
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import leaves, slow
from tasks import Cue, Doors

from mex_torch import Agent, MexError
from mex_torch.agents.table import agent_names
from mex_torch.settings.seeds import split_seed

SMALL = {"hidden": [16], "batch_size": 32, "warm_up_steps": 30, "replay_size": 500}


def new_agent(env, name="mex-mf", **settings):
    return Agent(name, env.observation_space, env.action_space, **SMALL | settings)


def drive(agent, env, steps, start=None, choose=None):
    """Returns the actions, and the observation and info to go on from."""
    (observation, info), actions = start or env.reset(seed=split_seed(0).env), []
    for _ in range(steps):
        action = (
            choose(observation) if choose else agent.act(observation, action_mask=info.get("action_mask"))
        )
        following, reward, terminated, truncated, info = env.step(action)
        agent.observe(observation, action, reward, following, terminated, truncated)
        observation, info = env.reset() if terminated or truncated else (following, info)
        actions.append(np.ravel(action).tolist())
    return actions, (observation, info)


@pytest.mark.parametrize(
    ("env_id", "name"), [("CartPole-v1", "mex-mf"), ("Pendulum-v1", "mex-rnn"), ("FrozenLake-v1", "ps-mb")]
)
def test_it_learns_what_train_does(train, env_id, name):
    env = gymnasium.make(env_id)
    agent = new_agent(env, name)
    drive(agent, env, 100)
    trained = train(env_id, agent=name, steps=100, device="cpu", **SMALL).policy
    assert leaves(agent.policy().state_dict()) == leaves(trained.state_dict())


@pytest.mark.parametrize("name", agent_names())
def test_saved_in_mid_episode_it_goes_on_exactly(name, tmp_path):
    env = gymnasium.make("mex/Tiger-v0")
    agent = new_agent(env, name)
    _, start = drive(agent, env, 43)
    agent.save(tmp_path / "agent.pt")
    loaded, copied = Agent.load(tmp_path / "agent.pt"), copy.deepcopy(env)
    assert drive(agent, env, 20, start)[0] == drive(loaded, copied, 20, start)[0]
    assert leaves(agent.state_dict()) == leaves(loaded.state_dict())
    assert agent.learner.updates


@pytest.mark.parametrize("name", ["mex-mf", *slow("mex-mb", "mex-rnn", "mex-pomdp")])
def test_it_learns_from_a_teacher_without_ever_acting(name):
    env = Cue(action_space=spaces.Discrete(3, start=5), answers=(7, 5, 6))
    env.action_space.seed(0)
    agent = new_agent(env, name)
    drive(agent, env, 500, choose=lambda observation: env.action_space.sample())
    assert agent.policy().predict(np.arange(3))[0].tolist() == [7, 5, 6]


def test_it_keeps_to_masks_that_only_act_is_given():
    env = Doors()
    agent = new_agent(env)
    drive(agent, env, 300)
    assert env.closed_doors_tried == 0
    observation, info = env.reset()
    assert agent.policy().predict(observation)[0] == 1 + np.flatnonzero(info["action_mask"])[-1]


STEP = {
    "observation": np.zeros(4),
    "action": 0,
    "reward": 1.0,
    "next_observation": np.ones(4),
    "terminated": False,
    "truncated": False,
}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"observation": np.zeros(3)}, "shape"),
        ({"observation": np.zeros((1, 4))}, "shape"),
        ({"observation": (np.zeros(4), {})}, "not an array"),
        ({"next_observation": np.full(4, math.nan)}, "NaN"),
        ({"action": 2}, "outside its space"),
        ({"action": 0.5}, "outside its space"),
        ({"action": [0, 1]}, "shape"),
        ({"action": None}, "action is None"),
        ({"reward": math.inf}, "reward is inf"),
        ({"terminated": {}}, "terminated is"),
        ({"truncated": "no"}, "truncated is"),
        ({"action_mask": [0, 1]}, "forbids"),
        ({"next_action_mask": [1]}, "action_mask is not 2"),
    ],
    ids=str,
)
def test_misuse_is_named_and_changes_nothing(wrong, message):
    env = gymnasium.make("CartPole-v1")
    agent = new_agent(env)
    drive(agent, env, 35)
    before = leaves(agent.state_dict())
    with pytest.raises(MexError, match=message):
        agent.observe(**STEP | wrong)
    if "observation" in wrong:
        with pytest.raises(MexError, match=message):
            agent.act(wrong["observation"])
    assert leaves(agent.state_dict()) == before
    agent.observe(**STEP)
    assert leaves(agent.state_dict()) != before


@pytest.mark.parametrize("action", [[2.1], [math.nan], [[0.0, 0.0]]])
def test_a_continuous_action_outside_its_space_is_refused(action):
    with pytest.raises(MexError, match="action is"):
        new_agent(gymnasium.make("Pendulum-v1")).observe(np.zeros(3), action, 0, np.zeros(3), False, False)


@pytest.mark.parametrize(("settings", "message"), [({"steps": 5}, "not of an Agent"), ({"etta": 1}, "eta")])
def test_a_setting_that_it_lacks_is_named(settings, message):
    with pytest.raises(MexError, match=message):
        new_agent(Cue(), **settings)


def test_a_reset_in_mid_episode_begins_a_new_one():
    agent = new_agent(Cue())
    for observation, following in [(0, 1), (1, 2), (0, 1)]:
        agent.observe(observation, 0, 0.0, following, False, False)
    replay = agent.learner.experience.replay
    assert (replay.step[:3].tolist(), replay.truncated[:3].tolist()) == ([0, 1, 0], [False, True, False])


def test_it_leaves_the_callers_randomness_and_threads_alone():
    before = torch.get_rng_state(), torch.get_num_threads()
    drive(new_agent(Cue(), "mex-rnn", threads=2), Cue(), 40)
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]


@pytest.mark.slow
def test_a_large_discrete_observation_is_an_index_and_is_learned():
    env = Cue(spaces.Discrete(100_000), lambda cue, rng: 33_333 * cue + int(rng.integers(5)))
    agent = new_agent(env)
    drive(agent, env, 400)
    assert agent.policy().predict(np.array([1, 33_334, 66_670]))[0].tolist() == [0, 1, 2]
    tracemalloc.start()
    drive(agent, env, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000  # one one-hot observation takes twice that, and measuring the scales half


def test_bursts_start_at_one_step_and_grow_to_their_limit():
    agent, updates = new_agent(Cue(), burst_growth=40, burst_steps=4), [0]
    for _ in range(300):
        agent.observe(0, 0, 0.0, 0, True, False)
        updates.append(agent.learner.updates)
    bursts = np.diff(updates)[np.diff(updates) > 0]
    assert (bursts[0], bursts[-1], bursts.max()) == (1, 4, 4) and (np.diff(bursts) >= 0).all()
    assert updates[-1] > 300 - 30 - 4
