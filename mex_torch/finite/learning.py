"""The theory's loop: choose `f`, play π_exp(f, h), add to L."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
import torch

from mex_torch.envs.known import known_model
from mex_torch.errors import MexError, unknown_name
from mex_torch.exact.mdp import shows_its_state
from mex_torch.exact.model import Model, distribution, positive_number, whole_number
from mex_torch.finite import playing
from mex_torch.finite.e2d import E2D
from mex_torch.finite.hypotheses import FiniteClass
from mex_torch.finite.losses import Likelihood, Loss, Minimax, TrajectoryAverage
from mex_torch.measure.regret import Assessment, Ledger, Measurement
from mex_torch.objective import Terms
from mex_torch.rules import RULES
from mex_torch.rules.exploration import overrides
from mex_torch.settings import Settings, resolve

_SETTINGS = ("seed", "eta", "value_weight", "radius", "bellman_loss", "batch_episodes", "exploration")


@dataclass(frozen=True)
class Result:
    """What happened in each episode of `learn`."""

    chosen: np.ndarray  # [episodes]: the index of the hypothesis that played, or of E2D's estimate
    returns: np.ndarray  # [episodes]
    measured: dict[str, np.ndarray]  # the columns of regret.csv, each [episodes]
    losses: np.ndarray  # [hypotheses]: L at the end, in nats


def learn(
    hypotheses: Sequence[Any],
    env: gymnasium.Env,
    episodes: int,
    rule: str = "mex",
    *,
    prior: Any = None,
    gamma: float | None = None,
    core_actions: Any = None,
    **settings: Any,
) -> Result:
    """Play `episodes` of `env` by `rule`: "mex", "ps", "ucb", or for models "e2d".

    `hypotheses` are Q-tables, each [steps, actions, observations], or models from `mex_torch.exact`.
    `prior` has a weight for each. The settings are `seed`, `eta`, `value_weight`, `radius`, `bellman_loss`,
    `batch_episodes` and `exploration`, as for `mex_torch.train`; that may also be "core", which plays
    `core_actions`. `gamma` scales E2D's γ. The env's model must be known, for measuring regret.
    """
    whole_number("episodes", episodes)
    _check_request(hypotheses, env, rule, gamma, core_actions, settings)
    is_core = settings.get("exploration") == "core"
    resolved, known = resolve(settings | ({"exploration": "psr"} if is_core else {})), known_model(env)
    env_seed, rule_seed, action_seed = np.random.SeedSequence(resolved.seed).generate_state(3).tolist()
    lay_out = partial(
        FiniteClass, hypotheses, known.horizon, known.model.actions, len(known.model.first), known.end
    )
    e2d = E2D(lay_out, gamma or 1.0, np.random.default_rng(rule_seed)) if rule == "e2d" else None
    members = e2d.members if e2d else lay_out()
    weights = (
        np.full(members.size, 1 / members.size)
        if prior is None
        else distribution("prior", prior, members.size)
    )
    with np.errstate(divide="ignore"):
        penalties = np.zeros(members.size) if prior is None else -np.log(members.size * weights)
    loss = e2d.loss if e2d else _loss(members, resolved, weights)
    core = playing.core_actions(core_actions, hypotheses, known.horizon) if is_core else None
    by_history = members.by_history or is_core or not shows_its_state(known.model)
    ledger = Ledger(known, by_history, resolved.exploration, core)
    chooser = RULES["mex" if e2d else rule](resolved, torch.Generator().manual_seed(rule_seed))
    player = playing.Player(env, known, members, np.random.default_rng(action_seed))
    env.reset(seed=env_seed)
    predictions = cache(partial(members.predictions, layers=ledger.task.layers))
    greedy_assessment, situations = (
        cache(lambda member: ledger.assess(predictions(member))),
        members.situations(ledger.task.layers),
    )

    def decide(losses: np.ndarray, played: int) -> tuple[int, Callable[[int, int], list[int]], Assessment]:
        """The hypothesis, the actions that its policy takes at a step and a situation, and how good it is."""
        if e2d:
            member, policy = e2d.choose(losses, penalties, played)
            chances = [
                np.eye(members.actions)[each[here]] for each, here in zip(policy, situations, strict=False)
            ]
            return (
                member,
                lambda step, at: [int(policy[step][at])],
                ledger.assess(predictions(member), chances),
            )
        # The theory's η ∝ 1/√T, with no need to know T.
        values = math.sqrt(played + 1) * members.values(player.starts) / members.scale
        losses = losses + (chooser.temperature or 1) * penalties
        member = chooser.choose(Terms(torch.from_numpy(values), torch.from_numpy(losses), 1), loss.radius())
        return member, partial(members.best_actions, member), greedy_assessment(member)

    round_length = resolved.batch_episodes if resolved.bellman_loss == "average" else 1
    chosen, returns, measured = [], [], []
    for number, played in enumerate(range(0, episodes, round_length)):
        losses = loss.totals(chooser.temperature)
        if np.isinf(losses + penalties).all():
            raise MexError(f"Every hypothesis calls episode {played} or an earlier one impossible.")
        (member, best, assessment), h = decide(losses, played), number % known.horizon
        explorers = overrides(resolved.exploration, h, known.horizon, core)
        data = [player.play(best, explorers) for _ in range(min(round_length, episodes - played))]
        loss.add(data)
        for episode in data:
            chosen.append(member)
            returns.append(sum(sample.reward for sample in episode))
            measured.append(ledger.record(assessment, h))
    columns = dict(zip(Measurement._fields, np.array(measured).T, strict=True))
    return Result(np.array(chosen), np.array(returns), columns, loss.totals(chooser.temperature))


def _check_request(
    hypotheses: Sequence[Any], env: Any, rule: str, gamma: Any, core_actions: Any, settings: dict[str, Any]
) -> None:
    if rule not in (rules := [*RULES, "e2d"]):
        raise unknown_name("rule", rule, rules)
    if unknown := settings.keys() - set(_SETTINGS):
        raise unknown_name("setting", min(unknown), _SETTINGS)
    if not isinstance(env, gymnasium.Env):
        raise MexError(f"Expected a gymnasium.Env, but got {type(env).__name__}. Use gymnasium.make.")
    is_core = settings.get("exploration") == "core"
    if (rule == "e2d" or is_core) and not all(isinstance(each, Model) for each in hypotheses):
        raise MexError(f"{'Core exploration' if is_core else 'E2D'} needs models, and not Q-tables.")
    if rule == "e2d" and (others := settings.keys() - {"seed"}):
        raise MexError(
            f"E2D chooses how to explore by itself, and takes no {min(others)}. Its knob is gamma."
        )
    if gamma is not None and (rule != "e2d" or not positive_number("gamma", gamma)):
        raise MexError("gamma is for the rule e2d. Returns are not discounted here.")
    if core_actions is not None and not is_core:
        raise MexError('core_actions are for exploration="core".')


def _loss(members: FiniteClass, settings: Settings, prior: np.ndarray) -> Loss:
    if not members.has_models:
        return TrajectoryAverage(members) if settings.bellman_loss == "average" else Minimax(members, prior)
    if settings.bellman_loss == "average":
        raise MexError("A model's loss is its likelihood. Drop bellman_loss, or give Q-tables.")
    return Likelihood(members)
