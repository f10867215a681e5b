"""The swing-up, and the MEX paper's sparse-velocity tasks."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from mex_torch import MexError


def swing(policy, seed=0):
    env = gymnasium.make("mex/SwingUp-v0")
    observation, rewards, is_over = env.reset(seed=seed)[0], [], False
    while not is_over:
        observation, reward, _, is_over, _ = env.step(np.array([policy(*observation)], np.float32))
        rewards.append(reward)
    return np.array(rewards)


def pump_and_balance(height, side, velocity):
    if height > 0.9:
        return -10 * side - 2 * velocity
    return np.copysign(2, velocity * (15 - velocity**2 / 2 - 15 * height))


def test_the_swing_up_charges_for_effort_and_pays_only_at_the_top():
    assert swing(lambda *_: 0).tolist() == [0] * 200
    assert swing(lambda *_: 1) == pytest.approx([-0.025] * 200)
    assert swing(lambda *_: 5) == pytest.approx([-0.1] * 200)  # the torque stops at 2, too little to lift it
    assert swing(pump_and_balance).sum() > 100


def test_random_torques_do_not_find_the_top():
    rng = np.random.default_rng(0)
    assert max(swing(lambda *_: rng.uniform(-2, 2), seed).max() for seed in range(30)) <= 0


@pytest.mark.parametrize(
    ("body", "velocity", "radius", "cost"),
    [("HalfCheetah", 1.5, 0.6, 0.05), ("Hopper", 1.5, 0.6, 0.05), ("Walker2d", 1.0, 0.5, 0.001)],
)
def test_a_sparse_body_moves_as_gymnasiums_and_pays_near_its_velocity(body, velocity, radius, cost):
    ours, theirs = gymnasium.make(f"mex/Sparse{body}-v0"), gymnasium.make(f"{body}-v5")
    action, paid = np.full(ours.action_space.shape, 0.1, np.float32), []
    for push in np.linspace(-1, 4, 26):
        for env in (ours, theirs):
            env.reset(seed=0)
            data = env.unwrapped.data
            env.unwrapped.set_state(data.qpos, data.qvel + push * (np.arange(len(data.qvel)) == 0))
        (observation, reward, *_), (expected, *_, info) = ours.step(action), theirs.step(action)
        gap = abs(info["x_velocity"] - velocity)
        assert np.array_equal(observation, expected)
        assert reward == pytest.approx((2 - gap) * (gap <= radius) - cost * 0.01 * len(action))
        paid.append(reward > 0)
    assert (paid[0], any(paid), paid[-1]) == (False, True, False)


@pytest.mark.parametrize("body", ["Hopper", "Walker2d"])
def test_a_fall_ends_an_episode_only_on_request(body):
    def length(**kwargs):
        env = gymnasium.make(f"mex/Sparse{body}-v0", **kwargs)
        env.reset(seed=0)
        return next(step for step in range(1, 2_000) if any(env.step(env.action_space.high)[2:4]))

    assert length(terminate_when_unhealthy=True) < length() == 1_000


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|unwrapped)")
@pytest.mark.parametrize(
    ("start", "push", "x"), [([-0.02, 0], 1, -0.02), ([0.02, 0], -1, 0.02), ([-0.6, 0.35], -1, 0.65)]
)
def test_the_wall_is_solid_and_the_trapdoor_leads_past_it(start, push, x):
    env = gymnasium.make("mex/HiddenDoor-v0")
    env.reset(seed=0)
    env.unwrapped.position = np.array(start)
    observation, reward, *_ = env.step(np.float32([push, 0]))
    assert observation[0] == pytest.approx(x, abs=0.01)
    assert reward == pytest.approx((x > 0) - 0.05)


def test_a_quarter_of_the_episodes_begin_in_the_room_that_pays():
    env = gymnasium.make("mex/HiddenDoor-v0")
    assert np.mean([env.reset(seed=seed)[0][0] > 0 for seed in range(400)]) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("name", ["SwingUp", "HiddenDoor", "SparseHopper"])
def test_gymnasiums_checker_passes(name):
    check_env(gymnasium.make(f"mex/{name}-v0"), skip_render_check=True)


def test_a_bad_argument_is_named(train):
    with pytest.raises(MexError, match="fast"):
        train("mex/SparseHopper-v0", env_kwargs={"velocity": "fast"})
