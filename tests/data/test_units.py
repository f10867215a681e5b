"""The units of values and actions, and deadlines, against brute force."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import board
from tasks import TWO_ACTIONS, Walk

from mex_torch import Agent
from mex_torch.data.action_scale import ActionScale
from mex_torch.spaces.actions import actions_of

LINE = spaces.Box(-np.inf, np.inf, (2,))


def fed(rewards, lengths=(20,), terminates=False, see=lambda step, left: [0, 0], **settings):
    """An agent's experience of episodes with those lengths in turn. It makes no update."""
    agent = Agent(
        "mex-mf", LINE, TWO_ACTIONS, updates_per_step=1e-9, replay_size=len(rewards), hidden=[4], **settings
    )
    episode, step, observation = 0, 0, np.float32(see(0, lengths[0]))
    for reward in rewards:
        step, length = step + 1, lengths[episode % len(lengths)]
        following, is_last = np.float32(see(step, length - step)), step == length
        ending = is_last and terminates, is_last and not terminates
        agent.observe(observation, 0, reward, following, *ending)
        observation = following
        if is_last:
            episode, step = episode + 1, 0
            observation = np.float32(see(0, lengths[episode % len(lengths)]))
    agent.learner.catch_up()
    return agent.learner.experience


COINS = np.random.default_rng(0).integers(2, size=1_200).astype(float)


def test_the_units_are_those_of_the_discounted_returns():
    rewards = np.tile([1.0, 0, 0, 5, 2], 200)
    returns = [sum(reward * 0.5**later for later, reward in enumerate(rewards[step:5])) for step in range(5)]
    scale = fed(rewards, (5,), terminates=True, discount=0.5).scales.returns
    deviation = np.abs(returns - np.median(returns)).mean()
    assert (scale.centre, scale.spread) == pytest.approx(
        (np.median(returns), deviation + rewards.std()), rel=0.03
    )


def test_an_episode_that_is_cut_runs_on_as_it_ended():
    """The first steps are costly, and the last pay 1 each."""
    assert fed(np.tile([-9.0] * 3 + [1] * 17, 40)).scales.returns.centre == pytest.approx(100)


@pytest.mark.parametrize("constant", [-1000, -0.5, 1000])
def test_a_constant_moves_the_centre_and_nothing_else(constant):
    plain, shifted = (fed(COINS + each, plain_every=1).scales for each in (0, constant))
    assert shifted.returns.centre - plain.returns.centre == pytest.approx(100 * constant, rel=1e-3)
    assert shifted.returns.spread == pytest.approx(plain.returns.spread, rel=0.05)


def test_the_units_narrow_as_the_policy_improves():
    early = np.where(np.arange(1_200) < 300, -1e6, -1)
    assert fed(early * COINS).scales.returns.spread < 10 * fed(-COINS).scales.returns.spread


@pytest.mark.parametrize("size", [3e5, -3e5])
@pytest.mark.parametrize(("steps", "counts"), [([1_100], False), ([300, 1_100], True)])
def test_a_huge_reward_counts_in_full_once_it_has_recurred(size, steps, counts):
    rewards = COINS.copy()
    rewards[steps] = size
    scales = fed(rewards).scales
    units, (reward, discount) = scales.units, scales.outcomes(np.array([1_100]))
    served = (reward * units.value + (1 - discount) * units.centre).item()
    assert served == pytest.approx(size if counts else 121 if size > 0 else -1)


@pytest.mark.parametrize(("lengths", "terminates"), [((20,), False), ((20,), True), ((250, 7, 30), True)])
def test_the_centre_moves_every_return_by_the_same_amount(lengths, terminates):
    experience = fed(1000 + COINS, lengths, terminates, discount=0.9)
    units, replay = experience.scales.units, experience.replay
    for episode in range(3):
        slots = np.flatnonzero(replay.episode == episode)
        weights, unplayed = 0.9 ** np.arange(len(slots)), 0 if terminates else 0.9 ** len(slots)
        centred = units.value * experience.scales.outcomes(slots)[0] @ weights
        assert centred + (1 - unplayed) * units.centre == pytest.approx(replay.reward[slots] @ weights)


@pytest.mark.parametrize(("terminates", "best"), [(True, -1), (False, -100)])
def test_no_value_is_above_what_the_rewards_could_add_up_to(terminates, best):
    units = fed(-np.ones(400), (20, 9), terminates).scales.units
    assert units.ceiling * units.value + units.centre == pytest.approx(best)


def test_the_range_of_actions_follows_each_dimension_within_its_bounds():
    noise = np.random.default_rng(0).uniform(-1, 1, (8_000, 3))
    actions = np.float32([0.4, 0, 1] + noise * [0.02, 1, 0.02]).clip(max=1)
    scale = ActionScale(actions_of(spaces.Box(-1, 1, (3,))))
    scale.measure(actions, 2.5, boldness=0.0)
    scale.glide(1.0)
    centre, radius, spread = scale.range
    # The deviations from the medians are 0.0115, 0.58 and 0.008.
    assert radius == pytest.approx([0.029, 1, 0.02], abs=0.006)
    assert centre == pytest.approx([0.4, 0, 1 - radius[2]], abs=0.004)
    assert spread == pytest.approx([radius[0], 2.5 * 0.58, radius[2]], rel=0.05)


@pytest.mark.parametrize(
    ("length", "terminates", "caution"), [(50, True, 1), (1_600, True, 0.5), (50, False, 0)]
)
def test_caution_follows_the_terminations_in_a_horizon(length, terminates, caution):
    units = fed(np.ones(6_500), (length,), terminates).scales.units
    assert units.caution == pytest.approx(caution, abs=0.12)


NOISE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("see", "lengths", "is_ending"),
    [
        (lambda step, left: [NOISE.random(), left / 20], (20,), True),
        (lambda step, left: [5 + step % 20, NOISE.random()], (20,), True),
        (lambda step, left: [left, 0], (9, 30, 14), True),
        (lambda step, left: [left == 1, step == 3], (20,), True),
        (lambda step, left: NOISE.random(2), (20,), False),
        (lambda step, left: [step % 5, 0], (20,), False),
        (lambda step, left: [step, 0], (9, 30, 14), False),
        (lambda step, left: [step + 3 * NOISE.random(), 0], (20,), False),
    ],
    ids=["left", "elapsed", "varied", "one-hot", "no clock", "a cycle", "an unseen limit", "a drift"],
)
def test_a_truncation_is_an_ending_only_if_the_agent_can_see_it_coming(see, lengths, is_ending):
    experience = fed(COINS[:300], lengths, see=see)
    discounts, is_last = experience.scales.outcomes(np.arange(300))[1], experience.replay.truncated
    assert (discounts[is_last] == (0 if is_ending else 0.99)).all() and (discounts[~is_last] == 0.99).all()


def test_the_units_are_logged(train):
    curves = board(train(Walk(), steps=250).run_dir)
    assert curves.Scalars("units/spread")[-1].value > 0 == curves.Scalars("units/deadline")[-1].value
