"""The rules and losses, on networks."""

import math
from itertools import islice

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_run, episodes, raw_points
from tasks import Cue

from mex_torch import Agent, MexError
from mex_torch.data.replay import Transition
from mex_torch.hypotheses.bellman import squared_average_error
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.hypotheses.reference import Reference
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms, objective
from mex_torch.rules import RULES
from mex_torch.settings import Settings

SMALL = {"hidden": [32], "batch_size": 32}


def estimate_of_a_mean(rule, **settings):
    """V is f, and L is `Σ (f − x)²` over 12 points whose mean is 0.4."""
    data, f = torch.tensor([0.0, 0.3, 0.9] * 4), torch.nn.Parameter(torch.zeros(1))
    instance, optimiser = RULES[rule](Settings(**settings), torch.Generator()), Adam([f], 0.01, Settings())
    for _ in range(1_500):
        terms = Terms(f, (f - data).square().mean(0, keepdim=True), len(data))
        instance.adapt(lambda: len(data) * (f.item() - 0.4) ** 2)
        optimiser.ascend(objective(terms, instance.eta).sum())
    return f.item()


@pytest.mark.parametrize(("radius", "eta"), [(0.01, 1), (0.5, 1), (0.5, 4), (0.5, math.inf)])
def test_ucbs_multiplier_finds_the_edge_of_the_confidence_set(radius, eta):
    expected = 0.4 + math.sqrt(radius / eta / 12)
    assert estimate_of_a_mean("ucb", radius=radius, eta=eta) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(("weight", "eta"), [(3, 1), (3, 4), (0, 1), (3, math.inf)])
def test_ps_steps_to_the_posteriors_mode(weight, eta):
    expected = 0.4 + weight / (2 * eta * 12)
    assert estimate_of_a_mean("ps", value_weight=weight, eta=eta) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("hypothesis_class", ["mf", "mb"])
def test_with_no_optimism_and_no_draws_the_three_rules_are_one(train, hypothesis_class):
    def run(rule, **settings):
        agent = f"{rule}-{hypothesis_class}"
        return train("mex/RiverSwim-v0", agent=agent, steps=240, eta=math.inf, **SMALL, **settings).run_dir

    plain = run("mex")
    assert_same_run(plain, run("ucb"))
    assert_same_run(plain, run("ps", members=1, prior_scale=0))


def test_the_reference_measures_bias_and_not_variance():
    generator = torch.Generator().manual_seed(0)

    def loss(bias):
        reference, estimates = Reference(2, Settings(hidden=[16])), []
        for _ in range(500):
            group = torch.randint(2, (256,), generator=generator)
            errors = bias * group + torch.randn(256, generator=generator)
            estimates.append(reference(torch.eye(2)[group], errors).item())
        return np.mean(estimates[200:])

    assert loss(0.0) == pytest.approx(0, abs=0.01)
    assert loss(0.6) == pytest.approx(0.6**2 / 2, abs=0.02)


@pytest.mark.parametrize("agent", ["ucb-mf", "ucb-mb"])
@pytest.mark.slow
def test_a_wider_confidence_set_has_a_smaller_multiplier(train, agent):
    def multiplier(radius):
        run = train("mex/RiverSwim-v0", agent=agent, steps=600, radius=radius, **SMALL)
        return raw_points(run.run_dir)["rule/multiplier"][-1][1]

    assert multiplier(100) < multiplier(0.01) / 4


def test_a_prior_is_independent_between_members_and_spares_the_plain_fit():
    with_prior, without = (
        DiscreteQ(9, 2, Settings(members=64, prior_scale=scale), torch.Generator().manual_seed(0))
        for scale in (2.0, 0.0)
    )
    states = torch.eye(9)
    assert torch.equal(with_prior.online(states), without.online(states))
    assert (with_prior.optimism(states) - without.optimism(states)).std(dim=0).mean().item() == pytest.approx(
        4, rel=0.1
    )


@pytest.mark.parametrize("agent", ["ps-mf", "ps-mb"])
@pytest.mark.slow
def test_random_priors_explore_with_no_value_term(train, agent):
    def dive(**settings):
        treasures = []

        def stop_at_the_fifth(event):
            if (event.episode_return or 0) > 0.5:
                treasures.append(event.step)
            if len(treasures) == 5:
                event.stop()

        train("mex/DeepSea-v0", agent=agent, eta=math.inf, callbacks=stop_at_the_fifth, **SMALL, **settings)
        return treasures

    # About one seed in six finds nothing, and which one depends on the processor's rounding.
    dives = ((seed, dive(steps=6_000, seed=seed)) for seed in range(5))
    solved = list(islice(((seed, found[-1]) for seed, found in dives if len(found) == 5), 3))
    assert len(solved) == 3
    assert not any(dive(steps=steps, seed=seed, prior_scale=0, members=1) for seed, steps in solved)


def test_errors_that_cancel_within_a_group_cost_nothing():
    errors = torch.tensor([1.0, -1.0, 2.0, 4.0]).view(1, 4, 1)
    assert squared_average_error(errors, torch.tensor([0, 0, 1, 1])).item() == (2 * 3**2) / 4


@pytest.mark.parametrize("agent", ["mex-mf", "mex-rnn"])
def test_a_group_is_one_step_of_all_of_a_rounds_episodes(agent):
    """Each observation names its episode and step. The replay has dropped the first few."""
    settings = {"batch_episodes": 3, "replay_size": 60, "batch_size": 12} | (
        {"sequence_length": 4} if "rnn" in agent else {}
    )
    driven = Agent(agent, spaces.Box(0, 99, (2,)), spaces.Discrete(2), bellman_loss="average", **settings)
    experience, played = driven.learner.experience, []
    for episode, length in enumerate(np.random.default_rng(0).integers(1, 10, 18)):
        for step in range(length):
            seen = driven.spaces.observations.encode_one(np.array([episode, step]))
            experience.add(Transition(seen, np.array(0), 0.0, seen, step == length - 1, False))
            experience.catch_up()
            played.append((episode, step))
    kept, met = played[-60:], set()
    for _ in range(100):
        batch = next(experience.batches(1))
        rows = experience.replay.observations.take(experience.replay.state[batch.slot])["features"].astype(
            int
        )
        for label in np.unique(batch.group):
            group = sorted(map(tuple, rows[batch.group == label].tolist()))
            if group[0][0] // 3 > kept[0][0] // 3:
                assert group == [
                    each for each in kept if (each[0] // 3, each[1]) == (group[0][0] // 3, group[0][1])
                ]
            met.update(group)
    assert set(kept[4:]) <= met <= set(kept)  # a window goes when its first step does


@pytest.mark.parametrize("agent", ["mex-mf", "ucb-rnn"])
@pytest.mark.slow
def test_the_trajectory_average_learns(train, agent):
    run = train(Cue(), agent=agent, steps=1_000, bellman_loss="average", eval_episodes=30, **SMALL)
    assert run.summary["eval_return"] == 1


@pytest.mark.slow
def test_one_policy_plays_a_whole_round(train):
    task = {"env_kwargs": {"size": 4}, "steps": 640, "bellman_loss": "average", **SMALL}
    run = train("mex/DeepSea-v0", agent="ps-mf", **task)
    rounds = np.reshape([row["return"] for row in episodes(run.run_dir)], (-1, 8))[7:]
    assert (rounds == rounds[:, :1]).all()
    assert len(np.unique(rounds)) > 1


def test_a_model_refuses_a_bellman_loss(train):
    with pytest.raises(MexError, match="likelihood"):
        train("FrozenLake-v1", agent="ps-mb", bellman_loss="average")


def test_a_round_that_never_ends_gets_a_warning():
    agent = Agent("mex-mf", spaces.Discrete(1), spaces.Discrete(2), bellman_loss="average")
    with pytest.warns(UserWarning, match="only between episodes"):
        for _ in range(10_000):
            agent.observe(0, 0, 0.0, 0, False, False)
    assert not agent.learner.updates
