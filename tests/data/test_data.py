"""The replay and scales, against brute force."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import experience_of, transition, vectors
from tasks import TWO_ACTIONS

from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.experience import Experience
from mex_torch.networks import MLP
from mex_torch.settings import Settings
from mex_torch.spaces.actions import actions_of
from mex_torch.spaces.observations import Observations


def test_a_full_replay_keeps_the_latest_transitions_and_stops_growing():
    rng = np.random.default_rng(0)
    replay, added = Replay(50, vectors(2), actions_of(TWO_ACTIONS), 1), []
    for step in range(1000):
        added.append(transition(rng.integers(20, size=2), step % 2, float(step), rng.integers(20, size=2)))
        replay.add(added[-1])
    assert len(replay.observations) <= 100
    for slot, expected in zip(replay.slots(np.arange(50)), reversed(added), strict=False):
        assert replay.observations.take(replay.state[[slot]]) == expected.observation
        assert replay.observations.take(replay.next_state[[slot]]) == expected.next_observation
        assert (replay.action[slot], replay.reward[slot]) == (expected.action, expected.reward)


def scaled(observations, **settings):
    scale = experience_of(observations, np.zeros(len(observations), int), **settings).scales.observations
    return lambda rows: scale.normalise(vectors(observations.shape[1]).encode(rows))


def test_features_in_wild_units_are_standardised_and_binary_ones_stay_sparse():
    rng = np.random.default_rng(0)
    normal, bits = rng.standard_normal(1000), rng.integers(2, size=1000)
    observations = np.column_stack([6e5 + 1e5 * normal, 1e-3 * normal, bits, np.full(1000, 7)])
    # A quarter of a normal distribution is over 1.15 deviations from its median.
    inputs, squashed = scaled(observations)(observations), np.arcsinh(normal / 1.15)
    np.testing.assert_allclose(
        inputs, np.column_stack([squashed, squashed, bits, 0 * bits]), atol=0.1, rtol=0.06
    )
    assert (inputs[bits == 0, 2] == 0).all()


@pytest.mark.parametrize("glitches", [[0], [700], range(0, 1000, 10)], ids=["first", "one", "a tenth"])
@pytest.mark.parametrize("code", [9999, -3e38])
def test_outliers_do_not_flatten_a_feature(glitches, code):
    rng = np.random.default_rng(0)
    clean = np.column_stack(
        [rng.uniform(-1, 1, 1000), rng.integers(2, size=1000), rng.random(1000) * (np.arange(1000) > 400)]
    )
    faulty = clean.copy()
    faulty[list(glitches), :2], faulty[glitches[0], 2] = code, code
    inputs = scaled(faulty)([[-0.5, 0, 0], [0.5, 1, 1], [code] * 3])
    assert (inputs[1] - inputs[0] > 0.7).all()
    assert ((abs(inputs[2]) > 8) & (abs(inputs[2]) < 40)).all()


def test_a_features_scale_follows_the_latest_data_and_never_saturates():
    rng = np.random.default_rng(0)
    scale = scaled(np.concatenate([rng.standard_normal((300, 1)), 0.01 * rng.standard_normal((3000, 1))]))
    assert scale([[0.0115]]).item() == pytest.approx(np.arcsinh(1), abs=0.15)
    assert np.diff(scale([[1e3], [2e3], [4e3]])[:, 0]) == pytest.approx(np.log(2), rel=1e-3)


def test_value_scale_follows_the_discounted_sum_of_rewards():
    experience = experience_of(np.zeros((0, 1)), [], discount=0.75)
    scale, experience.scales.follows_returns = experience.scales.extremes, False
    for reward, terminated in [(-4, False), (-5, True), (2, True)]:
        experience.add(transition([0], reward=reward)._replace(terminated=terminated))
    assert (scale.unit, experience.scales.units.bound, scale.horizon) == (8, 2 / 8 + 2, 2)
    for _ in range(10):
        experience.add(transition([0]))
    assert scale.horizon == 4


def interleaved(replay_size, **settings):
    """Three streams' episodes. An observation is its episode and step, and a reward is its own number."""
    rng, settings = np.random.default_rng(0), Settings(replay_size=replay_size, discount=0.5, **settings)
    experience = Experience(
        vectors(2), actions_of(TWO_ACTIONS), settings, rng, "sequence_length" in settings.model_fields_set
    )
    places, played = {stream: (stream, 0) for stream in range(3)}, {}
    for number, stream in enumerate(rng.integers(3, size=200).tolist()):
        episode, step = places[stream]
        terminated, truncated = rng.random(2) < 0.07
        added = transition([episode, step], 0, number, [episode, step + 1])
        experience.add(added._replace(terminated=terminated, truncated=truncated), stream)
        experience.catch_up()
        played[number] = episode, step, terminated, truncated
        places[stream] = (episode + 3, 0) if terminated or truncated else (episode, step + 1)
    restored = Experience(vectors(2), actions_of(TWO_ACTIONS), settings, rng, experience.batches._in_windows)
    restored.load_state_dict(experience.state_dict())
    return {number: played[number] for number in range(max(0, 200 - replay_size), 200)}, experience, restored


@pytest.mark.parametrize("replay_size", [1000, 37])
@pytest.mark.parametrize("steps", [1, 4])
def test_a_return_follows_its_own_stream_and_stops_with_its_episode(replay_size, steps):
    played, *experiences = interleaved(replay_size, batch_size=3000)
    for experience in experiences:
        batch, replay = next(experience.batches(1, steps)), experience.replay
        assert set(replay.reward[batch.slot]) == set(played)
        for row in np.unique(batch.slot, return_index=True)[1]:
            first = int(replay.reward[batch.slot[row]])
            used = [each for each in played if each >= first and played[each][0] == played[first][0]][:steps]
            columns = [
                (getattr(batch, name)[row], *(getattr(batch.later, name)[row] if steps > 1 else ()))
                for name in ("reward", "discount", "next_observation")
            ]
            assert len(used) == (1 + batch.later.is_real[row].sum() if steps > 1 else 1)
            for number, reward, discount, following in zip(used, *columns, strict=False):
                episode, step, terminated, _ = played[number]
                paid = reward * batch.units.value + (1 - discount) * batch.units.centre
                assert (paid, discount) == (pytest.approx(number, abs=1e-3), 0 if terminated else 0.5)
                expected = experience.scales.observations.normalise(vectors(2).encode([episode, step + 1]))
                assert following.tolist() == expected[0].tolist()
            assert replay.truncated[batch.slot[row]] == played[first][3]


@pytest.mark.parametrize("replay_size", [1000, 37])
def test_a_window_is_steps_in_a_row_of_one_streams_episode(replay_size):
    played, *experiences = interleaved(replay_size, sequence_length=4)
    for experience in experiences:
        windows = experience.sampler.windows(1000, uniformly=True)
        numbers = experience.replay.reward[windows.slots].astype(int)
        scored = numbers[windows.scored].tolist()
        assert len(scored) == len(set(scored)) > len(played) - 3 * 4  # a window goes when its first step does
        for window in numbers:
            episodes, steps = np.array([played[number][:2] for number in dict.fromkeys(window)]).T
            assert (episodes == episodes[0]).all() and (np.diff(steps) == 1).all()


def test_images_lose_their_background_and_are_scaled_by_channel():
    adapter = Observations.of(spaces.Box(0, 255, (2, 5, 5), np.uint8))
    images = np.full((2, 2, 5, 5), 3, np.uint8)
    images[0, 0, 1, 2], images[1, 1, 4, 0] = 4, 200
    scale = ObservationScale(adapter)
    for image in images:
        scale.update(adapter.encode(image))
    expected = np.zeros((5, 5, 2))
    expected[1, 2, 0], expected[4, 0, 1] = (4 - 3.5) / 4, (3 - 101.5) / 200
    np.testing.assert_allclose(scale.normalise(adapter.encode(images[0])).reshape(5, 5, 2), expected)


def test_batches_that_are_drawn_together_are_whole_and_differ():
    _, experience, _ = interleaved(1000, batch_size=8, recent_steps=5)
    batches, replay = list(experience.batches(7)), experience.replay
    assert len({batch.slot.tobytes() for batch in batches}) == 7
    for batch in batches:
        assert (batch.slot[:2] >= 195).all()
        paid = batch.reward * batch.units.value + (1 - batch.discount) * batch.units.centre
        np.testing.assert_allclose(paid, replay.reward[batch.slot], atol=1e-3)
        records = replay.observations.take(replay.state[batch.slot])
        assert np.array_equal(batch.observation, experience.scales.observations.normalise(records))


def test_padded_windows_have_few_shapes_and_favour_no_transition():
    _, experience, _ = interleaved(1000, batch_size=32, sequence_length=8, recent_share=0)
    batches = list(experience.batches(1500, padded=True))
    assert len({(batch.windows.slot.shape, batch.slot.shape) for batch in batches}) == 1
    counts = np.bincount(np.concatenate([batch.slot for batch in batches]))
    assert len(counts) == 200 and 0.65 < counts.min() / counts.mean() < counts.max() / counts.mean() < 1.4


def test_one_hot_observations_give_the_same_outputs_as_places_and_as_rows():
    codes = np.eye(71)[np.random.default_rng(0).integers(71, size=200), :70]  # some are all zeros
    network = MLP([70, 8, 2], 1, torch.Generator().manual_seed(0), Settings())

    def observations(codes, sparse):
        experience = experience_of(codes, np.zeros(200, int))
        (batch,) = experience.batches(1, sparse=sparse)
        return torch.from_numpy(batch.observation)

    places = observations(codes, sparse=True)
    assert places.shape[1] == 1 and places.min() == -1
    torch.testing.assert_close(network(places), network(observations(codes, sparse=False)))

    codes[150, :2] = 1
    assert observations(codes, sparse=True).shape[1] == 70
