"""Agents by name. `RULE-CLASS` pairs any rule with any hypothesis class."""

from functools import partial

import torch
from gymnasium import Space

from mex_torch.agents.agent import Agent, HypothesisClass
from mex_torch.data.memory import fitting_in_memory
from mex_torch.envs.actions import DiscreteActions, actions_of
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError, unknown_name
from mex_torch.hypotheses.base import Hypothesis, Spaces
from mex_torch.hypotheses.continuous_q import ContinuousQ
from mex_torch.hypotheses.discrete_q import DiscreteQ
from mex_torch.hypotheses.latent.hypothesis import LatentModel
from mex_torch.hypotheses.latent.operators import LatentStates, SignedOperators
from mex_torch.hypotheses.neural_model import NeuralModel
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.hypotheses.recurrent_q import RecurrentQ
from mex_torch.hypotheses.tabular_model import TabularModel
from mex_torch.rules import RULES
from mex_torch.settings import BASELINES, Settings


def _model_free(spaces: Spaces, settings: Settings, generator: torch.Generator) -> QFunction:
    form = DiscreteQ if isinstance(spaces.actions, DiscreteActions) else ContinuousQ
    return form(spaces.features, spaces.actions.size, settings, generator)


def _refuse_what_needs_q(settings: Settings) -> None:
    if settings.bellman_loss == "average":
        raise MexError("A model's loss is its likelihood. Use --agent mex-mf, or drop --bellman-loss.")
    if settings.value_term == "authors":
        raise MexError("The authors' value term is for Q-networks. Use --agent mex-mf, or drop --value-term.")


def _model_based(spaces: Spaces, settings: Settings, generator: torch.Generator) -> Hypothesis:
    _refuse_what_needs_q(settings)

    def neural() -> Hypothesis:
        return NeuralModel(spaces, settings, generator, planner=_model_free(spaces, settings, generator))

    if isinstance(spaces.actions, DiscreteActions) and not spaces.observations.images:
        return TabularModel(spaces, settings, generator, successor=neural)
    return neural()


def _recurrent(spaces: Spaces, settings: Settings, generator: torch.Generator) -> Hypothesis:
    return RecurrentQ(
        spaces, settings, generator, partial(_model_free, settings=settings, generator=generator)
    )


def _latent(
    spaces: Spaces, settings: Settings, generator: torch.Generator, form: type[LatentStates]
) -> Hypothesis:
    _refuse_what_needs_q(settings)
    return LatentModel(spaces, settings, generator, form)


CLASSES: dict[str, HypothesisClass] = {
    "mf": _model_free,
    "mb": _model_based,
    "rnn": _recurrent,
    "pomdp": partial(_latent, form=LatentStates),
    "psr": partial(_latent, form=SignedOperators),
}


def agent_names() -> list[str]:
    return [f"{rule}-{hypothesis_class}" for rule in RULES for hypothesis_class in CLASSES]


def check_agent_name(name: str) -> None:
    if name in BASELINES:
        raise MexError(f"{name} is a baseline to compare with. Run it with mex-torch sweep.")
    if name not in agent_names():
        raise unknown_name("agent", name, agent_names())


def build_agent(
    observation_space: Space,
    action_space: Space,
    settings: Settings,
    seed: int,
    time_limit: int | None = None,
) -> Agent:
    """An agent is built from spaces, never from an env, so it has no route to the true model."""
    check_agent_name(settings.agent)
    _check_device(settings.device)
    observations, actions = Observations.of(observation_space), actions_of(action_space)
    rule, _, hypothesis_class = settings.agent.partition("-")
    settings = settings.with_defaults(settings.agent_defaults(bool(observations.images)))
    with fitting_in_memory():
        return Agent(
            observations, actions, CLASSES[hypothesis_class], RULES[rule], settings, seed, time_limit
        )


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    # What torch raises depends on the backend, and on how torch was built.
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise MexError(f"Device {device!r} is not available ({reason}). Use --device cpu.") from error
