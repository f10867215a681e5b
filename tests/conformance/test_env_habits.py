"""The agent learns from envs that are legal but awkward."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import board, episodes
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tasks import ONE_TORQUE, Cue, Doors, Walk

import mex_torch


def test_an_env_may_reuse_its_observation_array(train):
    shared = np.zeros(3, np.float32)

    def show(cue, rng):
        shared[:] = np.arange(3) == cue
        return shared

    assert train(Cue(spaces.Box(0, 1, (3,)), show), steps=500, eval_episodes=20).summary["eval_return"] == 1


def test_rewards_may_be_numpy_values_or_hold_one_element(train):
    forms = [np.float32, np.int8, np.bool_, np.array, torch.tensor, lambda r: np.array([[r]]), lambda r: [r]]
    form = itertools.cycle(forms)
    run = train(TransformReward(Cue(), lambda reward: next(form)(reward)), steps=500, eval_episodes=20)
    assert run.summary["eval_return"] == 1
    assert {episode["return"] for episode in episodes(run.run_dir)} == {0, 1}


def test_an_env_may_never_end(train):
    run = train(lambda: Cue(endless=True), steps=1000, eval_every=500, eval_max_steps=30)
    assert (run.summary["eval_returns"], run.summary["eval_cut_short"]) == ([30, 30], 2)
    assert episodes(run.run_dir) == []
    assert board(run.run_dir).Scalars("train/reward_per_step")[-1].value > 0.5


def test_an_instance_is_evaluated_only_at_the_end_and_left_open(train):
    env = Cue()
    env.close = lambda: pytest.fail("the caller's env was closed")
    run = train(env, steps=500, eval_every=100, eval_episodes=20)
    assert [(event.step, event.value) for event in board(run.run_dir).Scalars("eval/return")] == [(500, 1)]


@pytest.mark.parametrize("dither", [0, 0.3])
def test_an_action_mask_is_honoured(train, dither):
    env = Doors()
    run = train(env, steps=700, dither=dither, discount=1)
    assert (run.summary["eval_return"], env.closed_doors_tried) == (-3 - 2, 0)
    # Had the closed doors counted in the second room's value, this would be far higher.
    predictions = [event.value for event in board(run.run_dir).Scalars("value/predicted")]
    assert np.mean(predictions[-30:]) == pytest.approx(-5, abs=0.3)

    policy = mex_torch.load(run.run_dir)
    assert policy.predict(np.array([0, 1]))[0].tolist() == [2, 3], "with no mask, it recalls the usual one"
    assert policy.predict(0, action_masks=[1, 0, 0, 0])[0] == 1


def test_a_mask_is_honoured_when_the_observation_does_not_reveal_it(train):
    env = Doors(shuffled=True)
    policy = train(env, steps=800).policy
    assert env.closed_doors_tried == 0
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1]])
    assert policy.predict(np.ones(3, int), action_masks=masks)[0].tolist() == [2, 3, 4]


def test_a_mask_can_be_ignored(train):
    env = Doors()
    assert train(env, steps=700, action_mask="ignore").summary["eval_return"] == -1 - 1
    assert env.closed_doors_tried > 0


@pytest.mark.parametrize("actions", [{}, {"action_space": ONE_TORQUE, "answers": (-0.9, 0, 0.9)}])
def test_stable_baselines3_evaluates_a_loaded_policy(train, actions):
    policy = mex_torch.load(train(Cue(**actions), steps=900).run_dir)
    assert evaluate_policy(policy, DummyVecEnv([lambda: Monitor(Cue(**actions))] * 3), 30) == (1, 0)


def test_stable_baselines3_batches_dicts_of_images(train):
    run = train(Walk(), steps=210, action_mask="ignore")
    vector = DummyVecEnv([lambda: Monitor(Walk())])
    vector.seed(0)
    (theirs,), _ = evaluate_policy(run.policy, vector, 1, return_episode_rewards=True)

    env = Walk()
    observation, _ = env.reset(seed=0)
    ours = 0
    for _ in range(env.length):
        observation, reward, *_ = env.step(run.policy.predict(observation)[0])
        ours += reward
    assert theirs == pytest.approx(ours, abs=1e-4)
