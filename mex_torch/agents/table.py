"""Agents by name. `RULE-CLASS` pairs any rule with any hypothesis class."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import Space

from mex_torch.agents.agent import Agent
from mex_torch.envs.spaces import Actions, DiscreteActions, Observations, actions_of
from mex_torch.errors import MexError, unknown_name
from mex_torch.hypotheses.base import Hypothesis
from mex_torch.hypotheses.continuous_q import ContinuousQ
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.rules.maximize import Maximize
from mex_torch.settings import Settings


def _model_free(
    features: int, actions: Actions, settings: Settings, generator: torch.Generator
) -> Hypothesis:
    form = DiscreteQ if isinstance(actions, DiscreteActions) else ContinuousQ
    return form(features, actions.size, settings, generator)


RULES = {"mex": Maximize}
CLASSES: dict[str, Callable[[int, Actions, Settings, torch.Generator], Hypothesis]] = {"mf": _model_free}


def build_agent(observation_space: Space, action_space: Space, settings: Settings, seed: int) -> Agent:
    """An agent is built from spaces, never from an env, so it has no route to the true model."""
    rule_name, _, class_name = settings.agent.partition("-")
    if rule_name not in RULES or class_name not in CLASSES:
        raise unknown_name("agent", settings.agent, (f"{rule}-{name}" for rule in RULES for name in CLASSES))
    _check_device(settings.device)
    observations, actions = Observations.of(observation_space), actions_of(action_space)
    generator = torch.Generator().manual_seed(seed)
    hypothesis = CLASSES[class_name](observations.size, actions, settings, generator)
    rule = RULES[rule_name](hypothesis.parameters(), settings)
    return Agent(observations, actions, hypothesis, rule, settings, np.random.default_rng(seed), generator)


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    # What torch raises depends on the backend, and on how torch was built.
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise MexError(f"Device {device!r} is not available ({reason}). Use --device cpu.") from error
