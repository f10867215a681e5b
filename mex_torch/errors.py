"""Errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class MexError(Exception):
    """Bad input, or a run that cannot go on. The message names the cause and the fix."""


class BadData(MexError):
    """An observation, reward or action mask that cannot be used. Whoever got it from an env adds when."""


class BadMask(BadData):
    """The run could go on without it."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> MexError:
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return MexError(f"Unknown {kind} {name!r}. {hint}")
