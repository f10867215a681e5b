"""`predict` and `load`."""

import gymnasium
import numpy as np
import pytest
from tasks import OneStep

import mex_torch


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_loaded_policy_acts_as_the_trained_one_alone_or_in_a_batch(train, env_id):
    run = train(env_id, steps=300)
    policy, env = mex_torch.load(str(run.run_dir)), gymnasium.make(env_id)
    batch = np.array([env.reset(seed=seed)[0] for seed in range(5)])
    actions, state = policy.predict(batch, state=None, episode_start=np.ones(5, bool), deterministic=True)
    assert state is None
    assert np.array_equal(actions, run.policy.predict(batch)[0])
    for observation, action in zip(batch, actions, strict=True):
        alone, _ = policy.predict(observation)
        assert env.action_space.contains(alone)
        assert alone == pytest.approx(action, abs=1e-5)


def test_actions_vary_only_when_not_deterministic(train):
    policy, batch = train(OneStep(), steps=1).policy, np.zeros(2000, int)
    assert len(set(policy.predict(batch)[0])) == 1
    assert set(policy.predict(batch, deterministic=False)[0]) == {0, 1}
