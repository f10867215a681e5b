"""The theory's loop: choose `f`, play π_exp(f, h), add to L."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium
import numpy as np
import torch

from mex_torch.envs.known import KnownModel, known_model
from mex_torch.errors import MexError, unknown_name
from mex_torch.exact.mdp import shows_its_state
from mex_torch.exact.model import whole_number
from mex_torch.finite.hypotheses import FiniteClass
from mex_torch.finite.losses import Likelihood, Loss, Minimax, Sample, TrajectoryAverage
from mex_torch.measure.regret import Assessment, Ledger, Measurement
from mex_torch.objective import Terms
from mex_torch.rules import RULES
from mex_torch.rules.exploration import Exploration, is_uniform
from mex_torch.settings import Settings, resolve

_SETTINGS = ("seed", "eta", "value_weight", "radius", "bellman_loss", "batch_episodes", "exploration")


@dataclass(frozen=True)
class Result:
    """What happened in each episode of `learn`."""

    chosen: np.ndarray  # [episodes]: the index of the hypothesis that played
    returns: np.ndarray  # [episodes]
    measured: dict[str, np.ndarray]  # the columns of regret.csv, each [episodes]
    losses: np.ndarray  # [hypotheses]: L at the end, in nats


def learn(
    hypotheses: Sequence[Any], env: gymnasium.Env, episodes: int, rule: str = "mex", **settings: Any
) -> Result:
    """Play `episodes` of `env` by `rule`: "mex", "ps" or "ucb".

    `hypotheses` are Q-tables, each [steps, actions, observations], or models from `mex_torch.exact`.
    The settings are `seed`, `eta`, `value_weight`, `radius`, `bellman_loss`, `batch_episodes` and
    `exploration`, as for `mex_torch.train`. The env's own model must be known, and is only measured by.
    """
    whole_number("episodes", episodes)
    if rule not in RULES:
        raise unknown_name("rule", rule, RULES)
    if unknown := settings.keys() - set(_SETTINGS):
        raise unknown_name("setting", min(unknown), _SETTINGS)
    if not isinstance(env, gymnasium.Env):
        raise MexError(f"Expected a gymnasium.Env, but got {type(env).__name__}. Use gymnasium.make.")
    resolved, known = resolve(settings), known_model(env)
    members = FiniteClass(hypotheses, known.horizon, known.model.actions, len(known.model.first), known.end)
    loss = _loss(members, resolved)
    ledger = Ledger(known, members.by_history or not shows_its_state(known.model), resolved.exploration)
    env_seed, rule_seed, action_seed = np.random.SeedSequence(resolved.seed).generate_state(3).tolist()
    chooser = RULES[rule](resolved, torch.Generator().manual_seed(rule_seed))
    player = _Player(env, known, members, resolved.exploration, np.random.default_rng(action_seed))
    env.reset(seed=env_seed)

    @cache
    def assess(member: int) -> Assessment:
        return ledger.assess(members.predictions(member, ledger.task.layers))

    round_length = resolved.batch_episodes if resolved.bellman_loss == "average" else 1
    chosen, returns, measured = [], [], []
    for number, played in enumerate(range(0, episodes, round_length)):
        losses = loss.totals(chooser.temperature)
        if np.isinf(losses).all():
            raise MexError(f"Every hypothesis calls episode {played} or an earlier one impossible.")
        # The theory's η ∝ 1/√T, with no need to know T.
        values = math.sqrt(played + 1) * members.values(player.starts) / members.scale
        member = chooser.choose(Terms(torch.from_numpy(values), torch.from_numpy(losses), 1), loss.radius())
        h = number % known.horizon
        data = [player.play(member, h) for _ in range(min(round_length, episodes - played))]
        loss.add(data)
        for episode in data:
            chosen.append(member)
            returns.append(sum(sample.reward for sample in episode))
            measured.append(ledger.record(assess(member), h))
    columns = dict(zip(Measurement._fields, np.array(measured).T, strict=True))
    return Result(np.array(chosen), np.array(returns), columns, loss.totals(chooser.temperature))


def _loss(members: FiniteClass, settings: Settings) -> Loss:
    if not members.has_models:
        return (TrajectoryAverage if settings.bellman_loss == "average" else Minimax)(members)
    if settings.bellman_loss == "average":
        raise MexError("A model's loss is its likelihood. Drop bellman_loss, or give Q-tables.")
    return Likelihood(members)


class _Player:
    """Plays episodes in the true model."""

    def __init__(
        self,
        env: gymnasium.Env,
        known: KnownModel,
        members: FiniteClass,
        exploration: Exploration,
        rng: np.random.Generator,
    ) -> None:
        self._env, self._members, self._exploration, self._rng = env, members, exploration, rng
        self._horizon, self._end = known.horizon, known.end
        self.starts = np.zeros(len(known.model.first))  # how many episodes began with each observation
        self._number_of = {_key(known.shown(number)): number for number in range(len(self.starts))}

    def play(self, member: int, h: int) -> list[Sample]:
        members, episode = self._members, []
        situation = self._number_of[_key(self._env.reset()[0])]
        self.starts[situation] += 1
        for step in range(self._horizon):
            q = members.q[step][member, situation].tolist()
            least = -math.inf if is_uniform(self._exploration, h, step) else max(q)
            options = [action for action, value in enumerate(q) if value >= least]
            action = options[self._rng.integers(len(options)) if len(options) > 1 else 0]
            shown, reward, terminated, truncated, _ = self._env.step(action)
            observation = self._end if terminated and self._end is not None else self._number_of[_key(shown)]
            ended = terminated or truncated
            episode.append(Sample(step, situation, action, float(reward), observation, ended))
            if ended:
                break
            situation = members.situation(step + 1, situation, action, observation)
        return episode


def _key(shown: Any) -> Any:
    return shown.tobytes() if isinstance(shown, np.ndarray) else shown
