"""Spaces, `predict` and `load`."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import OneStep

import mex_torch
from mex_torch import MexError
from mex_torch.envs.spaces import Observations, actions_of

OBSERVATION_SPACES = [
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 255, (2, 3), np.uint8),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 7]]),
    spaces.MultiBinary(3),
    spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), b=spaces.MultiBinary(2)),
]


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=str)
def test_observations_flatten_as_in_gymnasium_alone_or_in_a_batch(space):
    space.seed(0)
    samples = [space.sample() for _ in range(4)]
    batch = concatenate(space, samples, create_empty_array(space, 4))
    observations = Observations.of(space)
    expected = np.array([spaces.flatten(space, sample) for sample in samples], np.float32)
    assert observations.size == spaces.flatdim(space)
    assert np.array_equal(observations.encode(batch), expected)
    assert np.array_equal(observations.encode(samples[0]), expected[:1])
    assert observations.is_batch(batch)
    assert not observations.is_batch(samples[0])


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), -1, "is -1, outside its space"),
        (spaces.Box(0, 1, (3,)), np.zeros(4), r"has shape \(4,\), but its space has \(3,\)"),
        (spaces.Dict(speed=spaces.Box(0, 1, ())), {"speed": np.nan}, r"\['speed'\] holds NaN"),
        (spaces.Dict(speed=spaces.Box(0, 1, ())), {}, r"\['speed'\] is missing"),
    ],
)
def test_a_bad_observation_is_named(space, observation, message):
    with pytest.raises(MexError, match=message):
        Observations.of(space).encode(observation)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_actions_land_on_the_bounds(dtype):
    space = spaces.Box(np.array([[0.1, -7.3]], dtype), np.array([[0.3, 1e6]], dtype), dtype=dtype)
    for sign, bound in [(-1, space.low), (1, space.high)]:
        action = actions_of(space).decode(np.full(2, sign, np.float32))
        assert space.contains(action)
        np.testing.assert_allclose(action, bound, rtol=1e-12)


@pytest.mark.parametrize(
    "space", [spaces.Box(-np.inf, 1, (1,)), spaces.Box(-3e38, 3e38, (1,)), spaces.Text(3)]
)
def test_unusable_action_spaces_are_refused(space):
    with pytest.raises(MexError, match="Action space"):
        actions_of(space)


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


def test_a_policy_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"format": 1, "kind": "policy", "state": Payload()}, tmp_path / "policy.pt")
    with pytest.raises(MexError, match="not a mex-torch policy"):
        mex_torch.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_missing_damaged_and_newer_files_are_told_apart(train, tmp_path):
    with pytest.raises(MexError, match="There is no policy"):
        mex_torch.load(tmp_path)
    path = train(OneStep(), steps=1).run_dir / "policy.pt"
    torch.save(torch.load(path) | {"format": 99}, path)
    with pytest.raises(MexError, match="Upgrade"):
        mex_torch.load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(MexError, match="damaged"):
        mex_torch.load(path)
