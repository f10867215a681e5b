"""An agent's answers about any observation, and TensorBoard's view of them."""

import io

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, assert_same_run, board, leaves, raw_points
from PIL import Image
from tasks import OneStep

import mex_torch
from mex_torch import Agent, MexError


@pytest.mark.parametrize("name", ["mex-mf", "mex-mb"])
def test_values_are_in_the_envs_rewards_and_optimism_is_for_what_is_untried(name):
    agent = Agent(
        name, spaces.Discrete(2), spaces.Discrete(3, start=5), warm_up_steps=20, hidden=[16], batch_size=32
    )
    steps = 500 if name == "mex-mf" else 100
    for step in range(steps):
        agent.observe(0, 5 + step % 2, [30.0, -10.0][step % 2], 0, True, False)
    before = leaves(agent.state_dict())
    actions, value, optimism, leverage = agent.values(np.array([0, 1]))
    assert actions.tolist() == [5, 6, 7]
    np.testing.assert_allclose(value[0, :2], [30, -10], atol=2)
    assert optimism[0, 2] > 20 and abs(optimism[0, :2]).max() < 0.2 * optimism[0, 2]
    assert (
        leverage[0, 0] == pytest.approx(2 / steps, rel=0.05)
        and (leverage[0, 2] == leverage[1]).all()
        and leverage[0, 2] == 1 / np.float32(0.008)
    )
    assert agent.values(0, actions=[6]).value == pytest.approx(value[0, 1])
    assert repr(leaves(agent.state_dict())) == repr(before)


@pytest.mark.parametrize("name", ["mex-mf", "ps-mf", "mex-mb", "mex-rnn"])
def test_a_saved_run_answers_for_continuous_actions(train, short_warm_up, name):
    run = train("Pendulum-v1", agent=name, steps=60, planning_steps=1, sequence_length=4, horizon=20, **SMALL)
    agent = mex_torch.load_agent(run.run_dir)
    seen = agent.spaces.observations.decode(agent.learner.experience.replay.observations.take(np.array([5])))
    answer = agent.values(np.float32([seen, [0, 0, 500]]))
    assert answer.actions.tolist() == [[0], [-2], [2]]
    assert answer.value.shape == answer.optimism.shape == (2, 3) and answer.optimism.all()
    assert (answer.leverage[1] > answer.leverage[0]).all()


def test_without_optimism_there_is_none_and_a_belief_has_no_value_for_one_observation(train):
    run = train("CartPole-v1", steps=210, eta=np.inf, **SMALL)
    assert not mex_torch.load_agent(run.run_dir).values(np.zeros(4)).optimism.any()
    with pytest.raises(MexError, match="no values for single observations"):
        Agent("mex-pomdp", spaces.Discrete(2), spaces.Discrete(2)).values(0)


def test_the_achieved_value_runs_on_past_a_time_limit_as_the_predicted_one_does(train, short_warm_up):
    env = gymnasium.wrappers.TimeLimit(OneStep(spaces.Discrete(1), terminated=False), 3)
    points = raw_points(train(env, steps=300, discount=0.9, **SMALL).run_dir)
    # The three steps alone are worth 2.71.
    assert points["value/achieved"][-1][1] == pytest.approx(10, abs=0.3)
    assert points["value/predicted"][-1][1] == pytest.approx(10, abs=1)


class Corner(OneStep):
    """Features 1 and 2 are mostly low, and now and then both high."""

    observation_space = spaces.Box(-9, 9, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        place = self.np_random.random(3) + 5 * (self.np_random.random() < 0.05) * np.array([0, 1, 1])
        return place.astype(np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), 0.0, True, False, {}


@pytest.mark.slow
def test_the_map_shows_visits_over_the_chosen_features_and_changes_nothing(train, monkeypatch):
    task = SMALL | {"steps": 1_100, "warm_up_steps": 980, "updates_per_step": 0.1}
    run = train(Corner, map_features=[1, 2], **task)
    first, last = board(run.run_dir).Images("exploration/map")
    assert (first.step, last.step) == (1_000, 1_100)
    visits = np.asarray(Image.open(io.BytesIO(last.encoded_image_string)))[32:332, 84:384].astype(int)
    is_visited, warmth = (visits != 235).any(axis=2), visits[..., 1]
    assert not is_visited[:200, :100].any() and not is_visited[100:, 200:].any()
    assert warmth[270:, :30].mean() > 50 + warmth[:50, 250:][is_visited[:50, 250:]].mean()
    monkeypatch.setattr("mex_torch.run.logs.board.optimism_map", lambda agent: None)
    assert_same_run(run.run_dir, train(Corner, **task).run_dir)


@pytest.mark.parametrize(
    ("features", "message"), [([0, 4], "have 4"), ([1], "two different"), ([1, 1], "two different")]
)
def test_features_that_cannot_be_mapped_are_refused(train, features, message):
    with pytest.raises(MexError, match=message):
        train("CartPole-v1", map_features=features)
