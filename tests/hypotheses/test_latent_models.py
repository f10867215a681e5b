"""The V and L of mex-pomdp and mex-psr, against the exact tools."""

import itertools

import numpy as np
import pytest
import torch
from brute_force import random_pomdp

from mex_torch import load_agent
from mex_torch.data.replay import Transition
from mex_torch.envs.tasks.pomdps import Tiger
from mex_torch.exact import solve
from mex_torch.hypotheses.latent.alphabet import MAX_REWARDS, Alphabet
from mex_torch.hypotheses.latent.belief_planning import Process, plan, reachable_points
from mex_torch.hypotheses.latent.operators import (
    LatentStates,
    Outline,
    SignedOperators,
    Trajectories,
    negative_log_likelihood,
    operators_of,
    visits,
)
from mex_torch.hypotheses.latent.population import Population
from mex_torch.networks.optimiser import Adam
from mex_torch.settings import Settings

MEMBERS = Settings().latent_members
FORMS = [LatentStates, SignedOperators]


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def process_of(model):
    first = torch.tensor(model.first[model.first.any(axis=1)])
    starts = first / first.sum(dim=1, keepdim=True)
    operators = torch.tensor(model.successors(0, np.eye(model.states))).permute(1, 2, 0, 3)
    allowed = torch.ones(model.observations, model.actions, dtype=torch.bool)
    padding = model.observations - len(first)
    return Process(
        torch.cat([starts, starts[:1].expand(padding, -1)])[None],
        torch.nn.functional.pad(first.sum(dim=1), (0, padding)),
        operators[None],
        torch.tensor(model.rewards(0))[None],
        allowed,
    )


def planned(process, horizon, points=1000):
    return plan(process, reachable_points(process, horizon, points, generator()))


@pytest.mark.parametrize("horizon", [1, 2, 4])
@pytest.mark.parametrize("seed", [0, 2, 4, 6])
def test_planning_is_exact_while_the_points_suffice(seed, horizon):
    model = random_pomdp(seed)
    assert planned(process_of(model), horizon).value.item() == pytest.approx(solve(model, horizon).value)


@pytest.mark.parametrize("seed", [0, 2, 4, 6])
def test_with_few_points_it_is_a_close_lower_bound(seed):
    model = random_pomdp(seed)
    process = Process(*(part.float() if part.is_floating_point() else part for part in process_of(model)))
    assert -1e-5 < solve(model, 7).value - planned(process, 7, points=16).value.item() < 0.05


def test_equal_beliefs_take_one_point():
    process = process_of(Tiger().model)
    process = Process(*(part.float() if part.is_floating_point() else part for part in process))
    assert planned(process, 6, points=24).value.item() == pytest.approx(
        solve(Tiger().model, 6).value, abs=1e-3
    )


def test_a_forbidden_action_is_never_counted_however_few_the_points():
    size = 12  # a state shows itself, allows one action, and would pay for any other
    shown = torch.eye(size)[:, None].expand(size, size, size) / size
    process = Process(
        torch.eye(size)[None],
        torch.full((size,), 1 / size),
        shown.expand(1, size, -1, -1, -1),
        1 - torch.eye(size)[None],
        torch.eye(size, dtype=torch.bool),
    )
    assert planned(process, 4, points=4).value.item() == 0
    assert planned(process._replace(allowed=torch.ones(size, size) > 0), 4, points=4).value.item() > 3


@pytest.mark.parametrize(("chance", "is_possible"), [(1.0, True), (3.0, False)])
def test_a_value_that_only_negative_chances_could_give_is_flagged(chance, is_possible):
    operators = torch.tensor([[[chance, 0], [chance, 0]], [[0, 1 - chance], [0, 1 - chance]]])
    rewards, allowed = torch.tensor([[[1.0, 0]]]), torch.ones(2, 1, dtype=torch.bool)
    process = Process(torch.eye(2)[None], torch.tensor([1.0, 0]), operators[None, None], rewards, allowed)
    assert planned(process, 4).is_possible.item() == is_possible


def new_model(form, size, symbols, members=8):
    model = form(members, size, 2, symbols)
    for member in range(members):
        model.initialise(member, size, Outline(3, symbols, 2), generator(member))
    return model


@pytest.mark.parametrize("form", FORMS)
def test_the_chances_of_all_trajectories_add_up_to_one(form):
    model = new_model(form, 4, 3)
    if form is SignedOperators:
        torch.nn.init.normal_(model.deviation, 0, 0.1, generator())
    kernel = model(3, 2)
    assert (operators_of(kernel).min() < 0) == (form is SignedOperators)
    assert operators_of(kernel).sum(dim=(2, 4)).detach().numpy() == pytest.approx(1, abs=1e-5)

    outcomes = torch.tensor(list(itertools.product(range(3), range(3), range(2), range(2)))).T
    ones = torch.ones(36, dtype=torch.long)
    data = Trajectories(
        0 * ones, torch.stack([ones, *outcomes[:2]]), torch.stack([ones, 0 * ones]), outcomes[2:]
    )
    total = (-negative_log_likelihood(kernel, data).sum(dim=1)).exp().sum(dim=1)
    # A PSR's loss also charges for any chance below zero.
    assert total.max().item() == pytest.approx(1, abs=1e-4)
    assert total.min() > (0.9999 if form is LatentStates else 0.2)


def test_a_psr_with_no_deviation_has_its_pomdps_likelihood():
    draws = torch.randint(2, (3, 6, 10), generator=generator())
    data = Trajectories(draws[0, 0], 1 + draws[0], draws[1, 1:], draws[2, 1:])
    positive, signed = (negative_log_likelihood(new_model(form, 5, 3)(3, 2), data) for form in FORMS)
    torch.testing.assert_close(positive, signed, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_only_signed_operators_can_learn_a_process_that_needs_them():
    """A rotation sets the chance that a run of ones goes on. Three states hold that only with signs."""
    steps = 8
    chances = torch.tensor([0.6 * (1 + 0.3 * np.cos(1.8 * n)) / 1.3 for n in range(steps + 1)])
    chances = (chances[1:] / chances[:-1] * 0.55).float()
    # The nth column stops after n ones, and the last never does.
    stops = torch.arange(steps)[:, None] - torch.arange(steps + 1)
    weight = torch.cat([torch.ones(1), chances.cumprod(0)]) * torch.cat([1 - chances, torch.ones(1)])
    zeros = torch.zeros(steps + 1, steps + 1, dtype=torch.long)
    symbol = torch.cat([zeros[:1] + 1, 1 + (stops >= 0)])
    data, scored = Trajectories(zeros[0], symbol, zeros[1:], zeros[1:]), weight * (stops <= 0)

    def excess_loss(form):
        model = new_model(form, 3, 3, members=16)
        optimiser = Adam(model.parameters(), 1e-3, Settings())
        for _ in range(600):
            losses = (negative_log_likelihood(model(3, 1), data) * scored).sum(dim=(1, 2))
            optimiser.ascend(-losses.sum())
        return (losses.min() + (weight * weight.log()).sum()).item()

    assert excess_loss(SignedOperators) < excess_loss(LatentStates) / 5


def test_visits_are_the_posterior_counts_over_all_paths_of_states():
    kernel = new_model(LatentStates, 3, 3, members=1)(3, 2)
    start, reward, transition, emission = (part[0].detach() for part in kernel[:4])
    symbols, actions, rewards = [1, 2, 1], [0, 1], [1, 0]
    counts = torch.zeros(2, 3)
    for path in itertools.product(range(3), repeat=3):
        chance = start[0, symbols[0], path[0]]
        for step, action in enumerate(actions):
            here, there = path[step : step + 2]
            chance = chance * reward[action, here, rewards[step]] * transition[action, here, there]
            chance = chance * emission[action, there, symbols[step + 1]]
        counts[actions, path[:2]] += chance
    data = Trajectories(
        torch.tensor([0]), *(torch.tensor(each)[:, None] for each in (symbols, actions, rewards))
    )
    torch.testing.assert_close(visits(kernel, data, torch.ones(2, 1))[0], 2 * counts / counts.sum())


@pytest.mark.parametrize(("eta", "size"), [(0.5, 2.0), (float("inf"), 0.0)])
def test_the_bonus_settles_at_the_size_that_maximises_the_objective(train, eta, size):
    run = train("mex/Tiger-v0", agent="mex-pomdp", steps=800, eta=eta, latent_members=2, latent_states=3)
    assert load_agent(run.run_dir).learner.hypothesis.optimism().item() == pytest.approx(size, rel=0.15)


def test_the_worst_member_is_started_again_once_it_has_had_time():
    population, outline = Population(LatentStates(MEMBERS, 8, 2, 3), 5.0, generator()), Outline(3, 3, 2)
    population.start(outline)
    population.losses = 1000.0 * torch.arange(MEMBERS).roll(2)
    before = population.model.transition.detach().clone()
    for age, replaced in [(100, []), (300, [1])]:
        population.ages.fill_(age)
        population.replace_worst(age, outline)
        has_changed = (population.model.transition != before).flatten(1).any(dim=1)
        assert has_changed.nonzero()[:, 0].tolist() == replaced
    assert torch.equal(population.average.transition, population.model.transition)


def test_rewards_beyond_the_list_are_rounded_without_bias():
    alphabet, record = Alphabet(1, 1), np.zeros(1, [("features", np.float32, (1,))])
    rewards = np.random.default_rng(0).normal(size=50)
    for reward in rewards:
        alphabet.add(Transition(record, np.array(0), reward, record, False, False, None, None), True)
    listed, unit = alphabet.rewards(horizon=10**6)
    assert len(listed) == MAX_REWARDS
    numbers = alphabet.reward_numbers(np.tile(rewards, (4000, 1)), generator())
    assert unit * listed[numbers].mean(dim=0).numpy() == pytest.approx(rewards, abs=0.04)
