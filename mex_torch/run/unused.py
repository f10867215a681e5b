"""Settings that were given, but do nothing for this agent or env."""

import warnings
from collections.abc import Collection, Iterator

import gymnasium

from mex_torch import naming
from mex_torch.envs.known import time_limit
from mex_torch.settings import Settings


def warn_of_unused(settings: Settings, given: Collection[str], env: gymnasium.Env) -> None:
    """It is no error, since a sweep gives the same settings to every agent and env."""
    for name, reason in _unused(settings, env):
        if name in given and not naming.is_default(settings, name):
            warnings.warn(f"--{name.replace('_', '-')} does nothing here: {reason}.", stacklevel=2)
    for name in ("horizon", "max_episode_steps"):
        if "horizon" in given and settings.horizon not in (
            "auto",
            settings.env_kwargs.get(name, settings.horizon),
        ):
            warnings.warn(f"--horizon takes the place of {name} in --env-kwargs.", stacklevel=2)


def _unused(settings: Settings, env: gymnasium.Env) -> Iterator[tuple[str, str]]:
    rule, _, hypothesis_class = settings.agent.partition("-")
    for name, (kind, users) in _USERS.items():
        if (rule if kind == "rule" else hypothesis_class) in _KNOWN[kind] - users:
            yield name, f"it is for the {kind} {' or '.join(sorted(users))}"
    if settings.bellman_loss != "average":
        yield "batch_episodes", "it is for --bellman-loss average"
    if settings.eval_episodes == 0:
        yield from ((name, "evaluation is off") for name in ("eval_every", "eval_max_steps"))
    elif limit := time_limit(env):
        yield "eval_max_steps", f"the env has a time limit of {limit:,} steps, which --horizon changes"


# A class that a user adds may read any setting.
_KNOWN = {"rule": {"mex", "ps", "ucb"}, "class": {"mf", "mb", "rnn", "pomdp", "psr"}}
_USERS = {
    "value_weight": ("rule", {"ps"}),
    "members": ("rule", {"ps"}),
    "prior_scale": ("rule", {"ps"}),
    "radius": ("rule", {"ucb"}),
    "planning_steps": ("class", {"mb"}),
    "sequence_length": ("class", {"rnn", "pomdp", "psr"}),
    "latent_states": ("class", {"pomdp", "psr"}),
}
