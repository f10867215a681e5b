"""Agents that remember: their replay, their runs, and their policies' state."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import board, episodes
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tasks import ONE_TORQUE, Cue

import mex_torch
from mex_torch import MexError
from mex_torch.agents.table import build_agent
from mex_torch.data.replay import Transition
from mex_torch.exact import policy_value
from mex_torch.settings import Settings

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
def test_it_remembers_a_cue_and_so_does_its_saved_policy(train, agent):
    policy = mex_torch.load(train(Recall, agent=agent, steps=2000).run_dir)
    assert mean_return(policy, Recall) == 1

    state = policy.predict(np.array([0, 1, 2]))[1]
    assert policy.predict(np.full(3, 4), state)[0].tolist() == [0, 1, 2]
    forgetful = policy.predict(np.full(3, 4), state, episode_start=np.array([True, True, False]))[0]
    assert forgetful.tolist() == [policy.predict(4)[0]] * 2 + [2]
    with pytest.raises(MexError, match="state must be None or what predict last gave"):
        policy.predict(4, state)


def test_it_remembers_with_continuous_actions(train):
    def make():
        return Recall(action_space=ONE_TORQUE, answers=(-0.9, 0, 0.9))

    assert mean_return(train(make, agent="mex-rnn", steps=4000, batch_size=64).policy, make) > 0.9


def test_an_agent_with_no_memory_stays_at_chance(train):
    assert mean_return(train(Recall, steps=2000).policy, Recall) < 0.6


@pytest.mark.parametrize("agent", LATENT)
def test_optimism_opens_a_lock_sooner(train, agent):
    def openings(eta):
        run = train("mex/Lock-v0", agent=agent, steps=3000, eta=eta, horizon=8)
        optimism = [event.value for event in board(run.run_dir).Scalars("value/optimism")]
        return sum(row["return"] for row in episodes(run.run_dir)), np.mean(optimism)

    (opened, optimism), (control, _) = openings(1), openings(math.inf)
    print(opened, optimism, control, _)
    assert opened > 10 + 2 * control


@pytest.mark.parametrize("agent", LATENT)
def test_the_models_value_is_the_return_in_the_envs_units(train, agent):
    def make():
        return gymnasium.wrappers.TransformReward(Recall(), lambda reward: 500 * reward)

    scalars = board(train(make, agent=agent, steps=2000, eta=math.inf, dither=0.3).run_dir).Scalars
    assert scalars("value/predicted")[-1].value == pytest.approx(500, rel=0.15)
    assert -1 < scalars("model/held_out_log_likelihood")[-1].value < 0


def test_a_saved_policys_exact_value_is_its_mean_return(train):
    run = train("mex/Revealing-v0", agent="mex-rnn", steps=300, eval_episodes=500)
    value = policy_value(gymnasium.make("mex/Revealing-v0").unwrapped.model, run.policy, 4)
    returns = run.summary["eval_returns"]
    assert value == pytest.approx(np.mean(returns), abs=4 * np.std(returns) / 500**0.5)


@pytest.mark.parametrize("agent", LATENT)
@pytest.mark.parametrize(("env", "space"), [("CartPole-v1", "observation"), ("Pendulum-v1", "action")])
def test_a_latent_model_refuses_a_continuous_space_before_anything_is_written(
    train, tmp_path, agent, env, space
):
    with pytest.raises(MexError, match=f"needs a discrete {space} space.* mex-rnn"):
        train(env, agent=agent, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("replay_size", [1000, 37])
def test_windows_score_each_transition_once_with_its_own_episodes_past(replay_size):
    settings = Settings(agent="mex-rnn", sequence_length=6, replay_size=replay_size)
    agent = build_agent(spaces.Box(0, 999, (1,)), spaces.Discrete(7), settings, 0)
    steps = [step for length in [1, 20, 6, 7, 2, 13, 9, 1, 11] for step in range(length)]
    for number, following in enumerate([*steps[1:], 1]):
        seen, after = (agent.observations.encode_one([value]) for value in (number, number + 1))
        agent.experience.add(
            Transition(seen, np.array(number % 7), number, after, not following, False, None, None)
        )

    batch, scored_in = agent.experience.sample(5000), {}
    windows = batch.windows
    assert torch.equal(batch.action, windows.action[:, 1:][windows.scored])
    oldest = max(0, len(steps) - replay_size)
    for numbers, action, scored in zip(
        windows.reward.astype(int), windows.action, windows.scored, strict=True
    ):
        for place in scored.nonzero()[:, 0].tolist():
            number = numbers[place]
            assert scored_in.setdefault(number, numbers[0]) == numbers[0]
            assert min(steps[number], 3, number - oldest) <= place == number - numbers[0] <= steps[number]
            assert action[place] == (number - 1) % 7 or number in (oldest, 0)
    assert sorted(scored_in) == list(range(oldest, len(steps)))
    newest = batch.newest(5)
    assert newest.reward[newest.scored].tolist() == list(range(len(steps) - 5, len(steps)))
