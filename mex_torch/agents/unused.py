"""Settings that were given, but do nothing for this agent or env."""

import warnings
from collections.abc import Collection
from typing import Any

from mex_torch.agents import naming
from mex_torch.agents.learner import Learner
from mex_torch.hypotheses.base import Hypothesis
from mex_torch.hypotheses.optional import HandsOver
from mex_torch.rules import RULES
from mex_torch.settings import Settings

Reasons = dict[str, str]  # by setting


def warn_of_unused(settings: Settings, given: Collection[str], unused: Reasons) -> None:
    """A warning and not an error, since a sweep gives the same settings to every agent and env."""
    for name, reason in unused.items():
        if name in given and not naming.is_default(settings, name):
            warnings.warn(f"--{name.replace('_', '-')} does nothing here: {reason}.", stacklevel=2)


def unused_by_agent(learner: Learner) -> Reasons:
    """A class that a user adds may read any setting."""
    f, unused = learner.hypothesis, Reasons()
    if type(f).__module__.startswith("mex_torch."):
        classes = [each for each in _subclasses(Hypothesis) if each.__module__.startswith("mex_torch.")]
        others = {name for each in classes for name in each.own_settings} - set(f.own_settings)
        unused |= dict.fromkeys(sorted(others), "it is for another hypothesis class")
    for name, rule in RULES.items():
        if not isinstance(learner.rule, rule):
            unused |= dict.fromkeys(rule.own_settings, f"it is for the rule {name}")
    may_hand_over = isinstance(f, HandsOver)
    if learner.settings.compile is True and not (learner.is_pure or may_hand_over):
        unused["compile"] = "this agent's update cannot be compiled"
    if f.needs_finite_spaces:
        unused["encoder"] = "this class tells observations apart exactly"
    if learner.settings.bellman_loss != "average":
        unused["batch_episodes"] = "it is for --bellman-loss average"
    return unused


def unused_by_evaluation(settings: Settings, time_limit: int | None) -> Reasons:
    if settings.eval_episodes == 0:
        return dict.fromkeys(("eval_every", "eval_max_steps"), "evaluation is off")
    reason = f"the env has a time limit of {time_limit} steps, which --horizon changes"
    return {"eval_max_steps": reason} if time_limit else {}


def _subclasses(kind: type[Any]) -> list[type[Hypothesis]]:
    return [found for each in kind.__subclasses__() for found in (each, *_subclasses(each))]
