"""Calling an env, and checking that it answers as Gymnasium's API says."""

import re
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium

from mex_torch.envs.randomness import seed_spaces
from mex_torch.errors import BadData, BadMask, MexError
from mex_torch.spaces.outcomes import checked_reward

_LARGEST_FIGURE = 1e38  # TensorBoard keeps float32

_BAD_RESET = "The env's reset must return (observation, info). The old Gym API's gave only the observation."
_BAD_STEP = (
    "The env's step must return five values: (observation, reward, terminated, truncated, info). "
    "The old Gym API's gave four."
)
_BAD_ARGUMENT = "The env's reset takes no `{}`. Define it as reset(self, *, seed=None, options=None)."

# How a wrong result fails on its way through Gymnasium's wrappers.
_WRONG_RESULT = re.compile(r"values to unpack \(expected [25]|cannot unpack")


def reset(env: gymnasium.Env, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
    if seed is not None:
        seed_spaces(env, seed)
    result = _call_naming_api_errors(_BAD_RESET, env.reset, seed=seed)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise MexError(_BAD_RESET)
    return result[0], result[1] or {}


def step(env: gymnasium.Env, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    result = _call_naming_api_errors(_BAD_STEP, env.step, action)
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise MexError(_BAD_STEP)
    observation, reward, terminated, truncated, info = result
    return observation, checked_reward(reward), bool(terminated), bool(truncated), info or {}


def blame_env(error: BadData, when: str) -> MexError:
    way_out = ", or use --action-mask ignore" if isinstance(error, BadMask) else ""
    return MexError(f"{when}, the env's {error}. Fix the env{way_out}.")


def traceback_modules(error: BaseException) -> list[str]:
    """The modules that `error` passed through, outermost first."""
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def _call_naming_api_errors(wrong_result: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except (TypeError, ValueError) as error:
        # The same words from inside an env are that env's bug, and keep their traceback.
        from_a_caller = traceback_modules(error)[-1].startswith(
            (__name__, "gymnasium.core", "gymnasium.wrappers")
        )
        if from_a_caller and _WRONG_RESULT.search(str(error)):
            raise MexError(wrong_result) from error
        if from_a_caller and (lacking := re.search("argument '(seed|options)'", str(error))):
            raise MexError(_BAD_ARGUMENT.format(lacking[1])) from error
        raise


def numbers_in(info: dict[str, Any]) -> dict[str, Any]:
    """Its entries that are one finite number or boolean, as Python's own."""
    scalars = ((key, value) for key, value in info.items() if getattr(value, "shape", ()) == ())
    plain = {
        key: value.item() if hasattr(value, "item") else value for key, value in scalars if type(key) is str
    }
    return {
        key: value
        for key, value in plain.items()
        if type(value) in (bool, int, float) and abs(value) < _LARGEST_FIGURE
    }
