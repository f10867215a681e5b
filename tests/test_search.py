"""How much optimism there is, and that no disguise of the rewards changes it."""

import math

import numpy as np
import pytest
from gymnasium import spaces

from mex_torch import Agent

TORQUE = spaces.Box(-1, 1, (1,))


def fed(reward, dimensions=6):
    """The experience of 1,500 random steps, in episodes of 100."""
    rng, space = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (dimensions,))
    agent = Agent("mex-mf", space, TORQUE, warm_up_steps=2_000, replay_size=2_000)
    states = rng.standard_normal((1_501, dimensions)).astype(np.float32)
    for step in range(1_500):
        action = rng.uniform(-1, 1, 1).astype(np.float32)
        paid = float(reward(states[step, 0], action[0]))
        agent.observe(states[step], action, paid, states[step + 1], False, step % 100 == 99)
    return agent.learner.experience


@pytest.mark.parametrize("is_disguised", [False, True])
@pytest.mark.parametrize(
    ("reward", "is_flat"),
    [
        (lambda state, action: 0, True),
        (lambda state, action: -abs(action), True),
        (lambda state, action: -(state**2) - 0.1 * action**2, False),
        (lambda state, action: state > 1, False),
    ],
    ids=["none", "effort", "distance", "goal"],
)
def test_in_many_dimensions_optimism_is_strong_only_while_rewards_ignore_the_state(
    reward, is_flat, is_disguised
):
    rng = np.random.default_rng(1)
    search = fed(lambda *both: reward(*both) + is_disguised * rng.normal(5, 0.01)).search
    assert (search.strength > 0.95, search.share > 0.8) == (is_flat, is_flat)
    assert is_flat or search.strength < 0.2


@pytest.mark.parametrize(("dimensions", "pays"), [(1, True), (6, False)])
def test_the_value_unit_pays_for_a_search_where_there_is_little_to_cover(dimensions, pays):
    returns = fed(lambda state, action: -abs(state), dimensions).scales.returns
    assert returns.effort > 1.5 * returns.lead
    assert returns.unit == pytest.approx(returns.effort if pays else returns.lead, rel=0.02)


def test_a_lucky_win_does_not_make_a_losing_lottery_look_good():
    rng, one_state = np.random.default_rng(0), spaces.Discrete(1)
    agent = Agent("mex-mf", one_state, spaces.Discrete(2), eta=math.inf, hidden=[16], replay_size=4_000)
    for step in range(3_600):
        agent.observe(0, step % 2, step % 2 * (20 * (rng.random() < 0.03) - 1), 0, True, False)
    assert agent.policy().predict(0)[0] == 0


@pytest.mark.parametrize(("has_news", "share"), [(True, 0.85), (False, 0.9 / math.sqrt(1 + 430 / 10))])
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
    assert 1 - np.mean(is_plain[360:]) == pytest.approx(share, rel=0.15)
