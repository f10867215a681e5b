"""Leverage within episodes, against brute force, and when it takes over from the counts."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TESTS, assert_same_run, resume

import mex_torch
from mex_torch import Agent


class Corridor(gymnasium.Env):
    """A ring that no one action leads round. With `repainted`, its places look different in each episode."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3)

    def __init__(self, repainted=True):
        self.repainted, self.looks = repainted, np.random.default_rng(0).standard_normal((6, 3), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        if self.repainted:
            self.looks = self.np_random.standard_normal((6, 3), np.float32)
        return self.looks[0], {}

    def step(self, action):
        self.place, self.steps = (self.place + (action + self.place) % 3 - 1) % 6, self.steps + 1
        return self.looks[self.place], 0.0, False, self.steps == 30, {}


def played(env, steps, **settings):
    """The agent, and the places that it went through in each episode, with its action at each."""
    agent = Agent(
        "mex-mf", env.observation_space, env.action_space, hidden=[16], replay_size=2_000, **settings
    )
    (observation, _), episodes = env.reset(seed=0), [[]]
    for _ in range(steps):
        place, action = env.place, agent.act(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, following, terminated, truncated)
        episodes[-1].append((place, int(action), env.place))
        observation = env.reset()[0] if truncated else following
        episodes += [[]] * truncated
    return agent, episodes


@pytest.mark.parametrize("repainted", [False, True])
def test_it_applies_only_where_each_episode_looks_new(repainted):
    agent, _ = played(Corridor(repainted), 600, warm_up_steps=601)
    assert agent.learner.experience.leverage.first_visits.applies == repainted


def test_the_bonus_is_for_the_first_arrival_at_each_place():
    agent, episodes = played(Corridor(), 620, warm_up_steps=621)
    experience, expected = agent.learner.experience, []
    experience.catch_up()
    for episode in episodes:
        arrivals = [end for _, _, end in episode]
        for step, (start, action, end) in enumerate(episode):
            expected.append(np.eye(3)[action] * (end != start and end not in arrivals[:step]))
    (batch,) = experience.batches(1)
    np.testing.assert_allclose(
        batch.leverage / (8 * 30 * experience.search.weight), 0.03 * np.array(expected)[batch.slot], 1e-6
    )


def test_the_penalty_counts_this_episodes_repeats_of_each_action_here():
    env = Corridor()
    agent, episodes = played(env, 625, warm_up_steps=626)
    repeats = np.bincount([action for place, action, _ in episodes[-1] if place == env.place], minlength=3)
    assert repeats.any()
    np.testing.assert_allclose(
        agent.learner.experience.leverage.first_visits.repeat_penalties(0), 0.03 * repeats, 1e-6
    )


@pytest.mark.slow
def test_optimism_gets_round_a_ring_that_never_looks_the_same():
    def places(**settings):
        _, episodes = played(Corridor(), 900, **settings)
        return np.mean([len({end for _, _, end in episode}) for episode in episodes[-11:-1]])

    assert places() > 5.5
    assert places(eta=math.inf, dither=0.1) < 4


def test_a_stored_policy_with_a_penalty_on_loops_keeps_a_state_and_a_new_one_has_none(train):
    stored = mex_torch.load(TESTS / "stored_runs/format2/loop-breaking-copies")
    assert stored.network.memory_size > 0
    assert train(Corridor, steps=300, hidden=[16]).policy.predict(Corridor().looks[0])[1] is None


@pytest.mark.slow
def test_a_run_resumes_exactly(train):
    settings = {"hidden": [16], "replay_size": 1_000}
    stopped = train(Corridor, steps=410, **settings).run_dir
    resume(stopped, env=Corridor, steps=500)
    assert_same_run(stopped, train(Corridor, steps=500, **settings).run_dir)
