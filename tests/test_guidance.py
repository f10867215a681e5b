"""Telling scarce rewards from those that guide, and what the agent does about it."""

import math

import gymnasium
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


@pytest.mark.parametrize(("lucky_steps", "share"), [(10_000, 0.125), (300, 0)])
def test_the_steps_before_a_lucky_gain_are_replayed_for_a_while(lucky_steps, share):
    experience = fed(lambda step, *_: step == 510, lucky_steps=lucky_steps).experience
    slots = np.concatenate([batch.slot for batch in experience.batches(50)])
    assert np.mean((slots >= 500) & (slots <= 510)) == pytest.approx(share + 0.01, abs=0.01)


@pytest.mark.parametrize(("gain_at", "is_treasure"), [(919, True), (910, False)], ids=["ending", "midway"])
def test_a_lone_gain_that_ends_an_episode_outweighs_tiny_costs(gain_at, is_treasure):
    """One in mid-episode may be a fault, and leaves the costs to guide."""
    experience = fed(
        lambda step, state, _: (step == gain_at) - 1e-4 * (state > 0), terminates=True
    ).experience
    assert experience.guidance.is_scarce == is_treasure
    assert (experience.robust_scale.knee_in_rewards > 0.99) == is_treasure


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


def effort_counted(gain_at, cost=lambda state, action: abs(action), **settings):
    """The share of their costs that batches show."""
    experience = fed(lambda step, *rest: 5 * gain_at(step) - cost(*rest), **settings).experience
    (batch,) = experience.batches(1)
    rewards = experience.replay.reward[batch.slot]
    return np.median((batch.reward * batch.unit / rewards)[rewards < 0])


def test_effort_is_cheaper_just_after_a_first_gain():
    assert effort_counted(lambda step: step == 510) == pytest.approx(0.1, abs=0.01)
    # 40 guided steps are half of 4 horizons.
    half_way = effort_counted(lambda step: step in (510, 710), practice_horizons=4)
    assert half_way == pytest.approx(1 - 0.9 / 2, abs=0.01)


@pytest.mark.parametrize(
    ("gain_at", "arguments"),
    [
        (lambda step: False, {}),
        (lambda step: step % 10 == 9, {}),
        (lambda step: step in (510, 710), {"practice_horizons": 2}),
        (lambda step: step == 510, {"cost": lambda state, action: state**2}),
        (lambda step: step == 510, {"eta": math.inf}),
    ],
    ids=["no gain", "frequent gains", "practised", "a cost of the state", "no optimism"],
)
def test_otherwise_costs_count_in_full(gain_at, arguments):
    assert effort_counted(gain_at, **arguments) == pytest.approx(1, abs=0.02)


class Brink(gymnasium.Env):
    """Pushing is costly, and so is going over the edge, which ends the episode. Keeping still earns 0."""

    observation_space, action_space = spaces.Box(-2, 2, (1,)), TORQUE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.1, 0.1)
        return np.float32([self.place]), {}

    def step(self, action):
        self.place = max(-1.0, self.place + 0.2 * float(action[0]))
        falls = self.place > 0.5
        return np.float32([self.place]), -float(falls) - float(action[0]) ** 2, falls, False, {}


@pytest.mark.parametrize(("settings", "jumps"), [({}, False), ({"costly_noise": 1e9}, True)])
@pytest.mark.slow
def test_the_cost_of_action_noise_does_not_make_it_end_its_episodes(train, settings, jumps):
    run = train(Brink, horizon=50, steps=3_000, **settings)
    assert run.summary["eval_return"] < -1 if jumps else run.summary["eval_return"] > -0.3


@pytest.mark.parametrize(
    ("cost", "terminates_at", "is_noiseless"),
    [
        (lambda state, action: action**2, 5, True),
        (lambda state, action: action**2, None, False),
        (lambda state, action: 1, 5, False),
        (lambda state, action: state**2 + 0.1 * action**2, 5, False),
        (lambda state, action: 1 + 0.01 * action**2, 5, False),
    ],
    ids=["effort", "no way out", "time", "a cost of the state", "slight effort"],
)
def test_targets_drop_their_noise_only_where_its_cost_could_be_escaped(cost, terminates_at, is_noiseless):
    rng, agent = np.random.default_rng(0), Agent("mex-mf", STATES, TORQUE, warm_up_steps=301, replay_size=300)
    states = rng.standard_normal((301, 6)).astype(np.float32)
    for step, action in enumerate(rng.uniform(-1, 1, (300, 1)).astype(np.float32)):
        ending = step == terminates_at, step % 20 == 19
        agent.observe(states[step], action, -cost(states[step, 0], action[0]), states[step + 1], *ending)
    (batch,) = agent.learner.experience.batches(1)
    assert (batch.is_noiseless is not None) == is_noiseless


@pytest.mark.parametrize(("has_news", "share"), [(True, 1 / 2), (False, 1 / 14)])
def test_optimism_plays_fewer_episodes_while_it_finds_nothing_new(has_news, share):
    states = spaces.Discrete(200)
    learner = (
        agent := Agent("mex-mf", states, spaces.Discrete(1), discount=1, warm_up_steps=501, replay_size=500)
    ).learner
    schedule, is_plain = learner.schedule, []
    for episode in range(500):
        agent.observe(episode // 4 * has_news, 0, 1, 0, True, False)
        is_plain.append(schedule.is_plain_episode())
    assert 1 - np.mean(is_plain[360:]) == pytest.approx(share, abs=0.01)
