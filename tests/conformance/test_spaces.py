"""The agent learns through every kind of space, and its saved policy needs nothing else to act."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tasks import Cue

import mex_torch


def score(train, env, steps=600):
    """The mean reward of the policy in the run's folder."""
    policy = mex_torch.load(train(env, steps=steps).run_dir)
    rewards = []
    for seed in range(40):
        action, _ = policy.predict(env.reset(seed=seed)[0])
        rewards.append(env.step(action)[1])
    return np.mean(rewards)


def box(low, high, shape, dtype, values):
    """The cue is in every element."""
    return spaces.Box(low, high, shape, dtype), lambda cue, rng: np.full(shape, values[cue], dtype)


def picture(shape, rows, dtype=np.uint8, bright=255):
    """The cue is which third of the image's rows a bar is in, over noise. No two images are the same."""

    def show(cue, rng):
        image = (rng.random(shape) < 0.02).astype(dtype) * dtype(bright)
        third = shape[rows] // 3
        np.moveaxis(image, rows, 0)[cue * third + rng.integers(third)] = bright
        return image

    return spaces.Box(0, 1 if dtype is np.bool_ else 255, shape, dtype), show


def wild_units(cue, rng):
    return np.array([5e5 * rng.random(), 1e-3 * (cue + 0.3 * rng.random())], np.float32)


def nested(cue, rng):
    return {"noise": rng.random(2, np.float32), "deep": {"pair": (int(rng.integers(2)), cue - 1)}}


IMAGE, show_image = picture((9, 9, 3), 0)

OBSERVATIONS = {
    "scalar": box(-5, 5, (), np.float32, (-3, 0, 3)),
    "float16": box(-1, 1, (2,), np.float16, (-1, 0.5, 0)),
    "float64 past float32's digits": box(0, np.inf, (1,), np.float64, (1.7e9, 1.7e9 + 1, 1.7e9 + 2)),
    "int64 in three axes": box(-(2**62), 2**62, (2, 1, 3), np.int64, (-(2**61), 7, 2**61)),
    "bytes that are no image": box(0, 255, (4,), np.uint8, (0, 128, 255)),
    "bool": (spaces.Box(0, 1, (3,), np.bool_), lambda cue, rng: np.arange(3) == cue),
    "wild units": (spaces.Box(-np.inf, np.inf, (2,)), wild_units),
    "Discrete with a start": (spaces.Discrete(3, start=-7), lambda cue, rng: cue - 7),
    "MultiDiscrete": (
        spaces.MultiDiscrete([4, 3], start=[0, 10]),
        lambda cue, rng: np.array([rng.integers(4), cue + 10]),
    ),
    "MultiBinary": (spaces.MultiBinary([2, 2]), lambda cue, rng: np.array([divmod(cue, 2), (0, 1)], np.int8)),
    "Tuple in nested Dicts": (
        spaces.Dict(
            noise=spaces.Box(0, 1, (2,)),
            deep=spaces.Dict(pair=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=-1)])),
        ),
        nested,
    ),
    "image, channels last": picture((48, 40, 3), 0),
    "image, channels first": picture((3, 18, 18), 1),
    "image, grey and dim": picture((9, 14), 0, bright=2),
    "image, stacked frames": picture((2, 15, 15, 3), 1),
    "image of bools": picture((9, 9, 4), 0, np.bool_, 1),
    "cue in one of two images": (
        spaces.Dict(a=IMAGE, b=IMAGE, c=spaces.Discrete(2)),
        lambda cue, rng: {"a": show_image(0, rng), "b": show_image(cue, rng), "c": 0},
    ),
    "cue beside an image": (
        spaces.Tuple([IMAGE, spaces.Discrete(3)]),
        lambda cue, rng: (show_image(0, rng), cue),
    ),
}

LOPSIDED = spaces.Box(np.array([0.0, -1e3]), np.array([0.01, 5.0]), dtype=np.float64)

ACTIONS = {
    "Discrete with a start": (spaces.Discrete(4, start=-2), (1, -2, 0)),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 3], np.int8, start=[5, -1]), ([5, 1], [6, -1], [6, 0])),
    "MultiBinary": (spaces.MultiBinary(3), ([1, 0, 0], [0, 1, 1], [1, 1, 1])),
    "Box of integers": (spaces.Box(-1, 1, (2,), np.int32), ([-1, 1], [0, 0], [1, 0])),
    "lopsided float64": (LOPSIDED, ([0.001, -900], [0.009, -500], [0.005, -50])),
    "scalar Box": (spaces.Box(2, 3, ()), (2.05, 2.5, 2.95)),
}


TASKS = {
    **{f"sees {name}": (partial(Cue, *each), 600) for name, each in OBSERVATIONS.items()},
    **{
        f"plays {name}": (partial(Cue, action_space=space, answers=answers), 1000)
        for name, (space, answers) in ACTIONS.items()
    },
    "sees cue beside an image": (partial(Cue, *OBSERVATIONS["cue beside an image"]), 1000),
    "plays a Box from images": (partial(Cue, IMAGE, show_image, *ACTIONS["scalar Box"]), 1400),
}

# The tasks with few enough observations and actions for a class that declares `needs_finite_spaces`.
FINITE = {
    *(f"sees {name}" for name in ("bool", "Discrete with a start", "MultiDiscrete", "MultiBinary")),
    *(
        f"plays {name}"
        for name in ("Discrete with a start", "MultiDiscrete", "MultiBinary", "Box of integers")
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_it_takes_a_space_or_has_declared_that_it_cannot(train, needs_finite_spaces, short_warm_up, name):
    env, brief = TASKS[name][0](), {"steps": 24, "hidden": [8], "batch_size": 8, "eval_episodes": 0}
    if needs_finite_spaces and name not in FINITE:
        with pytest.raises(mex_torch.MexError, match="needs a discrete"):
            train(env, **brief)
    else:
        policy = mex_torch.load(train(env, **brief).run_dir)
        assert env.action_space.contains(policy.predict(env.reset(seed=0)[0])[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_it_learns_through_a_space(train, needs_finite_spaces, name):
    if needs_finite_spaces and name not in FINITE:
        pytest.skip("it declares that it needs finite spaces")
    make, steps = TASKS[name]
    assert score(train, make(), steps) > 0.9


@pytest.mark.parametrize(
    ("observations", "learns"), [((), True), ((spaces.Discrete(1), lambda *_: 0), False)]
)
@pytest.mark.slow
def test_it_learns_a_cue_only_if_it_sees_one(train, short_warm_up, observations, learns):
    reward = score(train, Cue(*observations), steps=200)
    assert reward > 0.9 if learns else reward < 0.6


def test_images_go_through_a_cnn_and_are_stored_once_as_bytes(train, needs_finite_spaces):
    if needs_finite_spaces:
        pytest.skip("it declares that it needs finite spaces")
    space, show = picture((60, 60, 3), 0)
    env = gymnasium.wrappers.TimeLimit(Cue(space, show, endless=True), 100)
    folder = train(env, steps=200, hidden=[4], eval_episodes=0).run_dir
    frames = 200 * 60 * 60 * 3
    pieces = {*folder.glob("replay/*")} - {*folder.glob("replay/checkpoint-*")}  # less the spare
    stored = sum(path.stat().st_size for path in [folder / "checkpoint.pt", *pieces])
    assert frames < stored < 1.9 * frames
    assert (folder / "policy.pt").stat().st_size < 0.1 * frames
    weights = torch.load(folder / "policy.pt")["state"]["encoder"]["weights"].values()
    assert any(tensor.ndim == 4 for tensor in weights)
