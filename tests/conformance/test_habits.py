"""Each class copes with endless episodes and masks, serves other libraries, and never saves a divergence."""

import numpy as np
import pytest
from helpers import board, episodes, slow, weights
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tasks import ONE_TORQUE, Cue, Doors, Walk

import mex_torch
from mex_torch import MexError


@pytest.mark.slow
def test_an_env_may_never_end(train):
    # A memory is only trained as far back as its sequences go.
    run = train(lambda: Cue(endless=True), steps=2000, eval_every=1000, eval_max_steps=30, sequence_length=32)
    assert run.summary["eval_returns"] == [30, 30]
    assert run.summary["eval_cut_short"] == 2
    assert episodes(run.run_dir) == []
    assert board(run.run_dir).Scalars("train/reward_per_step")[-1].value > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("dither", [0, 0.3])
def test_an_action_mask_is_honoured(train, dither):
    env = Doors()
    run = train(env, steps=700, dither=dither, discount=1)
    assert (run.summary["eval_return"], env.closed_doors_tried) == (-3 - 2, 0)
    # Had the closed doors counted in the second room's value, this would be far higher. It includes optimism.
    predictions = [event.value for event in board(run.run_dir).Scalars("value/predicted")]
    assert np.mean(predictions[-30:]) == pytest.approx(-5, abs=0.5)

    policy = mex_torch.load(run.run_dir)
    assert policy.predict(np.array([0, 1]))[0].tolist() == [2, 3], "with no mask, it recalls the usual one"
    assert policy.predict(0, action_masks=[1, 0, 0, 0])[0] == 1


@pytest.mark.slow
def test_a_mask_is_honoured_when_the_observation_does_not_reveal_it(train):
    env = Doors(shuffled=True)
    policy = train(env, steps=800).policy
    assert env.closed_doors_tried == 0
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1]])
    assert policy.predict(np.ones(3, int), action_masks=masks)[0].tolist() == [2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("actions", [{}, {"action_space": ONE_TORQUE, "answers": (-0.9, 0, 0.9)}])
def test_stable_baselines3_evaluates_a_loaded_policy(train, needs_finite_spaces, actions):
    if actions and needs_finite_spaces:
        pytest.skip("it declares that it needs finite spaces")
    policy = mex_torch.load(train(Cue(**actions), steps=900).run_dir)
    assert evaluate_policy(policy, DummyVecEnv([lambda: Monitor(Cue(**actions))] * 3), 30) == (1, 0)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("learning_rate", [*slow(1e4), 1e30])
def test_divergence_is_reported_and_never_saved(
    train, needs_finite_spaces, tmp_path, continuous, learning_rate
):
    if needs_finite_spaces and continuous:
        pytest.skip("it declares that it needs finite spaces")
    if needs_finite_spaces and learning_rate < 1e30:
        pytest.skip("its weights are normalised into chances, so only an overflow is a divergence")
    with pytest.raises(MexError, match=r"diverged by step \d+"):
        train(
            Walk(continuous), steps=10_000, learning_rate=learning_rate, checkpoint_every=70, run_dir=tmp_path
        )
    assert weights(tmp_path).abs().max() < 10
