"""The units of observations, actions and values, which follow the latest data. See docs/objective.md."""

from dataclasses import asdict
from typing import Any

import numpy as np

from mex_torch.data.action_scale import ActionScale
from mex_torch.data.batch import Units
from mex_torch.data.deadline import shows_deadline
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.data.value_scale import ExtremeScale, ReturnScale, RewardRange, discounted_returns
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings
from mex_torch.storage import State

_MOST_ROWS, _MOST_BYTES = 2_048, 2**21  # of the observations that are measured at once
_MEASUREMENTS = 8  # while the data in the window are replaced
_FEWEST_STEPS = 200  # in the window
_ACTION_GLIDE_STEPS = 1_000  # at least. An untrained actor holds still, and must not narrow the range at once


class Scales:
    """They are measured now and then, and glide to what was measured, so that networks can keep up."""

    def __init__(
        self, replay: Replay, observations: Observations, actions: Actions, settings: Settings
    ) -> None:
        self._replay, self._settings = replay, settings
        self._rows = max(64, min(_MOST_ROWS, _MOST_BYTES // observations.dtype.itemsize))
        self.observations, self.actions = ObservationScale(observations), ActionScale(actions)
        self.extremes = ExtremeScale(settings.discount)
        self.rewards, self.returns = RewardRange(), ReturnScale()
        self.hazard = 0.0  # the share of the replay's steps that terminated
        self.follows_returns = True  # otherwise the value unit is the largest return, and the centre is 0
        self.has_deadline = False
        self.has_inherited = False  # whether they began as another run's
        self._followed = self._next_measurement = 0  # counts of transitions
        self._largest_reward = 0.0  # once centred

    def ended(self, slots: np.ndarray) -> np.ndarray:
        """An episode that was truncated could have gone on, unless the agent saw its deadline."""
        terminated = self._replay.terminated.take(slots)
        return terminated | self._replay.truncated.take(slots) if self.has_deadline else terminated

    def outcomes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards in value units, and discounts. Every value is less the centre, so no ranking changes."""
        rewards, discounts = self._outcomes(slots)
        if not self.follows_returns:
            return self._replay.reward.take(slots) / self.extremes.unit, discounts
        return (rewards - (1 - discounts) * self.returns.centre) / (self.returns.unit or 1.0), discounts

    def _outcomes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards = self._replay.reward.take(slots).clip(*self._reward_limits) - self._constant
        return rewards, self._settings.discount * ~self.ended(slots)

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
        self.rewards.update(replay.reward[slots], self.ended(slots))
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
        rate = min(1.0, 2 * steps / (config.scale_steps if self.has_inherited else window))
        self.actions.glide(min(rate, steps / _ACTION_GLIDE_STEPS))
        rate = 1.0 if is_warming_up else rate
        self.returns.glide(rate, boldness)
        self.observations.features.glide(rate)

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
        self.returns.measure(returns, rewards, float(max(returns.max(), all_returns.max())))
        self.returns.measure_effort(all_rewards, self.extremes.horizon)
        self.actions.measure(replay.action[slots], config.action_radius, boldness)
        sample = replay.fair_sample(self._rows, latest=max(window, len(replay) // 2))
        self.observations.measure(self._records(sample))

    def _returns(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, discounts = self._outcomes(slots)
        return discounted_returns(self._replay, slots, rewards, discounts), rewards

    def measurements(self) -> dict[str, float]:
        if not self.follows_returns:
            return {}
        radii = self.actions.range[1]
        return {
            "units/centre": self.returns.centre,
            "units/spread": self.returns.spread,
            "units/deadline": float(self.has_deadline),
            **({"units/action_radius": float(radii.mean())} if len(radii) else {}),
        }

    def _records(self, slots: np.ndarray) -> np.ndarray:
        return self._replay.observations.take(self._replay.state[slots])

    def state_dict(self) -> State:
        return {
            "observations": self.observations.state_dict(),
            "actions": self.actions.state_dict(),
            **{name: asdict(getattr(self, name)) for name in ("extremes", "rewards", "returns")},
            "hazard": self.hazard,
            "has_deadline": self.has_deadline,
            "has_inherited": self.has_inherited,
            "followed": self._followed,
            "next_measurement": self._next_measurement,
            "largest_reward": self._largest_reward,
        }

    def load_state_dict(self, state: State) -> None:
        self._load_units(state)
        self.has_deadline, self.has_inherited = state["has_deadline"], state["has_inherited"]
        self._followed, self._next_measurement = state["followed"], state["next_measurement"]
        self._largest_reward, self.hazard = state["largest_reward"], state["hazard"]

    def inherit(self, state: State) -> None:
        """From another run's `state_dict`."""
        self._load_units(state)
        self.has_inherited = True

    def _load_units(self, state: State) -> None:
        self.observations.load_state_dict(state["observations"])
        self.actions.load_state_dict(state["actions"])
        self.extremes = ExtremeScale(**state["extremes"] | {"discount": self._settings.discount})
        self.rewards, self.returns = RewardRange(**state["rewards"]), ReturnScale(**state["returns"])
