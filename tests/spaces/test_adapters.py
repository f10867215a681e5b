"""The adapters between spaces and agents."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from mex_torch import MexError
from mex_torch.spaces.actions import actions_of
from mex_torch.spaces.observations import Observations

OBSERVATION_SPACES = [
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 255, (2, 3), np.uint8),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 7]]),
    spaces.MultiBinary(3),
    spaces.Dict(empty=spaces.Box(0, 1, (0,)), x=spaces.Box(0, 1, (1,))),
    spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), b=spaces.MultiBinary(2)),
]


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=str)
def test_observations_flatten_as_in_gymnasium_alone_or_in_a_batch(space):
    space.seed(0)
    samples = [space.sample() for _ in range(4)]
    batch = concatenate(space, samples, create_empty_array(space, 4))
    observations = Observations.of(space)
    expected = np.array([spaces.flatten(space, sample) for sample in samples], np.float32)
    assert observations.features == spaces.flatdim(space)
    assert np.array_equal(observations.encode(batch)["features"], expected)
    assert np.array_equal(observations.encode(samples[0])["features"], expected[:1])
    assert observations.is_batch(batch)
    assert not observations.is_batch(samples[0])


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), -1, "is -1, outside its space"),
        (spaces.Box(0, 1, (3,)), np.zeros(4), r"has shape \(4,\), but its space has \(3,\)"),
        (spaces.Dict(speed=spaces.Box(0, 1, ())), {"speed": np.nan}, r"\['speed'\] holds NaN"),
        (spaces.Dict(speed=spaces.Box(0, 1, ())), {}, "has no key 'speed'"),
        (spaces.Box(0, 1, (2,)), np.zeros((1, 2)), r"has shape \(1, 2\), but its space has \(2,\)"),
        (spaces.Box(0, np.inf, (1,)), np.array([1e300]), "too large for its space's dtype"),
        (spaces.Box(0, 255, (5, 5), np.uint8), np.full((5, 5), 0.5), "other than the whole numbers"),
    ],
)
def test_a_bad_observation_is_named(space, observation, message):
    with pytest.raises(MexError, match=message):
        Observations.of(space).encode_one(observation)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_actions_land_on_the_bounds(dtype):
    space = spaces.Box(np.array([[0.1, -7.3]], dtype), np.array([[0.3, 1e6]], dtype), dtype=dtype)
    for sign, bound in [(-1, space.low), (1, space.high)]:
        action = actions_of(space).decode(np.full(2, sign, np.float32))
        assert space.contains(action)
        np.testing.assert_allclose(action, bound, rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((84, 84), (84, 84, 1)),
        ((210, 160, 3), (210, 160, 3)),
        ((3, 210, 160), (210, 160, 3)),
        ((4, 84, 84), (84, 84, 4)),
        ((7, 7, 20), (7, 7, 20)),
        ((20, 7, 7), (7, 7, 20)),
        ((4, 96, 64, 3), (96, 64, 12)),
        ((128,), None),
        ((3, 3, 2), None),
    ],
)
def test_an_images_axes_are_told_from_its_shape(shape, image):
    assert Observations.of(spaces.Box(0, 255, shape, np.uint8)).images == ([image] if image else [])


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(3), "observation is Text"),
        (
            spaces.Dict(a=spaces.Tuple([spaces.Sequence(spaces.Discrete(2))])),
            r"observation\['a'\]\[0\] is Sequence",
        ),
        (spaces.Dict(), "is empty"),
        (spaces.Discrete(2**40), "Describe large counts with a Box"),
    ],
)
def test_unusable_observation_spaces_are_refused(space, message):
    with pytest.raises(MexError, match=message):
        Observations.of(space)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(np.float32([0, -np.inf]), 1), "index 1 are -inf and 1"),
        (spaces.Box(-3e38, 3e38, (1,)), "overflows float32"),
        (spaces.Tuple([spaces.Text(2)]), "has a Text, which is not supported"),
        (spaces.Dict(), "is empty"),
        (spaces.MultiDiscrete([2**20] * 4), "4,194,304 values in all"),
    ],
)
def test_unusable_action_spaces_are_refused(space, message):
    with pytest.raises(MexError, match=message):
        actions_of(space)


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.Discrete(3, start=-1, dtype=np.int8), 3),
        (spaces.MultiDiscrete([[2, 3], [1, 4]], np.uint8, start=[[0, 1], [9, 7]]), 24),
        (spaces.MultiBinary([2, 5]), 1024),
        (spaces.Box(124, 127, (2,), np.int8), 16),
    ],
)
def test_indices_name_each_action_of_the_space_once(space, count):
    actions = actions_of(space)
    decoded = [actions.decode(np.array(index)) for index in range(actions.size)]
    assert all(space.contains(action) for action in decoded)
    assert len({action.tobytes() for action in decoded}) == actions.size == count


def test_a_mask_for_each_component_forbids_every_combination_that_breaks_one():
    actions, masks = actions_of(spaces.MultiDiscrete([2, 3])), ([1, 1], [0, 1, 1])
    expected = [not (masks[0][a] and masks[1][b]) for a, b in map(actions.decode, range(6))]
    assert actions.forbidden(masks).tolist() == expected
    assert actions.forbidden(np.concatenate(masks).astype(bool)).tolist() == expected
