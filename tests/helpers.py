import csv
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mex_torch.data.replay import Transition

ROOT = Path(__file__).parent.parent

TWO_ACTIONS = spaces.Discrete(2)
ONE_TORQUE = spaces.Box(-1, 1, (1,))


class OneStep(gymnasium.Env):
    """One state, and every step ends the episode."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space=TWO_ACTIONS, reward=lambda action: 1.0, terminated=True, truncated=False):
        self.action_space = action_space
        self.reward = reward
        self.ending = terminated, truncated

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, self.reward(action), *self.ending, {}


def transition(observation, action=0, reward=0.0, next_observation=None):
    observation = np.asarray(observation, np.float32)
    following = observation if next_observation is None else np.asarray(next_observation, np.float32)
    return Transition(observation, np.asarray(action), reward, following, False, False)


def episodes(run_dir):
    with (run_dir / "episodes.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def board(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def weights(run_dir):
    network = torch.load(run_dir / "policy.pt")["state"]["network"]
    return torch.cat([tensor.flatten() for tensor in network.values()])


def assert_same_run(first_dir, second_dir):
    assert (first_dir / "episodes.csv").read_bytes() == (second_dir / "episodes.csv").read_bytes()
    assert torch.equal(weights(first_dir), weights(second_dir))
