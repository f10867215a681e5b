import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import mex_torch  # noqa: F401 (registers the env)


def make(**kwargs):
    return gymnasium.make("mex/DeepSea-v0", **kwargs)


def play(env, actions, seed=None):
    env.reset(seed=seed)
    _, rewards, terminated, _, infos = zip(*map(env.step, actions), strict=True)
    assert terminated == (False,) * (len(actions) - 1) + (True,)
    return sum(rewards), infos[-1]["bad_episode"]


def best_actions(size, **kwargs):
    env = make(size=size, **kwargs)
    return max(itertools.product([0, 1], repeat=size), key=lambda actions: play(env, actions)[0])


@pytest.mark.parametrize("noisy", [False, True])
def test_passes_gymnasiums_checks(noisy):
    check_env(make(size=5, noisy=noisy).unwrapped)


def test_one_sequence_in_all_finds_the_treasure():
    env = make(size=6)
    outcomes = sorted(play(env, actions) for actions in itertools.product([0, 1], repeat=6))
    assert outcomes[-1] == (pytest.approx(0.99), False)
    assert all(bad for _, bad in outcomes[:-1])
    # The rest pay only for their moves right: C(6, k) sequences have k of them.
    moves_right = [round(-total / (0.01 / 6)) for total, _ in outcomes[:-1]]
    assert np.bincount(moves_right).tolist() == [1, 6, 15, 20, 15, 6]


def test_the_mapping_follows_its_own_seed_and_not_resets():
    assert best_actions(8, mapping_seed=1) != best_actions(8, mapping_seed=2)
    assert play(make(size=8), best_actions(8), seed=123)[0] == pytest.approx(0.99)


def test_the_observation_marks_the_diver_and_ends_blank():
    env = make(size=3)
    grids = [env.reset()[0], *(env.step(action)[0] for action in best_actions(3))]
    assert [np.argwhere(grid).tolist() for grid in grids] == [[[0, 0]], [[1, 1]], [[2, 2]], []]


def test_the_noisy_sea_slips_and_its_end_cells_are_noisy():
    env, actions = make(size=4, noisy=True), best_actions(4)
    env.reset(seed=0)
    last_rewards = {column: [] for column in range(4)}
    for _ in range(4000):
        env.reset()
        grid = [env.step(action)[0] for action in actions[:-1]][-1]
        last_rewards[grid[3].argmax()].append(env.step(actions[-1])[1])
    assert len(last_rewards[3]) / 4000 == pytest.approx((3 / 4) ** 3, abs=0.03)
    assert np.mean(last_rewards[3]) == pytest.approx(1, abs=0.1)
    deviations = [np.std(last_rewards[column]) for column in range(4)]
    assert deviations == pytest.approx([1, 0, 0, 1], abs=0.15)
