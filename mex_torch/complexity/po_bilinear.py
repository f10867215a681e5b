"""PO-bilinear classes (Uehara et al., arXiv 2206.12020): policies with a short memory, and link functions.

Both are functions of the step and a window: the latest observation, after the `memory` observations and
actions before it, as in `(o, a, o′)`. Early in an episode the window is shorter.
"""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from mex_torch.complexity.bilinear import Factors, rank_of
from mex_torch.complexity.problem import by_step
from mex_torch.complexity.result import Result
from mex_torch.errors import MexError
from mex_torch.exact.limits import Budget
from mex_torch.exact.model import Model, check_model, whole_number
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.unrolled import Unrolled

Window = tuple[int, ...]
WindowPolicy = Callable[[int, Window], int]
Link = Callable[[int, Window], float]

_MOST_CALLS = 2**20
_MOST_WINDOWS = 2**14
_LARGEST_MISFIT = 1e-8


def po_bilinear_rank(
    hypotheses: Iterable[tuple[WindowPolicy, Link]], truth: Model, horizon: int | None = None, memory: int = 0
) -> Result[Factors]:
    """The rank of `E[g_h − r − g_{h+1}]`, for each member's link g and action, after each member's policy."""
    check_model(truth)
    members, length = list(hypotheses), 2 * whole_number("memory", memory, 0) + 1
    if not (
        members
        and all(isinstance(each, tuple) and len(each) == 2 and all(map(callable, each)) for each in members)
    ):
        raise MexError("The hypotheses must be one or more pairs of functions: a policy, and a link.")
    task = Unrolled(truth, truth.check_horizon(horizon), by_history=True)
    Budget("This class", _MOST_CALLS, "calls").spend(
        len(members) * (len(members) + sum(map(len, task.arrivals)))
    )
    windows: list[list[Window]] = []
    for layer in task.layers:
        ways = zip(layer.origin.tolist(), layer.action.tolist(), layer.observation.tolist(), strict=True)
        windows.append(
            [(*windows[-1][at], a, seen)[-length:] if windows else (seen,) for at, a, seen in ways]
        )
    errors, reach = [], []
    for policy, link in members:
        taken = [
            np.eye(task.actions)[[_action(policy, step, each, truth) for each in layer]]
            for step, layer in enumerate(windows)
        ]
        links = [
            *(
                np.array([link(step, each) for each in layer], np.float64)
                for step, layer in enumerate(windows)
            ),
            np.empty(0),
        ]
        errors.append(
            [
                links[step] - (each * task.backup(step, links[step + 1])).sum(axis=1)
                for step, each in enumerate(taken)
            ]
        )
        reach.append([each.sum(axis=1) for each in task.occupancy(taken)])
    return rank_of(error @ chances.T for error, chances in zip(by_step(errors), by_step(reach), strict=True))


def _action(policy: WindowPolicy, step: int, window: Window, model: Model) -> int:
    if (action := policy(step, window)) not in range(model.actions):
        raise MexError(f"A policy gave {action!r} for {window}, which is not one of {model.actions} actions.")
    return int(action)


def link_function(model: POMDP, policy: WindowPolicy, horizon: int | None = None, memory: int = 0) -> Link:
    """The g whose mean over the latest observation is the policy's value, in every hidden state.

    A revealing POMDP has one for each policy. If there is none, calling the result raises `MexError`.
    """
    if not isinstance(model, POMDP) or model.first_emission is None:
        raise MexError("A link function needs a POMDP that observes its first state.")
    steps, kept, first = (
        model.check_horizon(horizon),
        2 * whole_number("memory", memory, 0),
        model.first_emission,
    )
    windows = steps * (model.actions * model.observations) ** min(memory + 1, steps, 64)
    Budget("A link function", _MOST_WINDOWS, "windows").spend(windows)
    if any((model.emissions(step) != model.emissions(step)[0]).any() for step in range(steps - 1)):
        raise MexError("A link function needs emissions that do not depend on the action.")

    def emission(step: int) -> np.ndarray:
        return model.emissions(step - 1)[0] if step else first

    @cache
    def values(step: int, past: Window) -> np.ndarray:
        """[states], before the step's observation."""
        total = np.zeros(model.states)
        for seen in range(model.observations if step < steps else 0):
            action = _action(policy, step, (*past, seen), model)
            later = values(step + 1, (*past, seen, action)[-kept:] if kept else ())
            total += emission(step)[:, seen] * (
                model.rewards(step)[action] + model.transitions(step)[action] @ later
            )
        return total

    @cache
    def links(step: int, past: Window) -> np.ndarray:
        solution = np.linalg.lstsq(emission(step), values(step, past))[0]
        if abs(emission(step) @ solution - values(step, past)).max() > _LARGEST_MISFIT:
            raise MexError(f"The policy has no link function: the observations at step {step} hide too much.")
        return solution

    return lambda step, window: float(links(step, tuple(window[:-1]))[window[-1]])
