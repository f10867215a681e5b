"""The keyword arguments that an env or a wrapper is called with."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mex_torch.errors import MexError


def prepared(kwargs: dict[str, Any], function: Callable[..., Any] | None, is_new: bool) -> dict[str, Any]:
    """A copy that the env may change. In Python the text "false" is true, so a new run refuses it.

    A stored run that has such text keeps the meaning that it was trained with.
    """
    kwargs, defaults = copy.deepcopy(kwargs), _defaults(function)
    for name, value in kwargs.items():
        if not isinstance(value, str) or isinstance(defaults.get(name), str):
            continue
        is_switch = isinstance(defaults.get(name), bool)
        if is_new and (is_switch or value.lower() in ("true", "false")):
            raise MexError(
                f"{name} is the text {value!r}, which would count as true. Write true or false unquoted."
            )
        if is_switch:
            kwargs[name] = bool(value)
    return kwargs


def _defaults(function: Callable[..., Any] | None) -> dict[str, Any]:
    with suppress(TypeError, ValueError):  # it has no signature
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}  # type: ignore[arg-type]
    return {}
