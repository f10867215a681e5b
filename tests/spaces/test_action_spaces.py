"""Tuple, Dict, mixed and factored actions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import SMALL, assert_same_run, resume
from nested_actions import MIXED, SPACES, Imitate

import mex_torch
from mex_torch import MexError
from mex_torch.networks.squashing import FactoredSquashing
from mex_torch.spaces.actions import actions_of


@pytest.mark.parametrize("name", SPACES)
def test_an_action_survives_encoding_and_a_batch_is_gymnasiums(name):
    space, actions = SPACES[name], actions_of(SPACES[name])
    space.seed(0)
    samples = [space.sample() for _ in range(20)]
    for sample in samples:
        decoded = actions.decode(actions.encode(sample))
        assert space.contains(decoded)
        np.testing.assert_allclose(spaces.flatten(space, decoded), spaces.flatten(space, sample), atol=1e-6)
    batch = actions.decode_batch(np.array([*map(actions.encode, samples)]))
    assert batch_space(space, 20).contains(batch)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"gear": 1}, "a dict with the keys"),
        ({"gear": 1, "pedals": ([1, 2, 3], [0])}, r"action\['pedals'\]\[0\] is"),
        ({"gear": 0, "pedals": ([1, 2], [0])}, "outside its space"),
        ({"gear": 1, "pedals": ([1, 11], [0])}, "outside its space"),
    ],
)
def test_a_bad_action_is_named(action, message):
    with pytest.raises(MexError, match=message):
        actions_of(MIXED).encode(action)


def test_an_actor_that_is_sure_of_the_wrong_choices_still_learns_the_best_allowed():
    squash, generator = FactoredSquashing(1, [4, 2], "cpu"), torch.Generator().manual_seed(0)
    worth, forbidden = torch.tensor([0, 0.0, 1, 2, 3, 1, 0]), torch.tensor([[0, 0, 0, 0, 1, 0, 0]] * 8).bool()
    outputs = torch.tensor([0.5, 30, 0, 0, 0, 0, 30], requires_grad=True)
    for _ in range(100):
        draws = torch.rand(8, 7, generator=generator)
        loss = squash.ranking_loss(outputs.expand(1, 8, 7), forbidden, draws, lambda actions: actions @ worth)
        outputs = outputs - torch.autograd.grad(loss, outputs)[0]
    assert squash(outputs, forbidden[0]).tolist() == pytest.approx([np.tanh(0.5), 0, 0, 1, 0, 1, 0])


@pytest.mark.parametrize("agent", ["mex-mf", "mex-mb", "mex-rnn"])
@pytest.mark.slow
def test_a_factored_mask_is_honoured_and_the_run_resumes_exactly(train, short_warm_up, agent):
    mask = {"gear": np.int8([0, 1, 1, 0]), "pedals": (None, np.int8([1, 0]))}
    played, settings = [], SMALL | {"agent": agent, "dither": 0.3, "planning_steps": 1, "sequence_length": 4}

    def make():
        return Imitate(MIXED, mask)

    run = train(make, steps=50, callbacks=lambda event: played.append(event.transition.action), **settings)
    played.append(run.policy.predict(np.zeros(2), action_masks=mask)[0])
    assert {(each["gear"], each["pedals"][1].item()) for each in played} == {(2, 0), (3, 0)}
    pieces = train(make, steps=33, **settings).run_dir
    resume(pieces, env=make, steps=50)
    assert_same_run(pieces, run.run_dir)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPACES)
def test_each_is_learned(train, name):
    env = Imitate(SPACES[name])
    policy = mex_torch.load(train(env, steps=5_000, eval_episodes=0).run_dir)

    def mean_reward(choose):
        cue, rewards = env.reset(seed=0)[0], []
        for _ in range(300):
            cue, reward, *_ = env.step(choose(cue))
            rewards.append(reward)
        return np.mean(rewards)

    # An action that ignores the cue misses by about half as much as a random one.
    assert mean_reward(lambda cue: policy.predict(cue)[0]) > 0.15 * mean_reward(
        lambda _: env.action_space.sample()
    )
