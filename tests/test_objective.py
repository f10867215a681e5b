"""The objective's maximiser, and each value term, against answers worked by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import leaves

from mex_torch import Agent
from mex_torch.agents.values import start_values
from mex_torch.data.batch import Batch, Later, Units
from mex_torch.data.tensors import to_tensors
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms, objective
from mex_torch.settings import Settings


def bandit_batch(actions, rewards, leverage, data_size=None, unit=1.0, horizon=1.0):
    """All the data of a one-state problem whose episodes last one step."""
    size, one = len(actions), torch.tensor(1.0)
    state = torch.ones(size, 1)
    return Batch(
        observation=state,
        action=torch.tensor(actions),
        reward=torch.tensor(rewards),
        next_observation=state,
        discount=torch.zeros(size),
        terminated=torch.ones(size, dtype=torch.bool),
        leverage=torch.tensor(leverage).expand(size, -1),
        slot=torch.arange(size),
        is_logged=torch.zeros(size),
        units=Units(unit * one, 0 * one, horizon * one, one, 3 * one, 1e6 * one, -one, one, *[None] * 3),
        data_size=(data_size or size) * one,
        pairs=one,
        optimism_discount=one,
        trust=one,
        start_observation=state[:1],
    )


def maximiser(batch, **settings):
    """The values that ascent ends at, as [f, Q] × actions."""
    settings = Settings(**settings, members=1, prior_scale=0)
    hypothesis = DiscreteQ(1, batch.leverage.shape[1], settings, torch.Generator().manual_seed(0))
    for learning_rate in (3e-3, 1e-4):
        optimiser = Adam(hypothesis.parameters(), learning_rate, settings)
        for _ in range(300):
            optimiser.ascend(objective(hypothesis.terms(batch), settings.eta).sum())
    return [each[0].tolist() for each in hypothesis._by_action(batch.observation[:1], None, batch.units)]


@pytest.mark.parametrize("eta", [0.1, 1.0, math.inf])
@pytest.mark.parametrize("copies", [1, 4])
def test_optimism_about_a_mean_is_one_over_two_eta_n(eta, copies):
    data = torch.tensor([0.0, 0.3, 0.9] * copies)
    f = torch.nn.Parameter(torch.zeros(1))
    optimiser = Adam([f], 0.01, Settings())
    for _ in range(600):
        terms = Terms(value=f, mean_loss=(f - data).square().mean(0, keepdim=True), data_size=len(data))
        optimiser.ascend(objective(terms, eta).sum())
    assert f.item() == pytest.approx(0.4 + 1 / (2 * eta * len(data)), abs=2e-3)


@pytest.mark.parametrize("eta", [0.25, 1.0, math.inf])
def test_leverage_term_reaches_its_tabular_fixed_point(eta):
    batch = bandit_batch([0, 0, 0, 1], [0.0, 0.3, 0.9, 0.5], [1 / 3, 1 / 1])
    optimistic, plain = maximiser(batch, eta=eta)

    def widened(values, share):
        return [max(values) - (max(values) - value) / (1 - share) for value in values]

    # f − target = n(s)·u(s,a) / (8·η·H·n(s,a)), and then gaps widen.
    raised = [0.4 + 4 / (8 * eta * 9), 0.5 + 4 / (8 * eta)]
    assert optimistic == pytest.approx(widened(raised, 0.3 if eta < math.inf else 0.7), abs=0.01)
    assert plain == pytest.approx(widened([0.4, 0.5], 0.7), abs=0.01)


@pytest.mark.parametrize(("value_term", "raises_both"), [("leverage", True), ("literal", False)])
def test_only_the_leverage_term_raises_every_untried_action(value_term, raises_both):
    """The literal term reaches only the action that happens to be greedy."""
    batch = bandit_batch([0, 0], [1.0, 1.0], [1 / 2, 100.0, 100.0])
    optimistic, plain = np.array(maximiser(batch, value_term=value_term))[:, 1:]
    assert (optimistic - plain >= Settings().value_headroom).all() == raises_both
    assert maximiser(batch, eta=math.inf)[0][1:] == plain.tolist()


def test_values_above_the_bound_get_no_gradient():
    batch = bandit_batch([0], [0.0], [0.5, 2.0], data_size=40, horizon=5.0)
    q = torch.tensor([[[1.0, 3.5]]], requires_grad=True)
    value = bellman.leverage_value(q, batch.leverage, batch)
    assert value.item() == pytest.approx(40 / (4 * 5) * (0.5 * 1.0 + 2.0 * 3.0))
    assert torch.autograd.grad(value, q)[0].flatten().tolist() == pytest.approx([1.0, 0.0])


def test_authors_term_is_theirs_in_the_envs_reward_units():
    batch = bandit_batch([0], [0.0], [1.0, 1.0], data_size=7, unit=10.0)
    q = torch.tensor([[[0.1, 0.3]]])
    in_reward_units = 0.005 * (3 - math.log(math.exp(1) + math.exp(3)))
    value = bellman.authors_value(q.amax(dim=-1), q, batch)
    assert value.item() == pytest.approx(7 * in_reward_units / 10**2, rel=1e-5)


def test_adam_matches_torch_even_on_strided_gradients():
    start, goal = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    optimiser, reference = Adam([ours], 0.1, Settings()), torch.optim.Adam([theirs], 0.1, betas=(0.9, 0.99))
    for _ in range(20):
        optimiser.ascend(-(ours.T.contiguous() - goal.T.contiguous()).square().sum())
        reference.zero_grad()
        (theirs - goal).square().sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_adam_moves_only_the_rows_of_an_embedding_that_are_in_use():
    sparse, dense = (torch.nn.Parameter(torch.ones(4, 2)) for _ in range(2))
    for table, is_sparse in [(sparse, True), (dense, False)]:
        optimiser = Adam([table], 0.1, Settings())
        for rows in [0, 1, 1], [1, 2]:
            optimiser.ascend(torch.nn.functional.embedding(torch.tensor(rows), table, sparse=is_sparse).sum())
    torch.testing.assert_close(sparse[1:], dense[1:])
    assert sparse[0, 0].item() == pytest.approx(1.1) and dense[0, 0] > 1.15


@pytest.mark.parametrize("name", ["mex-mf", "mex-mb", "mex-rnn", "mex-pomdp"])
@pytest.mark.parametrize("observations", [spaces.Discrete(3), spaces.Discrete(2000)])
def test_terms_have_no_side_effects(name, observations):
    if name == "mex-pomdp":
        observations = spaces.Discrete(4)
    agent = Agent(name, observations, spaces.Discrete(2), warm_up_steps=20, replay_size=50, hidden=[8])
    for step in range(30):
        agent.observe(step % 3, step % 2, step, (step + 1) % 3, step % 6 == 5, False)
    learner = agent.learner
    sample = next(learner.hypothesis.sample(learner.experience, 1))
    batch = learner._perception.encode(to_tensors(sample, torch.device("cpu")))
    before = copy.deepcopy(agent.state_dict())
    first, second = learner.hypothesis.terms(batch), learner.hypothesis.terms(batch)
    assert torch.equal(objective(first, 1), objective(second, 1))
    assert leaves(agent.state_dict()) == leaves(before)


@pytest.mark.parametrize(
    "rewards", [[1.0] * 99 + [-5e4], [3e5] * 4, [1e-3, 3e-3]], ids=["gamble", "huge", "tiny"]
)
def test_q_settles_at_the_mean_however_far_that_is_from_the_median(rewards):
    batch = bandit_batch([0] * len(rewards), rewards, [1.0])
    assert maximiser(batch, eta=math.inf)[1][0] == pytest.approx(
        sum(rewards) / len(rewards), rel=0.02, abs=1e-4
    )


def test_a_return_stops_before_the_first_action_that_is_off_policy():
    is_on_policy = torch.tensor([[True, True], [True, False], [False, True], [True, True]])
    is_real = torch.tensor([[True, True]] * 3 + [[True, False]])
    later = Later(None, torch.tensor([[10.0, 100.0]] * 4), None, torch.full((4, 2), 0.5), is_real, None)
    batch = bandit_batch([0] * 4, [1.0] * 4, [1.0])._replace(discount=torch.full((4,), 0.5), later=later)
    reward, discount, last = (each.tolist() for each in bellman.multi_step(batch, is_on_policy))
    assert (reward, discount, last) == ([31, 6, 1, 6], [0.125, 0.25, 0.5, 0.25], [2, 1, 0, 1])


@pytest.mark.parametrize(("gap", "returns"), [(0, [11, 1, 1]), (0.05, [11, 11, 1])])
def test_a_return_may_run_on_past_an_action_that_nearly_ties_with_the_best(gap, returns):
    """The later actions are the best, one that is 0.04 behind it, and one that is 0.06 behind."""
    plain = {"eta": math.inf, "gap_widening": 0, "members": 1, "prior_scale": 0, "advantage_power": 0}
    q = DiscreteQ(1, 3, Settings(trace_shortfall=gap, **plain), torch.Generator())
    with torch.no_grad():
        q.online.layers()[-1][1].copy_(torch.tensor([0, -0.04, -0.06, 0]))
    ones = torch.ones(3, 1)
    later = Later(torch.arange(3)[:, None], 10 * ones, ones[..., None], 0 * ones, ones > 0, None)
    batch = bandit_batch([0] * 3, [1.0] * 3, [1.0] * 3)._replace(discount=torch.ones(3), later=later)
    assert q._fit(batch).surprise.tolist() == returns


@pytest.mark.parametrize("name", ["mex-mf", "mex-rnn", "ucb-mf"])
@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
def test_on_the_same_data_optimism_changes_nothing_in_the_saved_policy(name, actions):
    def policy_and_optimism(eta):
        agent = Agent(
            name, spaces.Box(0, 1, (2,)), actions, eta=eta, warm_up_steps=20, hidden=[8], batch_size=16
        )
        rng = np.random.default_rng(0)
        actions.seed(0)
        for step in range(60):
            agent.observe(rng.random(2), actions.sample(), rng.random(), rng.random(2), step % 3 == 0, False)
        values = start_values(agent.learner, agent.spaces.observations.encode_one([0.5, 0.5]), None)
        return leaves(agent.policy().state_dict()), values.optimistic - values.plain

    (bold, optimism), (timid, none) = policy_and_optimism(0.01), policy_and_optimism(math.inf)
    assert bold == timid
    assert optimism > none == 0


@pytest.mark.parametrize("terminated", [False, True])
def test_optimism_is_carried_back_over_a_deadline_but_not_over_an_ending(terminated):
    """Q's discount is 0 in both, and D's target network says 1 everywhere."""
    batch = bandit_batch([0, 1], [0.0, 0.0], [0.0, 0.0])._replace(terminated=torch.tensor([terminated] * 2))
    f = DiscreteQ(1, 2, Settings(members=1, prior_scale=0, discount=0.9), torch.Generator())
    f.optimism_target.scale_outputs(0)
    f.optimism_target.layers()[-1][1].fill_(1)
    assert f._optimism_target(batch, f._fit(batch))[0].tolist() == pytest.approx([0.9 * (not terminated)] * 2)
