"""Checking the settings that a user gave, with messages that name the fault."""

import re
from typing import Any

from pydantic import ValidationError

from mex_torch.errors import MexError, unknown_name
from mex_torch.settings.fields import RUNNING, Settings
from mex_torch.settings.parsing import is_too_deep
from mex_torch.settings.retired import refuse_retired

_LONGEST_QUOTE = 200

# A resumed run may change these: none of them alters what has been learned so far, or how.
# The replay refuses a size that would have.
_FREE_ON_RESUME = frozenset({"steps", "replay_size", *RUNNING})


def resolve(values: dict[str, Any]) -> Settings:
    """Check `values` and fill in the defaults."""
    refuse_retired(values)
    for name in values:
        if name not in Settings.model_fields:
            raise unknown_name("setting", name, Settings.model_fields)
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        # A setting that takes a number or a word has an error for each.
        messages = [each["msg"] for each in error.errors() if each["loc"][0] == first["loc"][0]]
        reasons = dict.fromkeys(
            each.removeprefix("Value error, ").partition(", unable")[0] for each in messages
        )
        reason = (
            ", or ".join(reasons).replace("or Input should be", "or").replace("Input should", "it should")
        )
        is_list = isinstance(first["input"], str) and re.fullmatch(r"[\w.+-]+(,[\w.+-]*)+", first["input"])
        hint = (
            " Write decimals with a point, and separate values with spaces."
            if is_list and "ambiguous" not in reason
            else ""
        )
        quoted = "" if is_too_deep(first["input"]) else f" {first['input']!r}"[:_LONGEST_QUOTE]
        raise MexError(f"Bad value{quoted} for {first['loc'][0]}: {reason}.{hint}") from None


def check_same_run(stored: Settings, settings: Settings, fix: str) -> None:
    # A program may have imported the module that registers the env, where the command line must name it.
    ids = {each.env.rpartition(":")[2] for each in (stored, settings)}
    is_same_env = len(ids) == 1 and not ids.isdisjoint((stored.env, settings.env))
    for name, value in settings:
        if (
            name not in _FREE_ON_RESUME
            and not (name == "env" and is_same_env)
            and value != getattr(stored, name)
        ):
            raise MexError(
                f"A resumed run cannot change {name} from {getattr(stored, name)!r} to {value!r}. {fix}"
            )
