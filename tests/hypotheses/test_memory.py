"""Agents that remember: their replay, their runs, and their policies' state."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import board, episodes
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tasks import ONE_TORQUE, Cue

import mex_torch
from mex_torch import Agent, MexError
from mex_torch.exact import policy_value

LATENT = ["mex-pomdp", "mex-psr"]


class Recall(gymnasium.Wrapper):
    """A `Cue` that is answered after blank steps: from `delays`, at random. It declares no time limit."""

    def __init__(self, delays=(1, 2), **actions):
        super().__init__(Cue(spaces.Discrete(5), **actions))
        self.delays = delays

    def reset(self, **arguments):
        first = self.env.reset(**arguments)
        self.left = self.np_random.choice(self.delays)
        return first

    def step(self, action):
        self.left -= 1
        return self.env.step(action) if self.left < 0 else (3 if self.left else 4, 0, False, False, {})


def mean_return(policy, make):
    return evaluate_policy(policy, DummyVecEnv([lambda: Monitor(make())] * 3), 60)[0]


@pytest.mark.parametrize("agent", ["mex-rnn", *LATENT])
@pytest.mark.slow
def test_it_remembers_a_cue_and_so_does_its_saved_policy(train, agent):
    policy = mex_torch.load(train(Recall, agent=agent, steps=2000).run_dir)
    assert mean_return(policy, Recall) == 1

    state = policy.predict(np.array([0, 1, 2]))[1]
    assert policy.predict(np.full(3, 4), state)[0].tolist() == [0, 1, 2]
    forgetful = policy.predict(np.full(3, 4), state, episode_start=np.array([True, True, False]))[0]
    assert forgetful.tolist() == [policy.predict(4)[0]] * 2 + [2]
    with pytest.raises(MexError, match="state must be None or what predict last gave"):
        policy.predict(4, state)


@pytest.mark.slow
def test_it_remembers_with_continuous_actions(train):
    def make():
        return Recall(action_space=ONE_TORQUE, answers=(-0.9, 0, 0.9))

    assert mean_return(train(make, agent="mex-rnn", steps=4000, batch_size=64).policy, make) > 0.9


@pytest.mark.slow
def test_an_agent_with_no_memory_stays_at_chance(train):
    assert mean_return(train(Recall, steps=2000).policy, Recall) < 0.6


class Ladder(gymnasium.Env):
    """One action climbs a rung, and the other ends the episode for a small reward. The top pays 1."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return 0, {}

    def step(self, action):
        if action != self.rung % 2:
            return self.rung, 0.1, True, False, {}
        self.rung += 1
        return self.rung, float(self.rung == 12), self.rung == 12, False, {}


@pytest.mark.slow
def test_optimism_climbs_past_the_rewards_at_which_likelihood_alone_stops(train):
    def climb(**settings):
        def stop_at_the_top(event):
            if event.episode_return == 1:
                event.stop()

        run = train(Ladder(), agent="mex-pomdp", horizon=13, callbacks=stop_at_the_top, **settings)
        return max(row["return"] for row in episodes(run.run_dir)) == 1

    assert all(climb(steps=2_500, seed=seed) for seed in range(3))
    # Untrained models differ, which now and then is luck enough.
    assert sum(climb(steps=2_500, seed=seed, eta=math.inf) for seed in range(3)) <= 1


class Sale(gymnasium.Env):
    """Waiting pays 1, and selling pays `price` and ends the episode. It declares no time limit."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, price, length):
        self.price, self.length = price, length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, sell):
        self.steps += 1
        return 0, self.price if sell else 1, bool(sell), self.steps == self.length, {}


@pytest.mark.slow
def test_a_long_horizon_is_planned_to_its_end_and_valued_in_the_envs_units(train):
    run = train(Sale(price=20, length=None), agent="mex-pomdp", horizon=40, steps=700, eta=math.inf)
    assert run.summary["eval_return"] == 39 + 20
    assert board(run.run_dir).Scalars("value/predicted")[-1].value == pytest.approx(39 + 20, rel=0.05)


@pytest.mark.slow
def test_a_horizon_that_is_not_declared_is_found(train):
    assert train(Sale(price=2, length=25), agent="mex-pomdp", steps=700).summary["eval_return"] >= 25


def test_a_saved_policys_exact_value_is_its_mean_return(train):
    run = train("mex/Revealing-v0", agent="mex-rnn", steps=300, eval_episodes=500)
    value = policy_value(gymnasium.make("mex/Revealing-v0").unwrapped.model, run.policy, 4)
    returns = run.summary["eval_returns"]
    assert value == pytest.approx(np.mean(returns), abs=4 * np.std(returns) / 500**0.5)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "needs a discrete observation space.* mex-rnn"),
        ("Pendulum-v1", {}, "needs a discrete action space.* mex-rnn"),
        ("Taxi-v4", {"latent_states": 256}, "--latent-states can be at most 37"),
        ("mex/Tiger-v0", {"value_term": "authors"}, "is for Q-networks"),
    ],
)
def test_what_a_latent_model_cannot_take_is_refused_before_anything_is_written(
    train, tmp_path, env, settings, message
):
    with pytest.raises(MexError, match=message):
        train(env, agent="mex-psr", run_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("replay_size", [1000, 37])
def test_windows_score_each_transition_once_with_its_own_episodes_past(replay_size):
    settings = {"sequence_length": 6, "replay_size": replay_size, "batch_size": 5000}
    agent = Agent("mex-rnn", spaces.Box(0, 999, (1,)), spaces.Discrete(7), **settings)
    steps = [step for length in [1, 20, 6, 7, 2, 13, 9, 1, 11] for step in range(length)]
    for number, following in enumerate([*steps[1:], 1]):
        agent.observe([number], number % 7, number, [number + 1], not following, False)

    experience = agent.learner.experience
    experience.catch_up()
    batch, rewards, scored_in = next(experience.batches(1)), experience.replay.reward, {}
    windows = batch.windows
    assert np.array_equal(batch.action, windows.action[:, 1:][windows.scored])
    oldest = max(0, len(steps) - replay_size)
    for numbers, action, scored in zip(
        rewards[windows.slot].astype(int), windows.action, windows.scored, strict=True
    ):
        for place in scored.nonzero()[0].tolist():
            number = numbers[place]
            assert scored_in.setdefault(number, numbers[0]) == numbers[0]
            assert min(steps[number], 3, number - oldest) <= place == number - numbers[0] <= steps[number]
            assert action[place] == (number - 1) % 7 or number == oldest or not steps[number]
    assert sorted(scored_in) == list(range(oldest, len(steps)))
    everything = experience.sampler.windows(1000, uniformly=True)
    assert sorted(rewards[everything.slots][everything.scored]) == sorted(scored_in)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_window_stands_for_a_start_until_an_episode_has_ended(has_ended):
    agent = Agent("mex-rnn", spaces.Box(0, 999, (1,)), spaces.Discrete(2), sequence_length=6)
    for number in range(150):
        agent.observe([number], 0, 0, [number + 1], has_ended and number == 149, False)
    experience, stand_ins = agent.learner.experience, 0
    experience.catch_up()
    for batch in experience.batches(10):
        windows = batch.windows
        assert windows.scored[windows.is_first, 0].all()
        stand_ins += (experience.replay.step[windows.slot[windows.is_first, 0]] > 0).sum()
    assert stand_ins == 0 if has_ended else 5 < stand_ins <= 10
