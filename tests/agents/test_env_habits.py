"""The agent learns from envs that are legal but awkward."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward
from helpers import assert_same_run, episodes, slow
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tasks import Cue, Doors, Walk

import mex_torch


def test_an_env_may_reuse_its_observation_array(train):
    shared = np.zeros(3, np.float32)

    def show(cue, rng):
        shared[:] = np.arange(3) == cue
        return shared

    assert train(Cue(spaces.Box(0, 1, (3,)), show), steps=500, eval_episodes=20).summary["eval_return"] == 1


def test_rewards_may_be_numpy_values_or_hold_one_element(train):
    forms = [np.float32, np.int8, np.bool_, np.array, torch.tensor, lambda r: np.array([[r]]), lambda r: [r]]
    forms += [lambda r: r * torch.ones(1, requires_grad=True)]
    form = itertools.cycle(forms)
    run = train(TransformReward(Cue(), lambda reward: next(form)(reward)), steps=500, eval_episodes=20)
    assert run.summary["eval_return"] == 1
    assert {episode["return"] for episode in episodes(run.run_dir)} == {0, 1}


@pytest.mark.slow
def test_a_mask_can_be_ignored(train):
    env = Doors()
    assert train(env, steps=700, action_mask="ignore").summary["eval_return"] == -1 - 1
    assert env.closed_doors_tried > 0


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


def test_an_observation_may_be_a_tensor_with_a_gradient(train):
    def as_tensor(observation):
        return torch.tensor(observation, requires_grad=True)

    plain, env = train("CartPole-v1", steps=60), gymnasium.make("CartPole-v1")
    assert_same_run(plain.run_dir, train(TransformObservation(env, as_tensor, None), steps=60).run_dir)


class ByMethod(gymnasium.Wrapper):
    """As sb3-contrib's envs give a mask. Like many of them, it has no answer once the episode is over."""

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        assert self.env.room < 2
        return self.env.mask.astype(bool)


class ByKey(ByMethod):
    action_masks = None

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(room=env.observation_space, action_mask=spaces.MultiBinary(4))

    def reset(self, **kwargs):
        return self.show(self.env.reset(**kwargs)[0]), {}

    def step(self, action):
        room, *rest = super().step(action)
        return self.show(room), *rest

    def show(self, room):
        return {"room": room, "action_mask": self.env.mask.copy()}


@pytest.mark.parametrize(
    "wrapper",
    [
        ByMethod,
        ByKey,
        *slow(
            lambda env: gymnasium.wrappers.FlattenObservation(ByKey(env)),
            lambda env: gymnasium.wrappers.FrameStackObservation(ByKey(env), 2),
            lambda env: gymnasium.wrappers.DelayObservation(ByKey(env), 1),
        ),
    ],
)
@pytest.mark.parametrize("action_mask", ["honour", "ignore"])
def test_a_mask_is_honoured_wherever_it_is_given(train, wrapper, action_mask):
    doors = Doors(shuffled=True)
    train(TimeLimit(wrapper(doors), 5), steps=260, eval_episodes=20, action_mask=action_mask)
    assert (doors.closed_doors_tried == 0) == (action_mask == "honour")


def test_a_saved_policy_keeps_to_the_mask_in_its_observation(train):
    policy = mex_torch.load(train(ByKey(Doors(shuffled=True)), steps=10).run_dir)
    masks = np.eye(4, dtype=np.int8)
    assert policy.predict({"room": np.zeros(4, int), "action_mask": masks})[0].tolist() == [1, 2, 3, 4]
    assert [policy.predict({"room": 0, "action_mask": mask})[0] for mask in masks] == [1, 2, 3, 4]
