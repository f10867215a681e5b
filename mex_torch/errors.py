"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

# What other libraries call our settings. The nearest spelling would mislead: --goal, for --gamma.
_OUR_NAMES = {
    "algo": "agent",
    "buffer_size": "replay_size",
    "env_id": "env",
    "epsilon": "dither",
    "gamma": "discount",
    "lr": "learning_rate",
    "n_envs": "envs",
    "num_envs": "envs",
    "net_arch": "hidden",
    "timesteps": "steps",
    "total_timesteps": "steps",
}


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
    ours = _OUR_NAMES.get(_plain(name))
    nearest = [each for each in known if _plain(each) == ours] or get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return MexError(f"Unknown {kind} {name!r}. {hint}")


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
