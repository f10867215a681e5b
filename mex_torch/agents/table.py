"""Agents by name. `RULE-CLASS` pairs any rule with any hypothesis class."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mex_torch.agents.defaults import by_spaces
from mex_torch.errors import MexError, unknown_name
from mex_torch.hypotheses.base import Hypothesis, Spaces
from mex_torch.hypotheses.latent.hypothesis import LatentModel, PredictiveStateModel
from mex_torch.hypotheses.model_free import q_function
from mex_torch.hypotheses.neural.hypothesis import NeuralModel
from mex_torch.hypotheses.recurrent_q import RecurrentQ
from mex_torch.hypotheses.tabular.hypothesis import TabularModel
from mex_torch.rules import RULES
from mex_torch.settings import BASELINES, Settings
from mex_torch.spaces.actions import DiscreteActions

# A subclass of `Hypothesis`, or a function that chooses one by the spaces.
HypothesisClass = Callable[[Spaces, Settings, torch.Generator], Hypothesis]


def _model(spaces: Spaces, settings: Settings, generator: torch.Generator) -> Hypothesis:
    """A table if one may suit. It hands over to networks once the data show that it does not."""
    neural = partial(NeuralModel, spaces, settings, generator)
    can_count = isinstance(spaces.actions, DiscreteActions) and not (
        spaces.observations.images or settings.encoder
    )
    if settings.model_form == "table" and not can_count:
        raise MexError("A table needs discrete actions, and no image or encoder. Drop --model-form.")
    if can_count and settings.model_form != "networks":
        return TabularModel(spaces, settings, generator, successor=neural)
    return neural()


CLASSES: dict[str, HypothesisClass] = {
    "mf": q_function,
    "mb": _model,
    "rnn": RecurrentQ,
    "pomdp": LatentModel,
    "psr": PredictiveStateModel,
}


def agent_names() -> list[str]:
    return [f"{rule}-{hypothesis_class}" for rule in RULES for hypothesis_class in CLASSES]


def check_agent_name(name: str) -> None:
    if name in BASELINES:
        raise MexError(f"{name} is a baseline to compare with. Run it with mex-torch sweep.")
    if name not in agent_names():
        raise unknown_name("agent", name, agent_names())


def check_plays_games(settings: Settings) -> None:
    if CLASSES.get(settings.agent.partition("-")[2]) is not q_function:
        raise MexError(f"{settings.agent} does not play two-player games. Use --agent mex-mf.")
    for name in "wrappers", "measure", "action_mask", "data":
        if getattr(settings, name) != Settings.model_fields[name].get_default(call_default_factory=True):
            raise MexError(f"A two-player game takes no --{name.replace('_', '-')}. Drop it.")


def settings_in_effect(settings: Settings) -> Settings:
    """With whatever only another rule needs turned off, so that the hypothesis does not build it."""
    rule, unused = RULES[settings.agent.partition("-")[0]], dict[str, float]()
    if not rule.draws:
        unused |= {"members": 1, "prior_scale": 0.0}
    if not rule.constrains:
        unused |= {"radius": 0.0}
    return settings.model_copy(update=unused)


def declarations(settings: Settings) -> type[Hypothesis]:
    """The class whose attributes say what the agent needs. A function declares nothing."""
    entry = CLASSES.get(settings.agent.partition("-")[2])
    return entry if isinstance(entry, type) and issubclass(entry, Hypothesis) else Hypothesis


def agent_defaults(settings: Settings, spaces: Spaces | None = None) -> dict[str, Any]:
    """The defaults that differ from those of `Settings` itself."""
    defaults = declarations(settings).defaults | (by_spaces(spaces) if spaces else {})
    return defaults | ({"discount": 1.0} if settings.measure == "regret" else {})
