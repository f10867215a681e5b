"""How much optimism there is, and that no disguise of the rewards changes it."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from helpers import slow

from mex_torch import Agent
from mex_torch.data.action_scale import ActionScale
from mex_torch.explore.search import reward_floor
from mex_torch.spaces.actions import actions_of

TORQUE = spaces.Box(-1, 1, (1,))


def fed(reward, dimensions=6, **settings):
    """The experience of 1,500 random steps, in episodes of 100."""
    rng, space = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (dimensions,))
    agent = Agent("mex-mf", space, TORQUE, warm_up_steps=2_000, replay_size=2_000, **settings)
    states = rng.standard_normal((1_501, dimensions)).astype(np.float32)
    for step in range(1_500):
        action = rng.uniform(-1, 1, 1).astype(np.float32)
        paid = float(reward(states[step, 0], action[0]))
        agent.observe(states[step], action, paid, states[step + 1], False, step % 100 == 99)
    return agent.learner.experience


@pytest.mark.parametrize("is_disguised", [*slow(False), True])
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
    returns = fed(lambda state, action: abs(state) < 0.5, dimensions, optimism_patience=100).scales.returns
    boldness = math.log(returns.unit / returns.lead) / math.log(returns.effort / returns.lead)
    assert boldness > 0.8 if pays else boldness < 0.2


@pytest.mark.parametrize(
    ("pay", "floor"), [(lambda x: x < 0.2, 1.0), (lambda x: -(x**4), (0.75 / 0.95) ** 8)]
)
def test_the_floor_compares_the_worse_cells_with_the_worst(pay, floor):
    cells = np.arange(1_000)
    assert reward_floor(7 + 3.0 * pay(cells / 1_000), cells) == pytest.approx(floor, abs=0.01)


def test_a_bold_search_keeps_the_whole_range_of_actions():
    scale, narrow = ActionScale(actions_of(TORQUE)), np.linspace(-0.01, 0.01, 100)[:, None]
    for boldness, radius in [(0.0, 0.0146), (1.0, 1.0)]:
        scale.measure(narrow, 2.5, boldness)
        scale.glide(1.0)
        assert scale.range[1] == pytest.approx(radius, rel=0.01)


@pytest.mark.slow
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
