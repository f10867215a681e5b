"""The actions that a run has been playing, for TensorBoard."""

from collections.abc import Iterator

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import histogram

from mex_torch.agents.agent import Agent
from mex_torch.spaces.actions import ContinuousActions

_MOST_COMPONENTS, _BINS, _SAMPLE = 32, 32, 250


def action_histograms(agent: Agent, steps: int) -> Iterator[Summary]:
    """Of each component over the latest `steps`, in the env's own numbers."""
    replay, actions = agent.learner.experience.replay, agent.spaces.actions
    encoded = replay.action[replay.fair_sample(_SAMPLE, min(steps, len(replay)))]
    raw = np.array([actions.raw(each) for each in encoded], np.float64).reshape(len(encoded), -1)
    for index, component in enumerate(raw.T[:_MOST_COMPONENTS]):
        yield histogram(f"actions/{index}", component, _BINS)


def action_noise(agent: Agent) -> dict[str, float]:
    """Its mean deviation on continuous actions, as a share of half their range."""
    if not isinstance(agent.spaces.actions, ContinuousActions):
        return {}
    own = agent.learner.hypothesis.action_noise(agent.learner.units)
    return {"actions/noise": float(np.hypot(own, agent.settings.dither))}
