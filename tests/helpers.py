import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tasks import TWO_ACTIONS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import mex_torch
from mex_torch.data.replay import Transition
from mex_torch.experience import Experience
from mex_torch.settings import Settings
from mex_torch.spaces.actions import actions_of
from mex_torch.spaces.observations import Observations

TESTS = Path(__file__).parent
ROOT = TESTS.parent

SMALL = {"hidden": [16, 16], "batch_size": 16, "eval_episodes": 1}
# An env and settings for each path through a compiled update.
COMPILED = [
    ("CartPole-v1", {}),
    ("Pendulum-v1", {"updates_per_step": 1.5}),
    ("Taxi-v4", {"agent": "ps-mf", "members": 3, "replay_size": 220}),
    ("Pendulum-v1", {"agent": "ps-mf", "members": 2, "value_term": "authors", "dither": 0.1}),
    ("CartPole-v1", {"agent": "ucb-mf", "value_term": "literal"}),
    ("Pendulum-v1", {"agent": "ucb-mb", "planning_steps": 2}),
    (
        "tasks:Rooms-v0",
        {
            "agent": "ps-mb",
            "planning_steps": 1,
            "members": 2,
            "value_term": "literal",
        },
    ),
    ("CartPole-v1", {"agent": "mex-rnn", "sequence_length": 6}),
    ("tasks:Walk-v0", {}),
    ("mex/Heist-v0", {}),
    ("pettingzoo.classic.tictactoe.tictactoe:env", {}),
    ("tasks:Walk-v0", {"agent": "ucb-rnn", "sequence_length": 4}),
]


def slow(*cases):
    """Cases of a test that are left to `make test-slow`. A tuple gives several arguments."""
    return [pytest.param(*each if type(each) is tuple else [each], marks=pytest.mark.slow) for each in cases]


def resume(folder, **settings):
    return mex_torch.train(resume=folder, quiet=True, **settings)


def episodes(run_dir, file="episodes.csv"):
    with (run_dir / file).open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def board(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def raw_points(run_dir):
    """Every scalar in the event files, as a reader that knows nothing of restarts would see them."""
    points = defaultdict(list)
    for path in sorted(run_dir.glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points[value.tag].append((event.step, value.simple_value))
    return points


def tensors_in(state):
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict):
        for value in state.values():
            yield from tensors_in(value)


def weights(run_dir, file="policy.pt"):
    state = torch.load(run_dir / file)["state"]
    networks = {name: part for name, part in state.items() if name != "scale"}
    return torch.cat([tensor.flatten() for tensor in tensors_in(networks)])


def assert_same_run(first_dir, second_dir):
    assert (first_dir / "episodes.csv").read_bytes() == (second_dir / "episodes.csv").read_bytes()
    assert torch.equal(weights(first_dir), weights(second_dir))


def assert_same_story(first_dir, second_dir):
    """The same run, and also the same summary, best policy and curves, timings aside."""
    assert_same_run(first_dir, second_dir)
    assert episodes(first_dir, "evaluations.csv") == episodes(second_dir, "evaluations.csv")
    assert torch.equal(weights(first_dir, "best_policy.pt"), weights(second_dir, "best_policy.pt"))
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (first_dir, second_dir)]
    assert summaries[0] | {"seconds": 0} == summaries[1] | {"seconds": 0}
    first, second = raw_points(first_dir), raw_points(second_dir)
    assert first.keys() == second.keys()
    for tag in first:
        if tag.startswith("speed/"):
            assert [step for step, _ in first[tag]] == [step for step, _ in second[tag]]
        else:
            assert first[tag] == second[tag], tag
    assert [(e.step, e.value) for e in board(first_dir).Scalars("eval/return")] == second["eval/return"]


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt")["state"]["loop"]["steps"]


def leaves(state, path=()):
    if not isinstance(state, dict | list | tuple):
        return {path: state.tolist() if isinstance(state, torch.Tensor) else state}
    children = state.items() if isinstance(state, dict) else enumerate(state)
    return {name: leaf for key, child in children for name, leaf in leaves(child, (*path, key)).items()}


def experience_of(observations, actions, **settings):
    experience = Experience(
        vectors(observations.shape[1]),
        actions_of(TWO_ACTIONS),
        Settings(**settings),
        np.random.default_rng(0),
    )
    for observation, action in zip(observations, actions, strict=True):
        experience.add(transition(observation, action))
        if experience.replay.added % 5 == 0:
            experience.catch_up()
    return experience


class ForWalk(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.view = nn.Sequential(nn.Flatten(), nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout())
        self.frozen = nn.Linear(1, 2).requires_grad_(False)

    def forward(self, observation):
        assert observation["view"].shape[1:] == (5, 6)
        return torch.cat([self.view(observation["view"]), self.frozen(observation["x"])], dim=1)


def vectors(size):
    return Observations.of(spaces.Box(-np.inf, np.inf, (size,)))


def transition(observation, action=0, reward=0.0, next_observation=None):
    adapter = vectors(len(observation))
    following = observation if next_observation is None else next_observation
    return Transition(
        adapter.encode(observation), np.asarray(action), reward, adapter.encode(following), False, False
    )
