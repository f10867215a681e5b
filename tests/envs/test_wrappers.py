import gymnasium
import numpy as np
import pytest
from brute_force import random_pomdp
from gymnasium.utils.env_checker import check_env
from tasks import Walk

from mex_torch import MexError
from mex_torch.envs.wrappers import (
    ActionCost,
    AddIrrelevantFeatures,
    AddNoise,
    Flicker,
    HideFeatures,
    RepeatAction,
    ShowBelief,
    ShowHistory,
    ShowPredictiveState,
)
from mex_torch.exact import to_psr

make = gymnasium.make


def observations(env, actions, seed=0):
    return [env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)]


@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|infinity|symmetric and normalized)")
@pytest.mark.parametrize(
    ("name", "wrapper", "arguments"),
    [
        *((name, HideFeatures, [[1]]) for name in ["CartPole-v1", "Blackjack-v1"]),
        ("Walk-v0", HideFeatures, [["view"]]),
        *(
            (name, wrapper, [])
            for name in ["Pendulum-v1", "Blackjack-v1", "FrozenLake-v1", "Walk-v0"]
            for wrapper in [AddNoise, Flicker, ShowHistory]
        ),
        *(
            (name, each, [])
            for name in ["mex/Tiger-v0", "mex/Lock-v0"]
            for each in [ShowBelief, ShowPredictiveState]
        ),
    ],
)
def test_gymnasiums_checker_accepts_it(name, wrapper, arguments):
    env = wrapper(make(name), *arguments)
    check_env(env, skip_render_check=True)
    assert make(env.spec).observation_space == env.observation_space


def test_hidden_features_are_dropped():
    whole = np.array(observations(make("CartPole-v1"), [0, 1, 1]))
    assert np.array_equal(
        observations(HideFeatures(make("CartPole-v1"), [1, 3]), [0, 1, 1]), whole[:, [0, 2]]
    )
    assert HideFeatures(Walk(), ["view"]).reset(seed=0)[0].keys() == {"x"}


def test_noise_has_the_amount_that_was_asked_for():
    box, category = AddNoise(make("CartPole-v1"), 0.02), AddNoise(make("FrozenLake-v1"), 0.4)
    box.reset(seed=0), category.reset(seed=0)
    assert np.std([box.observation(np.zeros(4)) for _ in range(1000)]) == pytest.approx(0.02, rel=0.05)
    assert np.mean([category.observation(5) != 5 for _ in range(3000)]) == pytest.approx(
        0.4 * 15 / 16, abs=0.03
    )


def test_a_flickering_observation_is_true_or_blank():
    env = Flicker(make("FrozenLake-v1"), 0.3)
    seen = np.array([env.reset(seed=seed)[0] for seed in range(1000)])
    assert set(seen) == {0, 16}
    assert np.mean(seen == 16) == pytest.approx(0.3, abs=0.05)


def test_a_history_starts_blank_in_each_episode():
    env = ShowHistory(make("FrozenLake-v1", is_slippery=False), 3)
    expected = [(16, 4, 16, 4, 0), (16, 4, 0, 2, 1), (0, 2, 1, 2, 2), (1, 2, 2, 1, 6)]
    assert observations(env, [2, 2, 1]) == observations(env, [2, 2, 1]) == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_belief_and_the_predictive_state_are_the_filters(seed):
    model, actions = random_pomdp(seed), [1, 0, 1]
    env = make("mex/POMDP-v0", model=model, horizon=3)
    history = np.insert(observations(env, actions), [1, 2, 3], actions).tolist()
    for wrapper, form in [(ShowBelief, model), (ShowPredictiveState, to_psr(model))]:
        for step, shown in enumerate(observations(wrapper(env), actions)):
            state = form.filter(history[: 2 * step + 1])
            assert shown == pytest.approx(np.pad(state, (0, len(shown) - len(state))))


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        (["HideFeatures"], "Write what follows the env in brackets"),
        (["HideFeatures([4])"], r"features from range\(0, 4\)"),
        (["HideFeatures([0, 1, 2, 3])"], "nothing to see"),
        (["Flicker(probability=2)"], "from 0 to 1"),
        (["Flicker(print(1))"], "must be plain Python values"),
        (["AddNoise(-1)"], "at least 0"),
        (["ShowHistory(0)"], "at least 1"),
        (["ShowHistory(1000000000000)"], "at most 256"),
        (["HideFeatures(None)"], "needs a list"),
        (["ShowBelief"], "needs a known model"),
    ],
)
def test_a_mistake_in_a_wrappers_name_or_arguments_is_named(train, wrappers, message):
    with pytest.raises(MexError, match=message):
        train("CartPole-v1", wrappers=[f"mex_torch.envs.wrappers:{each}" for each in wrappers], steps=1)


def test_a_belief_is_refused_once_another_wrapper_has_changed_what_is_seen():
    with pytest.raises(MexError, match="its own observations"):
        ShowBelief(AddNoise(make("mex/Tiger-v0")))


def test_a_repeated_action_earns_the_sum_and_stops_with_the_episode():
    env, plain = (
        RepeatAction(gymnasium.make("CartPole-v1", max_episode_steps=5), 3),
        gymnasium.make("CartPole-v1"),
    )
    for each in (env, plain):
        each.reset(seed=0)
    first, second = env.step(1), env.step(0)
    observations = [plain.step(action)[0] for action in (1, 1, 1, 0, 0)]
    assert (first[1:4], second[1:4]) == ((3, False, False), (2, False, True))
    assert np.array_equal([first[0], second[0]], observations[2::2])


def test_irrelevant_features_are_white_or_drift_and_leave_the_task_alone():
    def play(env):
        env.reset(seed=0)
        return [
            np.array(each)
            for each in zip(*(env.step(np.float32([1]))[:2] for _ in range(5_000)), strict=True)
        ]

    plain, rewards = play(gymnasium.make("Pendulum-v1"))
    seen, same_rewards = play(AddIrrelevantFeatures(gymnasium.make("Pendulum-v1"), 1, 1, 0.9))
    assert (seen[:, :3] == plain).all() and (rewards == same_rewards).all()
    assert seen[:, 3:].std(axis=0) == pytest.approx([1, 1], abs=0.1)
    assert (seen[1:, 3:] * seen[:-1, 3:]).mean(axis=0) / seen[:, 3:].var(axis=0) == pytest.approx(
        [0, 0.9], abs=0.04
    )


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_irrelevant_features_are_in_their_space(env_id):
    env = AddIrrelevantFeatures(gymnasium.make(env_id))
    assert env.reset(seed=0)[0] in env.observation_space and env.step(0)[0] in env.observation_space


def test_an_action_costs_its_norm():
    env = ActionCost(gymnasium.make("mex/Maze-v0", continuous=True), 0.2)
    env.reset(seed=0)
    assert env.step(np.float32([0.3, -0.4]))[1] == pytest.approx(-0.1)
    with pytest.raises(MexError, match="Box of actions"):
        ActionCost(gymnasium.make("mex/Maze-v0"), 0.2)
