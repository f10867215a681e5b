"""`mex-torch inspect`: what can be said exactly about an env with a known model."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from mex_torch.envs.known import time_limit
from mex_torch.envs.make import make_env
from mex_torch.envs.sampled import SampledEnv
from mex_torch.errors import MexError
from mex_torch.exact import POMDP, TooLarge, solve, structure
from mex_torch.exact.psr import psr_rank
from mex_torch.exact.regularity import regular_alpha
from mex_torch.settings import Settings

_LONGEST_REVEALING = 4


def inspect(settings: Settings) -> dict[str, Any]:
    """A figure is None where it does not apply or is too costly. `skipped` says which, and why."""
    with closing(make_env(settings.env, settings, settings.seed)) as env:
        core = env.unwrapped
    if not isinstance(core, SampledEnv):
        raise MexError(
            f"{settings.env} has no known model. Give a .POMDP file, or a POMDP such as mex/Tiger-v0."
        )
    model, horizon = core.model, time_limit(env) or core.horizon
    figures: dict[str, Any] = {
        "actions": model.actions,
        "observations": model.observations,
        "horizon": horizon,
    }
    skipped = {}

    def add(names: list[str], compute: Callable[..., Any], needs_states: bool = False) -> None:
        try:
            if needs_states and not isinstance(model, POMDP):
                raise MexError("A PSR has no hidden states.")
            result = compute(model, horizon)
            figures.update(zip(names, result if len(names) > 1 else [result], strict=True))
        except MexError as error:
            figures.update(dict.fromkeys(names))
            skipped.update(dict.fromkeys(names, str(error)))

    add(["states"], lambda model, _: model.states, needs_states=True)
    add(["optimal_value"], lambda model, horizon: solve(model, horizon).value)
    add(["psr_rank"], lambda model, _: psr_rank(model, rewards=False))
    add(["psr_rank_with_rewards"], lambda model, _: psr_rank(model, rewards=True))
    add(["psr_rank_at_horizon"], structure.rank_at_horizon)
    add(["revealing_alpha"], structure.revealing_alpha, needs_states=True)
    add(["revealing_steps", "revealing_alpha_at_steps"], _fewest_revealing_steps, needs_states=True)
    add(["decodable", "decodable_steps"], _decodability, needs_states=True)
    add(["regular_alpha"], regular_alpha)
    return figures | {"skipped": skipped}


def _fewest_revealing_steps(model: POMDP, horizon: int) -> tuple[int, float]:
    longest = min(horizon, _LONGEST_REVEALING)
    for length in range(1, longest + 1):
        if alpha := structure.revealing_alpha(model, horizon, length):
            return length, alpha
    raise TooLarge(f"It is not revealing within {longest} steps.")


def _decodability(model: POMDP, horizon: int) -> tuple[bool, int | None]:
    length = structure.decoding_length(model, horizon)
    return length is not None, length


def as_text(figures: dict[str, Any]) -> str:
    lines = []
    for name, value in figures.items():
        if name != "skipped":
            shown = f"{value:.8g}" if isinstance(value, float) else str(value).lower()
            lines.append(f"{name:26}{figures['skipped'].get(name, shown)}")
    return "\n".join(lines)
