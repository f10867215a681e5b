"""Telling scarce rewards from those that guide, and what the agent does about it."""

import math

import numpy as np
import pytest
from gymnasium import spaces

from mex_torch import Agent

STATES, TORQUE = spaces.Box(-np.inf, np.inf, (6,)), spaces.Box(-1, 1, (1,))


def fed(reward, steps=1_000, terminates=False, **settings):
    """Episodes of 20 steps, with random states and actions."""
    rng = np.random.default_rng(0)
    agent = Agent("mex-mf", STATES, TORQUE, **{"warm_up_steps": steps + 1, "replay_size": 2_000} | settings)
    states = rng.standard_normal((steps + 1, 6)).astype(np.float32)
    for step in range(steps):
        action = rng.uniform(-1, 1, 1).astype(np.float32)
        paid = float(reward(step, states[step, 0], action[0]))
        is_last = step % 20 == 19
        ending = is_last and terminates, is_last and not terminates
        agent.observe(states[step], action, paid, states[step + 1], *ending)
    return agent.learner


@pytest.mark.parametrize(
    ("reward", "is_scarce"),
    [
        (lambda step, state, action: 0, True),
        (lambda step, state, action: -1, True),
        (lambda step, state, action: -abs(action), True),
        (lambda step, state, action: (step == 500) - 0.1 * action**2, True),
        (lambda step, state, action: -(state**2) - 0.1 * action**2, False),
        (lambda step, state, action: state > 1, False),
    ],
    ids=["none", "time", "effort", "one gain", "distance", "frequent gains"],
)
def test_optimism_is_strong_in_many_dimensions_only_while_rewards_are_scarce(reward, is_scarce):
    experience = fed(reward).experience
    assert experience.guidance.is_scarce == is_scarce
    assert experience.leverage.strength > 0.9 if is_scarce else experience.leverage.strength < 0.5


@pytest.mark.parametrize(("gains_at", "is_treasure"), [((819, 919), True), ((), False)])
def test_a_treasure_outweighs_tiny_costs(gains_at, is_treasure):
    learner = fed(lambda step, state, _: (step in gains_at) - 1e-4 * (state > 0), terminates=True)
    assert learner.experience.guidance.is_scarce == is_treasure


@pytest.mark.parametrize(("gain", "updates"), [(0, 200), (1, 100)])
def test_it_makes_more_updates_while_it_searches(gain, updates):
    learner = fed(lambda step, state, _: gain * (state > 0), 200, warm_up_steps=100, hidden=[8])
    assert learner.updates == updates


def test_a_lucky_win_does_not_make_a_losing_lottery_look_good():
    rng, one_state = np.random.default_rng(0), spaces.Discrete(1)
    agent = Agent("mex-mf", one_state, spaces.Discrete(2), eta=math.inf, hidden=[16], replay_size=4_000)
    for step in range(3_600):
        agent.observe(0, step % 2, step % 2 * (20 * (rng.random() < 0.03) - 1), 0, True, False)
    assert agent.policy().predict(0)[0] == 0


@pytest.mark.parametrize(("has_news", "share"), [(True, 1 / 2), (False, 1 / 14)])
def test_optimism_plays_fewer_episodes_while_it_finds_nothing_new(has_news, share):
    states = spaces.Discrete(200)
    learner = (
        agent := Agent("mex-mf", states, spaces.Discrete(1), discount=1, warm_up_steps=501, replay_size=500)
    ).learner
    schedule, is_plain = learner.schedule, []
    for episode in range(500):
        state = episode and 1 + episode // 4 * has_news
        agent.observe(state, 0, state == 0, 0, True, False)
        is_plain.append(schedule.is_plain_episode())
    assert 1 - np.mean(is_plain[360:]) == pytest.approx(share, abs=0.01)
