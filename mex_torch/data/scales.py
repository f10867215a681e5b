"""The units of observations, actions and values, which follow the latest data. See docs/objective.md."""

from dataclasses import asdict
from typing import Any

import numpy as np

from mex_torch.data.action_scale import ActionScale
from mex_torch.data.batch import Units
from mex_torch.data.deadline import shows_deadline
from mex_torch.data.hindsight import OWN_GOAL, Hindsight
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.data.trial import Trial, is_over
from mex_torch.data.value_scale import ExtremeScale, ReturnScale, RewardRange, discounted_returns
from mex_torch.saving import Saved
from mex_torch.settings import Settings
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

_MOST_ROWS, _MOST_BYTES = 2_048, 2**21  # of the observations that are measured at once
_MEASUREMENTS = 8  # while the data in the window are replaced
_INHERITED_VALUE_STEPS = 2_000  # that an inherited scale of values stands for
_FEWEST_STEPS = 200  # in the window
_ACTION_GLIDE_STEPS = 1_000  # at least. An untrained actor holds still, and must not narrow the range at once


class Scales(Saved):
    """They are measured now and then, and glide to what was measured, so that networks can keep up."""

    saved = (
        "observations",
        "actions",
        "extremes",
        "rewards",
        "returns",
        "trial",
        "hazard",
        "has_deadline",
        "has_inherited",
        "_followed",
        "_next_measurement",
        "_largest_reward",
    )

    def __init__(
        self,
        replay: Replay,
        hindsight: Hindsight,
        observations: Observations,
        actions: Actions,
        settings: Settings,
    ) -> None:
        self._replay, self._hindsight, self._settings = replay, hindsight, settings
        self._rows = max(64, min(_MOST_ROWS, _MOST_BYTES // observations.dtype.itemsize))
        self.observations, self.actions = ObservationScale(observations), ActionScale(actions)
        self.extremes = ExtremeScale(settings.discount)
        self.rewards, self.returns = RewardRange(), ReturnScale()
        self.hazard = 0.0  # the share of the replay's steps that terminated
        self.follows_returns = True  # otherwise the value unit is the largest return, and the centre is 0
        self.has_deadline = False
        self.has_inherited = False  # whether they began as another run's
        self.trial = Trial()
        self._followed = self._next_measurement = 0  # counts of transitions
        self._largest_reward = 0.0  # once centred

    @property
    def relabels(self) -> bool:
        return self.follows_returns and self._hindsight.is_on

    def outcomes(self, slots: np.ndarray, goals: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Rewards in value units, and discounts. Every value is less the centre, so no ranking changes.

        With `goals` for hindsight, `slots` has a row for each.
        """
        rewards, discounts = self._outcomes(slots, goals)
        if not self.follows_returns:
            return self._replay.reward.take(slots) / self.extremes.unit, discounts
        return (rewards - (1 - discounts) * self.returns.centre) / (self.returns.unit or 1.0), discounts

    def _outcomes(self, slots: np.ndarray, goals: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = self._raw_outcomes(slots, goals)
        return rewards.clip(*self._reward_limits) - self._constant, self._settings.discount * ~ended

    def _raw_outcomes(self, slots: np.ndarray, goals: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """An episode that was truncated could have gone on, unless the agent saw its deadline."""
        replay = self._replay
        rewards, ended = replay.reward.take(slots), replay.terminated.take(slots)
        if goals is not None:
            rewards, ended = self._hindsight.outcomes(slots, goals)
        return rewards, ended | replay.truncated.take(slots) if self.has_deadline else ended

    @property
    def _reward_limits(self) -> tuple[float, float]:
        return self.rewards.limits(self._settings.lone_reward_lead * self.extremes.horizon)

    @property
    def _constant(self) -> float:
        """The part of every reward that is left out, since all episodes get it equally often.

        It would be noise in the values of an agent that cannot see how many steps are left.
        """
        if not self.extremes.has_one_length or self._settings.measure != "off":
            return 0.0
        lowest, highest = self._reward_limits
        return min(max(0.0, lowest), highest)

    @property
    def units(self) -> Units:
        """As NumPy's scalars and arrays."""
        config, extremes, returns = self._settings, self.extremes, self.returns
        unit, centre, best, knee, constant = extremes.unit, 0.0, extremes.best, 1.0, 0.0
        if self.follows_returns:
            unit, centre, best = returns.unit or 1.0, returns.centre, max(returns.best, returns.centre)
            knee, constant = config.knee * (returns.spread or unit) / unit, self._constant
        lowest, highest = self._reward_limits
        ceiling = min(
            self.rewards.ceiling(config.discount, highest, constant),
            best + config.target_headroom * (returns.lead or unit),
        )
        left_out = constant and constant * (config.discount ** np.arange(extremes.longest)).sum()
        scalars: Any = np.array(
            [
                *(unit, centre + left_out, extremes.horizon, knee),
                (best - centre) / unit + config.value_headroom,
                max(-1.0, (ceiling - centre) / unit),
                min(-1.0, (lowest - constant - max(centre, (1 - config.discount) * centre)) / unit),
                # An overestimate that all states share changes no choice, unless an ending's value is fixed.
                min(1.0, self.hazard * extremes.horizon * config.hazard_caution),
            ]
        )
        return Units(*scalars, *self.actions.range)

    def follow(self, boldness: float) -> None:
        """Takes in the latest transitions. `boldness` sizes the value unit, as `ReturnScale` says."""
        replay, config = self._replay, self._settings
        steps, self._followed = min(len(replay), replay.added - self._followed), replay.added
        if not steps:
            return
        slots = replay.slots(np.arange(steps))
        self.rewards.update(*self._raw_outcomes(slots, None))
        if self.relabels:  # each step attains some goal, whose reward may never have been seen
            rewards, ended = self._raw_outcomes(slots[:, None], replay.next_state[slots])
            self.rewards.update(rewards[:, 0], ended[:, 0])
        has_news = self.observations.update(self._records(slots[:: 1 + steps // self._rows]))
        is_warming_up = replay.added - steps < config.warm_up_steps
        if self.has_inherited and is_warming_up:
            return
        rewards, discounts = self._outcomes(slots)
        largest = float(abs(rewards - (1 - discounts) * self.returns.centre).max())
        has_news |= largest > 2 * self._largest_reward
        self._largest_reward = max(self._largest_reward, largest)
        window = int(
            min(len(replay), max(config.scale_share * len(replay), _FEWEST_STEPS), config.scale_steps)
        )
        if has_news or replay.added >= self._next_measurement:
            self._measure(window, boldness)
        # Inherited scales stand for more data than the window has.
        rate, value_rate = (
            min(1.0, 2 * steps / max(window, inherited * self.has_inherited))
            for inherited in (config.scale_steps, _INHERITED_VALUE_STEPS)
        )
        self.actions.glide(min(rate, steps / _ACTION_GLIDE_STEPS))
        self.returns.glide(1.0 if is_warming_up else value_rate, boldness)
        self.observations.features.glide(1.0 if is_warming_up else rate)

    def settle(self) -> None:
        """On a whole log at once, since no network has to keep up yet."""
        if not self.has_inherited:
            self._measure(min(len(self._replay), self._settings.scale_steps), boldness=0.0)
            self.returns.glide(1.0, boldness=0.0)
            self.actions.glide(1.0)
            self.observations.features.glide(1.0)

    def fails_trial(self) -> bool:
        """True once, if an inherited policy has proved to do little better than its run's random play."""
        replay, mark = self._replay, self.trial.pass_mark
        if mark is None or not is_over(replay, self.extremes.longest, self._settings):
            return False
        slots, self.trial.pass_mark = replay.in_order()[1], None
        slots = slots if replay.optimistic[slots].all() else slots[~replay.optimistic[slots]]
        return bool(self._returns(slots)[0].mean() < mark)

    def forget(self, observations: Observations, actions: Actions) -> None:
        """All that was inherited, but for the lengths of episodes. The next `follow` reads all the data."""
        blank = Scales(self._replay, self._hindsight, observations, actions, self._settings)
        self.load_state_dict(blank.state_dict() | {"extremes": asdict(self.extremes)})
        self.trial.failed_at = self._replay.added

    def _measure(self, window: int, boldness: float) -> None:
        replay, config = self._replay, self._settings
        self._next_measurement = replay.added + 1 + window // _MEASUREMENTS
        if replay.added < config.warm_up_steps:
            self._next_measurement = min(self._next_measurement, config.warm_up_steps)
        self.hazard = float(replay.terminated[: len(replay)].mean())
        self.has_deadline = shows_deadline(replay, replay.fair_sample(self._rows // 8))
        # What optimism costs must not set the units that optimism is measured in. What it finds may.
        latest = replay.slots(np.arange(min(len(replay), 2 * window))[::-1])
        slots = latest[~replay.optimistic[latest]][-window:]
        slots = slots if 4 * len(slots) >= window else latest[-window:]
        returns, rewards = self._returns(slots)
        all_returns, all_rewards = self._returns(latest[-window:])
        self.trial.latest = float(returns.mean())
        if replay.added <= config.warm_up_steps and not (config.data or self.has_inherited):
            self.trial.at_random = self.trial.latest
        if self.relabels:
            returns, rewards = map(np.append, (returns, rewards), self._hindsight_returns(latest[-window:]))
        self.returns.measure(returns, rewards, float(max(returns.max(), all_returns.max())))
        self.returns.measure_effort(all_rewards, self.extremes.horizon)
        self.actions.measure(replay.action[slots], config.action_radius, boldness)
        sample = replay.fair_sample(self._rows, latest=max(window, len(replay) // 2))
        self.observations.measure(self._records(sample))

    def _returns(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, discounts = self._outcomes(slots)
        return discounted_returns(self._replay, slots, rewards, discounts), rewards

    def _hindsight_returns(self, latest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With where each episode ended as its goal, which is then held for ever unless that ends it."""
        replay, discount = self._replay, self._settings.discount
        _, from_last, index = np.unique(replay.episode[latest[::-1]], return_index=True, return_inverse=True)
        lasts = len(latest) - 1 - from_last
        goals = replay.next_state[latest[lasts]][index[::-1]]
        rewards, discounts = (each[:, 0] for each in self._outcomes(latest[:, None], goals))
        with_rest = rewards.copy()
        with_rest[lasts] *= 1 + discounts[lasts] * (
            1 / (1 - discount) if discount < 1 else self.extremes.longest
        )
        discounts[lasts] = 0
        return discounted_returns(replay, latest, with_rest, discounts), rewards

    def measurements(self) -> dict[str, float]:
        if not self.follows_returns:
            return {}
        radii = self.actions.range[1]
        return {
            "units/centre": self.returns.centre,
            "units/spread": self.returns.spread,
            **({"units/inherited": float(self.has_inherited)} if self._settings.init else {}),
            "units/deadline": float(self.has_deadline),
            **({"units/action_radius": float(radii.mean())} if len(radii) else {}),
        }

    def _records(self, slots: np.ndarray) -> np.ndarray:
        """Every second one has a goal that was achieved, if networks are shown such."""
        rows = self._replay.state[slots]
        if not self.relabels:
            return self._replay.observations.take(rows)
        return self._hindsight.records(rows[:, None], np.where(np.arange(len(rows)) % 2, OWN_GOAL, rows))

    def inherit(self, state: State) -> None:
        """From another run's `state_dict`."""
        units = ("observations", "actions", "extremes", "rewards", "returns", "trial")
        self.load_state_dict(self.state_dict() | {name: state[name] for name in units})
        self.has_inherited = True
        if not self._settings.data and self.extremes.discount == self._settings.discount:
            self.trial.begin()
        self.extremes.discount = self._settings.discount
