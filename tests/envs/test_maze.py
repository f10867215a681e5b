"""The range-finder maze."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.spatial.distance import pdist

from mex_torch import MexError
from mex_torch.envs.tasks.maze import LAYOUT

WALLS = np.array([list(row) for row in LAYOUT]) == "#"
CORNERS = [(1, 3), (3, 3), (3, 1), (5, 1), (5, 5), (1, 5), (1, 7), (5, 7)]  # on the way to the goal


@pytest.mark.parametrize("continuous", [False, True])
def test_it_keeps_to_gymnasiums_interface(continuous):
    check_env(gymnasium.make("mex/Maze-v0", continuous=continuous).unwrapped)


def test_ranges_agree_with_marching_along_each_ray():
    env, distances = gymnasium.make("mex/Maze-v0"), np.arange(0, 9, 1e-4)
    env.reset(seed=0)
    for action in [1] * 8 + [2] * 8 + [3] * 3:
        ranges = env.step(action)[0]
    for ray, measured in enumerate(ranges):
        angle = 2 * np.pi * (ray + 0.5) / 16
        points = env.unwrapped.position[:, None] + np.outer([np.sin(angle), np.cos(angle)], distances)
        assert measured == pytest.approx(distances[WALLS[*points.astype(int).clip(0, 8)].argmax()], abs=1e-3)


@pytest.mark.parametrize("continuous", [False, True])
def test_following_the_corridors_reaches_the_goal(continuous):
    env, corners, rewards, is_over = (
        gymnasium.make("mex/Maze-v0", continuous=continuous),
        CORNERS[:],
        [],
        False,
    )
    env.reset(seed=0)
    while not is_over:
        way = np.add(corners[0], 0.5) - env.unwrapped.position
        if abs(way).max() < 0.3:
            corners.pop(0)
            continue
        action = (
            np.float32(way / abs(way).max()) if continuous else np.argmax([-way[0], way[1], way[0], -way[1]])
        )
        _, reward, terminated, truncated, _ = env.step(action)
        rewards, is_over = [*rewards, reward], terminated or truncated
    assert terminated and sum(rewards) == rewards[-1] == 1


def has_look_alikes(layout):
    maze = gymnasium.make("mex/Maze-v0", layout=layout).unwrapped
    places = (
        np.argwhere(np.kron([[cell != "#" for cell in row] for row in layout], np.ones((4, 4)))) / 4 + 1 / 8
    )
    views = []
    for maze.position in places:
        views.append(maze._ranges())
    return ((pdist(views, "chebyshev") < 0.3) & (pdist(places, "chebyshev") > 1.1)).any()


def test_no_two_places_look_alike():
    assert not has_look_alikes(LAYOUT)
    assert has_look_alikes(["#" * 12, "#S" + "." * 8 + "G#", "#" * 12])


def test_random_play_does_not_reach_the_goal():
    env, furthest = gymnasium.make("mex/Maze-v0"), 0
    env.action_space.seed(0)
    for seed in range(20):
        env.reset(seed=seed)
        for _ in range(200):
            env.step(env.action_space.sample())
            furthest = max(furthest, env.unwrapped.position[1])
    assert 3 < furthest < 5


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("#SG#", "list of strings"),
        (["####", "#SG#", "###"], "equally long"),
        (["####", "#Sx#", "####"], "'x'"),
        (["####", "#S.#", "####"], "at least one G"),
        (["####", "#SG.", "####"], "walls all around"),
    ],
)
def test_a_bad_layout_is_refused(layout, message):
    with pytest.raises(MexError, match=message):
        gymnasium.make("mex/Maze-v0", layout=layout)
