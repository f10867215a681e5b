"""Wrappers that make any env partially observable, or give an agent some memory of it."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from mex_torch.envs.sampled import SampledEnv
from mex_torch.errors import MexError
from mex_torch.exact import POMDP, PSR, to_psr
from mex_torch.exact.model import Model, whole_number

_LONGEST_HISTORY = 256


class HideFeatures(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """Drops `features`: keys of a Dict, positions in a Tuple, or indices into a flattened array."""

    def __init__(self, env: gymnasium.Env, features: Sequence[int | str]) -> None:
        RecordConstructorArgs.__init__(self, features=features)
        super().__init__(env)
        space = env.observation_space
        if isinstance(space, spaces.Dict):
            known: Sequence[Any] = list(space.keys())
        elif isinstance(space, spaces.Tuple):
            known = range(len(space))
        elif isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
            known = range(int(np.prod(space.shape)))
        else:
            raise MexError(f"HideFeatures needs a space with parts, not {space}.")
        if np.ndim(features) != 1 or any(feature not in known for feature in features):
            raise MexError(f"HideFeatures needs a list of features from {known}, not {features!r}.")
        kept = self._kept = [feature for feature in known if feature not in features]
        if not kept:
            raise MexError("HideFeatures would leave nothing to see.")
        if isinstance(space, spaces.Dict):
            self.observation_space = spaces.Dict([(key, space[key]) for key in kept])
        elif isinstance(space, spaces.Tuple):
            self.observation_space = spaces.Tuple([space[position] for position in kept])
        elif isinstance(space, spaces.Box):
            self.observation_space = _box(space.low.flat[kept], space.high.flat[kept], space)
        elif isinstance(space, spaces.MultiDiscrete):
            self.observation_space = _categories(space.nvec.flat[kept], space.start.flat[kept])
        else:
            self.observation_space = spaces.MultiBinary(len(kept))

    def observation(self, observation: Any) -> Any:
        if isinstance(self.observation_space, spaces.Dict):
            return {key: observation[key] for key in self._kept}
        if isinstance(self.observation_space, spaces.Tuple):
            return tuple(observation[position] for position in self._kept)
        return np.ravel(observation)[self._kept]


class AddNoise(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """A Box gets Gaussian noise of deviation `amount`, within its bounds. A category or a bit is drawn
    afresh, uniformly, with probability `amount`."""

    def __init__(self, env: gymnasium.Env, amount: float = 0.1) -> None:
        RecordConstructorArgs.__init__(self, amount=amount)
        super().__init__(env)
        if not (isinstance(amount, int | float) and 0 <= amount < np.inf):
            raise MexError(f"AddNoise needs a finite amount of at least 0, not {amount!r}.")
        _with_blank(env.observation_space)  # refuses the same spaces
        self._amount = amount

    def observation(self, observation: Any) -> Any:
        return self._noisy(observation, self.observation_space)

    def _noisy(self, value: Any, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._noisy(value[key], part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self._noisy, value, space))
        if isinstance(space, spaces.Box):
            noisy = np.clip(
                value + self.np_random.normal(0, self._amount, space.shape), space.low, space.high
            )
            return np.asarray(noisy if np.dtype(space.dtype).kind == "f" else noisy.round(), space.dtype)
        counts = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        fresh = self.np_random.integers(space.n if counts is None else counts, size=space.shape)
        is_redrawn = self.np_random.random(space.shape) < self._amount
        return np.where(is_redrawn, fresh + getattr(space, "start", 0), value).astype(space.dtype)[()]


class Flicker(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """With `probability`, the observation is blank: zeros, or a new last category."""

    def __init__(self, env: gymnasium.Env, probability: float = 0.5) -> None:
        RecordConstructorArgs.__init__(self, probability=probability)
        super().__init__(env)
        if not (isinstance(probability, int | float) and 0 <= probability <= 1):
            raise MexError(f"Flicker needs a probability from 0 to 1, not {probability!r}.")
        self._probability = probability
        self.observation_space, self._blank = _with_blank(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(self._blank) if self.np_random.random() < self._probability else observation


class ShowHistory(gymnasium.Wrapper, RecordConstructorArgs):
    """A Tuple of the latest `length` observations and the actions between them, oldest first.
    What came before the episode is blank, as in `Flicker`."""

    def __init__(self, env: gymnasium.Env, length: int = 4) -> None:
        RecordConstructorArgs.__init__(self, length=length)
        super().__init__(env)
        earlier = [_with_blank(env.observation_space), _with_blank(env.action_space)]
        if whole_number("ShowHistory's length", length) > _LONGEST_HISTORY:
            raise MexError(f"ShowHistory's length can be at most {_LONGEST_HISTORY}, not {length}.")
        earlier *= length - 1
        self.observation_space = spaces.Tuple([*(space for space, _ in earlier), env.observation_space])
        self._blanks = [blank for _, blank in earlier]
        self._history: deque[Any] = deque(maxlen=len(earlier) + 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add(*self._blanks, observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._add(action, observation), reward, terminated, truncated, info

    def _add(self, *items: Any) -> tuple[Any, ...]:
        self._history.extend(copy.deepcopy(items))  # an env may reuse its array
        return copy.deepcopy(tuple(self._history))


class _ShowState(gymnasium.Wrapper, RecordConstructorArgs):
    """Observes the env's true state."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        core, name = env.unwrapped, type(self).__name__
        layer = env
        while isinstance(layer, gymnasium.Wrapper) and not isinstance(layer, _CHANGES_WHAT_IS_SEEN):
            layer = layer.env
        is_unchanged = layer is core and env.observation_space == core.observation_space
        if not (is_unchanged and isinstance(core, SampledEnv)):
            raise MexError(f"{name} needs a known model: a mex/ POMDP or PSR, with its own observations.")
        self._model, limits = self._filter_of(core.model)
        sizes = [len(self._model.normaliser(step)) for step in range((self._model.steps or 0) + 1)]
        self._size = max(sizes)
        self.observation_space = spaces.Box(*limits, (self._size,), np.float64)

    def _filter_of(self, model: Model) -> tuple[Model, tuple[float, float]]:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._step = 0
        return self._show(self._model.first[observation]), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        outcomes = self._model.successors(self._step, self._state[None], slice(action, action + 1))[0, 0]
        self._step += 1
        return self._show(outcomes[observation]), reward, terminated, truncated, info

    def _show(self, scaled: np.ndarray) -> np.ndarray:
        self._state: np.ndarray = scaled / (scaled @ self._model.normaliser(self._step))
        return np.pad(self._state, (0, self._size - len(scaled)))


class ShowBelief(_ShowState):
    """For an env with a known POMDP: the probability of each hidden state."""

    def _filter_of(self, model: Model) -> tuple[Model, tuple[float, float]]:
        if not isinstance(model, POMDP):
            raise MexError("A PSR has no hidden state to hold a belief about. Use ShowPredictiveState.")
        return model, (0, 1)


class ShowPredictiveState(_ShowState):
    """For an env with a known POMDP or PSR: the predictions of `to_psr`'s core tests, or a PSR's own state.
    Where the size differs by step, it is padded with zeros."""

    def _filter_of(self, model: Model) -> tuple[Model, tuple[float, float]]:
        return model if isinstance(model, PSR) else to_psr(model), (-np.inf, np.inf)


_CHANGES_WHAT_IS_SEEN = (gymnasium.ObservationWrapper, gymnasium.ActionWrapper)


def _with_blank(space: gymnasium.Space) -> tuple[gymnasium.Space, Any]:
    """`space`, widened to hold a value that stands for nothing; and that value."""
    if isinstance(space, spaces.Dict):
        parts = {key: _with_blank(part) for key, part in space.items()}
        blank = {key: value for key, (_, value) in parts.items()}
        return spaces.Dict([(key, part) for key, (part, _) in parts.items()]), blank
    if isinstance(space, spaces.Tuple):
        widened, blanks = zip(*map(_with_blank, space), strict=True)
        return spaces.Tuple(widened), blanks
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n + 1, start=space.start), int(space.start + space.n)
    if isinstance(space, spaces.MultiDiscrete):
        counts = space.nvec.astype(np.int64)
        return _categories(counts + 1, space.start), space.start + counts
    if isinstance(space, spaces.Box):
        zeros = np.zeros_like(space.low)
        return _box(np.minimum(space.low, zeros), np.maximum(space.high, zeros), space), zeros
    if isinstance(space, spaces.MultiBinary):
        return space, np.zeros(space.shape, np.int8)
    raise MexError(f"This wrapper does not support a {type(space).__name__} space.")


def _box(low: Any, high: Any, like: Any) -> spaces.Box:
    return spaces.Box(np.asarray(low), np.asarray(high), dtype=like.dtype)


def _categories(counts: Any, starts: Any) -> spaces.MultiDiscrete:
    return spaces.MultiDiscrete(counts, start=starts)
