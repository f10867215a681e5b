"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 30

# What other libraries call our settings and agents. The nearest spelling would mislead: --goal, for --gamma.
_OUR_NAMES = {
    "algo": "agent",
    "buffer_size": "replay_size",
    "callback": "callbacks",
    "env_id": "env",
    "epsilon": "dither",
    "gamma": "discount",
    "gradient_steps": "updates_per_step",
    "learning_starts": "warm_up_steps",
    "lr": "learning_rate",
    "n_envs": "envs",
    "num_envs": "envs",
    "net_arch": "hidden",
    "policy_kwargs": "hidden",
    "tau": "target_rate",
    "tensorboard_log": "run_dir",
    "timesteps": "steps",
    "total_timesteps": "steps",
    "train_freq": "updates_per_step",
    "verbose": "quiet",
} | dict.fromkeys(("dqn", "sac", "td3", "mlppolicy", "cnnpolicy", "multiinputpolicy"), "mex_mf")


class MexError(Exception):
    """Bad input, or a run that cannot go on. The message names the cause and the fix."""


class BadData(MexError):
    """An observation, reward or action mask that cannot be used. Whoever got it from an env adds when."""


class BadMask(BadData):
    """An action mask that cannot be used. The run could go on without masks."""


class Diverged(MexError):
    """The weights are ruined, and must not be saved."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> MexError:
    known = sorted(known)
    ours = _OUR_NAMES.get(_plain(name).lower())
    nearest = [each for each in known if _plain(each) == ours] or get_close_matches(name, known, n=1)
    choices = f"Choose from: {', '.join(known)}." if len(known) <= _MOST_LISTED else "See --help-all."
    hint = f"Did you mean {nearest[0]!r}?" if nearest else choices
    return MexError(f"Unknown {kind} {name!r}. {hint}")


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
