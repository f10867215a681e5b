"""mex-mb's two kinds of model: their gradients, their fit, and the optimism that V gives them."""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mex_torch import Agent
from mex_torch.agents.update import update
from mex_torch.agents.values import start_values
from mex_torch.data.tensors import map_leaves, to_tensors
from mex_torch.hypotheses.likelihood import reward_deviation
from mex_torch.hypotheses.neural.optimism import Departure
from mex_torch.hypotheses.neural.rollouts import replayed
from mex_torch.hypotheses.optional import Plans
from mex_torch.hypotheses.tabular.counts import END
from mex_torch.networks.optimiser import Adam

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:--[a-z-]+ does nothing here")


class Slippery(gymnasium.Env):
    """Three states and two actions. KERNEL's last column is the chance of the end."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
    KERNEL = np.random.default_rng(0).dirichlet(np.full(4, 3.0), size=(3, 2))
    REWARD = np.array([[0.0, 0.2], [0.5, 0.1], [1.0, 0.0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action):
        reward = self.REWARD[self.state, action]
        following = self.np_random.choice(4, p=self.KERNEL[self.state, action])
        self.state = following % 3
        return self.state, reward, following == 3, False, {}


class Drift(gymnasium.Env):
    """x′ ~ N(x/2 + a/2, 0.2²), paid x. It ends with chance 0.1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x.astype(np.float32), {}

    def step(self, action):
        reward = self.x[0]
        self.x = (self.x + action) / 2 + self.np_random.normal(0, 0.2)
        return self.x.astype(np.float32), reward, self.np_random.random() < 0.1, False, {}


def agent_with_data(env, steps, **settings):
    """An agent that has seen `steps` uniformly random steps, and has made no update."""
    given = {"replay_size": steps, "updates_per_step": 1e-9, "burst_steps": 1, "compile": False} | settings
    agent, (observation, info) = (
        Agent("mex-mb", env.observation_space, env.action_space, **given),
        env.reset(seed=0),
    )
    actions, rng = agent.spaces.actions, np.random.default_rng(0)
    for _ in range(steps):
        mask = info.get("action_mask")
        action = actions.decode(actions.sample(rng, None if mask is None else ~mask))
        following, reward, terminated, truncated, info = env.step(action)
        agent.observe(
            observation, action, reward, following, terminated, truncated, mask, info.get("action_mask")
        )
        observation, info = env.reset() if terminated or truncated else (following, info)
    return agent


def sample(agent):
    return to_tensors(next(agent.learner.hypothesis.sample(agent.learner.experience, 1)), CPU)


def latest(agent):
    return to_tensors(agent.learner.experience.batches.latest(), CPU)


def ascend(agent, updates, eta=1.0, learning_rate=1e-3):
    f = agent.learner.hypothesis
    agent.learner.experience.catch_up()
    state = agent.learner._state._replace(optimiser=Adam(f.parameters(), learning_rate, agent.settings))
    for _ in range(updates):
        update(state, sample(agent), torch.tensor(eta, dtype=torch.float64))
        for batch in f.planning_batches(agent.learner.experience, 1) if isinstance(f, Plans) else ():
            f.plan(to_tensors(batch, CPU))


def in_float64(hypothesis, batch):
    for each in (hypothesis, getattr(hypothesis, "planner", hypothesis)):
        for part in vars(each).values():
            if isinstance(part, torch.nn.Module):
                part.double()
    return map_leaves(lambda x: x.double() if x.is_floating_point() else x, batch)


@pytest.fixture
def value_and_weights(request):
    """V as a plain function of the weights, in float64, with the same random draws at each call."""
    env_id, term = request.param
    env = Slippery() if env_id == "table" else gymnasium.make(env_id)
    # Planning is run to its end, where an update only goes on from the last.
    settings = (
        {"table_sweeps": 2000, "table_tolerance": 1e-13} if env_id == "table" else {"planning_steps": 1}
    )
    agent = agent_with_data(env, 200, value_term=term, hidden=(8,), batch_size=16, **settings)
    ascend(agent, 5)
    f = agent.learner.hypothesis
    if env_id == "Pendulum-v1":  # V's gradient holds the next action still
        f.planner.actor.scale_outputs(0)
    batch = in_float64(f, sample(agent))

    def value():
        if env_id == "table":
            f.calibrate(batch)
        return f.terms(batch).value.sum()

    return value, list(getattr(f, "optimism", f).parameters())


FORMS = [
    ("table", "literal"),
    ("CartPole-v1", "literal"),
    ("CartPole-v1", "leverage"),
    ("Pendulum-v1", "literal"),
    ("Pendulum-v1", "leverage"),
]


@torch.no_grad()
def move(weights, direction, distance):
    for tensor, step in zip(weights, direction, strict=True):
        tensor.add_(step, alpha=distance)


# A table's default term holds the next states' values still, so its gradient is partial by design.
@pytest.mark.parametrize("value_and_weights", FORMS, indirect=True, ids=str)
def test_the_gradient_of_v_matches_finite_differences(value_and_weights):
    value, weights = value_and_weights
    generator = torch.Generator().manual_seed(0)
    for tensor, gradient in zip(weights, torch.autograd.grad(value(), weights), strict=True):
        assert gradient.any()  # V reaches the shift of the next state, and not just the reward
        direction = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
        move([tensor], [direction], 1e-7)
        above = value().item()
        move([tensor], [direction], -2e-7)
        slope = (above - value().item()) / 2e-7
        move([tensor], [direction], 1e-7)
        assert slope == pytest.approx((gradient * direction).sum().item(), rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("value_and_weights", [*FORMS, ("table", "leverage")], indirect=True, ids=str)
def test_a_step_on_v_alone_raises_it(value_and_weights):
    value, weights = value_and_weights
    before = value()
    move(weights, [gradient.sign() for gradient in torch.autograd.grad(before, weights)], 1e-4)
    assert value() > before


def kernel_of(agent):
    counts, batch = agent.learner.hypothesis.counts, latest(agent)
    prediction = agent.learner.hypothesis.model(batch.units.value, reward_deviation(batch.units.horizon))
    # The table numbers states as it meets them.
    true_state = {counts.find(agent.spaces.observations.encode_one(state)): state for state in range(3)} | {
        END: 3
    }
    kernel = np.zeros_like(Slippery.KERNEL)
    columns = counts["pair"], counts["next_state"], prediction.log_probability.exp()
    for pair, following, probability in zip(*(column.tolist() for column in columns), strict=True):
        kernel[true_state[pair // 2], pair % 2, true_state[following]] = probability
    return kernel


@pytest.mark.slow
def test_with_ample_data_a_table_is_the_true_kernel_and_its_optimism_has_faded():
    def fitted(steps, eta):
        agent = agent_with_data(Slippery(), steps)
        ascend(agent, 150, eta)
        return kernel_of(agent), *start_values(agent.learner, agent.spaces.observations.encode_one(0), None)

    true_values = np.zeros(3)
    for _ in range(200):
        true_values = (Slippery.REWARD + 0.99 * Slippery.KERNEL[..., :3] @ true_values).max(axis=1)

    kernel, optimistic, plain = fitted(6000, eta=1.0)
    np.testing.assert_allclose(kernel, Slippery.KERNEL, atol=0.04)
    assert optimistic == pytest.approx(true_values[0], rel=0.1)  # two standard errors
    assert optimistic == pytest.approx(plain, rel=0.015)

    bent, optimistic, plain = fitted(100, eta=1.0)
    assert optimistic > 1.1 * plain
    unbent, optimistic, plain = fitted(100, eta=math.inf)
    assert optimistic == pytest.approx(plain, rel=0.015)
    # The transitions bend too, and not only the rewards: towards staying in the game.
    assert (bent[..., 3] < unbent[..., 3] - 0.005).all()


def fitted_to_drift(steps, eta, updates=300, **settings):
    agent = agent_with_data(Drift(), steps, hidden=(32,), planning_steps=0, **settings)
    ascend(agent, updates, eta, learning_rate=5e-3)
    ascend(agent, updates // 3, eta)
    return agent


@pytest.mark.slow
def test_with_ample_data_networks_match_the_true_kernel():
    agent = fitted_to_drift(4000, math.inf)
    scale, units = agent.learner.experience.scales.observations, latest(agent).units
    x, action = torch.cartesian_prod(torch.linspace(-0.5, 0.5, 5), torch.linspace(-0.8, 0.8, 5)).T
    features = torch.from_numpy(scale.normalise(agent.spaces.observations.encode(x[:, None].numpy())))
    with torch.no_grad():
        reward, following, discount = agent.learner.hypothesis.dynamics.expected(
            features, action[:, None], units
        )
    (centre,), (deviation,) = scale.features.statistics
    assert (centre + deviation * following[:, 0].sinh() - (x + action) / 2).abs().mean() < 0.03
    assert (reward * units.value + (1 - discount) * units.centre - x).abs().mean() < 0.04
    assert (discount - 0.99 * 0.9).abs().mean() < 0.03


@pytest.mark.slow
def test_v_bends_next_states_towards_high_value_while_data_are_few():
    def shift(steps, eta):
        """Drift pays x, so higher is better."""
        agent = fitted_to_drift(steps, eta, model_outcome_optimism=0)
        batch, f = sample(agent), agent.learner.hypothesis
        with torch.no_grad():
            return f.optimism.shifted(batch, f.dynamics.typical_change, lambda state: state[:, 0])[0].mean()

    few = shift(250, eta=1.0)
    assert few > 0.02
    assert abs(shift(4000, eta=1.0)) < few / 3
    assert abs(shift(250, eta=math.inf)) < few / 10


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_v_moves_the_models_optimism_and_nothing_that_is_saved_as_the_policy(env_id):
    agent = agent_with_data(gymnasium.make(env_id), 210, hidden=(8,), batch_size=16, planning_steps=0)
    ascend(agent, 3)
    f = agent.learner.hypothesis
    weights, optimistic = [*f.parameters()], {*f.optimism.parameters()}
    gradients = torch.autograd.grad(f.terms(sample(agent)).value.sum(), weights, allow_unused=True)
    assert {
        each for each, gradient in zip(weights, gradients, strict=True) if gradient is not None
    } == optimistic


def test_the_chance_of_an_unseen_state_costs_what_the_likelihood_loses():
    departure = Departure(torch.tensor([0.0, 0.0, 0.1]), torch.tensor([0.0, 0.5, 0.0]))
    assert departure.excess_loss(torch.tensor(100.0)).tolist() == pytest.approx([0, math.log(2), 0.5])


@pytest.fixture
def stretches():
    """A barely trained model, and a batch for it to replay."""
    agent = agent_with_data(gymnasium.make("Pendulum-v1"), 210, hidden=(8,), batch_size=16, planning_steps=1)
    ascend(agent, 3)
    f = agent.learner.hypothesis
    return f.dynamics, to_tensors(next(f.planning_batches(agent.learner.experience, 1)), CPU)


def replay(model, real, change):
    """With the real actions, but for a `change` to the first."""
    actions = iter([real.action + change, *real.later.action.unbind(dim=1)])
    planner = SimpleNamespace(imagined_action=lambda *_: next(actions), plain_action=lambda *_: next(actions))
    return replayed(real, model, planner, 0.99)


def test_a_step_that_the_model_cannot_explain_is_given_no_other_action(stretches):
    model, real = stretches
    jumps = torch.arange(16) % 2 == 1
    real = real._replace(next_observation=real.next_observation + 100 * jumps[:, None])
    imagined = replay(model, real, 1)
    assert torch.equal((imagined.action == real.action)[:, 0], jumps)
    # The step back from the jump is as strange, so the return ends before it.
    rows = jumps & real.later.is_real[:, 0]
    for name in "reward", "next_observation", "discount":
        torch.testing.assert_close(
            getattr(imagined, name)[rows], getattr(real, name)[rows], atol=1e-3, rtol=0
        )


def test_a_rewards_residual_shrinks_with_the_reward_that_it_is_carried_to(stretches, monkeypatch):
    model, real = stretches
    expected = model.expected

    def huge_for_the_real_action(observation, action, units):
        return expected(observation, action, units)._replace(reward=-1e6 * (action == real.action)[:, 0])

    monkeypatch.setattr(model, "expected", huge_for_the_real_action)
    real = real._replace(reward=torch.full((16,), -1.01e6))
    assert model.instead(real, real.action).reward.tolist() == pytest.approx([-1.01e6] * 16)
    assert model.instead(real, real.action + 1).reward.abs().max() < 0.01


def test_replayed_with_the_real_actions_any_model_gives_the_real_steps(stretches):
    model, real = stretches
    whole, same = real.later.is_real.all(dim=1), replay(model, real, 0)
    rewards = torch.cat([real.reward[:, None], real.later.reward], dim=1)
    found = same.next_observation, same.reward, same.discount
    expected = (
        real.later.next_observation[:, -1],
        rewards @ 0.99 ** torch.arange(4),
        torch.full((16,), 0.99**4),
    )
    assert whole.any()
    for pair in zip(found, expected, strict=True):
        torch.testing.assert_close(*(each[whole] for each in pair), atol=1e-4, rtol=0)
    assert (replay(model, real, 1).next_observation - same.next_observation).abs().max() > 1e-3


def test_an_episodes_last_observation_does_not_set_the_unit_of_change():
    agent = agent_with_data(Drift(), 300, hidden=(4,))
    batch, model = sample(agent), agent.learner.hypothesis.dynamics
    last = (batch.discount == 0)[:, None]
    model.calibrate(batch._replace(next_observation=batch.observation + torch.where(last, 100.0, 0.5)))
    assert last.any()
    assert model.typical_change.item() == pytest.approx(0.5)
