"""The keyword arguments that an env or a wrapper is called with."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from mex_torch.errors import MexError

_MEANS_FALSE = ("false", "no", "n", "off", "0")


def prepared(
    kwargs: dict[str, Any], function: Callable[..., Any] | None, is_new: bool, positional: Sequence[Any] = ()
) -> dict[str, Any]:
    """A copy that the env may change. In Python the text "false" is true, so a new run refuses it.

    A stored run that has such text keeps the meaning that it was trained with.
    """
    kwargs, defaults = copy.deepcopy(kwargs), _defaults(function)
    for name, value in [*kwargs.items(), ("An argument", positional)]:
        is_switch = (
            isinstance(defaults.get(name), bool) and isinstance(value, str) and value.lower() in _MEANS_FALSE
        )
        if is_new and (is_switch or (_holds_false_text(value) and not isinstance(defaults.get(name), str))):
            raise MexError(
                f"{name} is {value!r}, whose text would count as true. Write false, without quotes."
            )
        if is_switch:
            kwargs[name] = True
    return kwargs


def names(function: Callable[..., Any] | None) -> list[str]:
    return [name for name in _defaults(function) if name not in ("args", "kwargs")]


def _holds_false_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_false_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.lower() == "false"


def _defaults(function: Callable[..., Any] | None) -> dict[str, Any]:
    with suppress(TypeError, ValueError):  # it has no signature
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}  # type: ignore[arg-type]
    return {}
