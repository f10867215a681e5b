"""What an observation was, if the env has written the next one over it by the time of `observe`."""

from collections.abc import Iterable
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from mex_torch import storage
from mex_torch.errors import MexError
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations

_MASK = -1  # it counts as one more part of an observation


class Shown(NamedTuple):
    """An observation and its mask: copies of what they held, and the caller's own objects."""

    record: np.ndarray
    forbidden: np.ndarray | None
    observation: Any = None
    mask: Any = None


class _Trail(NamedTuple):
    """What a stream's last step has left."""

    following: Shown
    has_ended: bool
    is_trusted: bool  # whether its episode began in a reused object, which `act` was not shown


class ReusedArrays:
    """Keeps what each stream was last shown. Its objects are compared by where they are, never changed."""

    def __init__(self, observations: Observations, actions: Actions) -> None:
        self._observations, self._actions = observations, actions
        self._acted: dict[int, tuple[Shown, Any]] = {}  # by stream, with the encoded action if it is known
        self._trails: dict[int, _Trail] = {}
        self._overwritten: set[int] = set()  # the parts that a step is known to write over

    def __copy__(self) -> "ReusedArrays":
        twin = ReusedArrays(self._observations, self._actions)
        twin._acted, twin._trails, twin._overwritten = {**self._acted}, {**self._trails}, {*self._overwritten}
        return twin

    def note_action(self, stream: int, shown: Shown, action: np.ndarray) -> None:
        self._acted[stream] = shown, action

    def before_step(self, stream: int, given: Shown, action: Any, following: Shown, ends: bool) -> Shown:
        """`given`, as it was before the step. A mask that has not been written over is left unread."""
        if not (acted := self._acted.get(stream)):
            return self._without_act(stream, given, following, ends)
        shown, chosen = acted
        if given.mask is None and shown.record.tobytes() == given.record.tobytes():
            return shown
        stale = self._shared(given, shown)
        # If `act` was given a copy, only the action shows that it was for this step.
        if stale or chosen is None or np.allclose(chosen, self._actions.encode(action), atol=1e-5):
            stale |= self._shared(given, following)
        elif shown.record.tobytes() != given.record.tobytes():
            return self._without_act(stream, given, following, ends)
        before = self._restored(given, shown, stale)
        is_same = before.mask is None and before.record.tobytes() == shown.record.tobytes()
        return shown if is_same else before

    def _without_act(self, stream: int, given: Shown, following: Shown, ends: bool) -> Shown:
        """Within an episode the last step shows what it was. At the start, nothing does."""
        trail = self._trails.get(stream)
        stale = self._shared(given, trail.following) if trail else set()
        reused = self._shared(given, following)
        has_changed = trail and self._differing(trail.following, following, reused & stale)
        if trail and not trail.has_ended:
            if trail.is_trusted and has_changed:
                raise _unknown()
            return self._restored(given, trail.following, stale)
        # A reset may be what has changed it, but with one step to an episode no later step can tell.
        if (has_changed and ends) or reused & self._overwritten:
            raise _unknown()
        return given

    def note_step(self, stream: int, given: Shown, before: Shown, following: Shown, ends: bool) -> None:
        acted, trail = self._acted.pop(stream, None), self._trails.get(stream)
        reused = self._shared(given, following)
        self._overwritten |= self._differing(before, following, reused)
        is_trusted = trail.is_trusted if trail and not trail.has_ended else bool(reused) and not acted
        self._trails[stream] = _Trail(following, ends, is_trusted)

    def _shared(self, first: Shown, second: Shown) -> set[int]:
        parts = {
            index
            for index, part in enumerate(self._observations.parts)
            if _is_one_object(first.observation, second.observation, part["path"])
        }
        key = self._observations.mask_key if first.mask is not None else None
        is_in_one_dict = (
            key and first.observation is second.observation and first.mask is first.observation[key]
        )
        return parts | {_MASK} if is_in_one_dict or _is_one_object(first.mask, second.mask, []) else parts

    def _values(self, shown: Shown, part: int) -> Any:
        if part == _MASK:
            return shown.forbidden
        field, place = self._observations.places[part]
        return shown.record[field][0, place]

    def _differing(self, first: Shown, second: Shown, parts: Iterable[int]) -> set[int]:
        pairs = ((part, self._values(first, part), self._values(second, part)) for part in parts)
        return {part for part, one, other in pairs if not np.array_equal(one, other)}

    def _restored(self, given: Shown, source: Shown, parts: set[int]) -> Shown:
        if parts - {_MASK}:
            given = given._replace(
                record=np.frombuffer(bytearray(given.record.tobytes()), given.record.dtype)
            )
            for part in parts - {_MASK}:
                self._values(given, part)[:] = self._values(source, part)
        return given._replace(forbidden=source.forbidden, mask=None) if _MASK in parts else given

    def state_dict(self) -> dict[int, Any]:
        """By stream: what `act` was shown, if that step is yet to be observed."""
        return {
            stream: [
                storage.bytes_as_tensor(shown.record.tobytes()),
                None if shown.forbidden is None else torch.tensor(shown.forbidden),
            ]
            for stream, (shown, _) in self._acted.items()
        }

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        for stream, (stored, forbidden) in state.items():
            record = np.frombuffer(bytearray(stored.numpy()), self._observations.dtype)
            self._acted[stream] = Shown(record, None if forbidden is None else forbidden.numpy().copy()), None


def _is_one_object(first: Any, second: Any, path: list[str | int]) -> bool:
    """Whether writing to what `path` leads to in one would change it in the other."""
    if first is None or second is None or isinstance(first, Number | np.generic):
        return False
    if first is second and not isinstance(first, tuple):
        return True
    if path:
        try:
            return _is_one_object(first[path[0]], second[path[0]], path[1:])
        except (LookupError, TypeError):  # the caller has emptied what it gave earlier
            return False
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return any(_is_one_object(*pair, []) for pair in zip(first, second, strict=False))
    if isinstance(first, dict) and isinstance(second, dict):
        return any(_is_one_object(first, second, [key]) for key in first)
    if type(first) is type(second) is np.ndarray and not np.may_share_memory(first, second):
        return False  # the commonest case, quickly
    return _address(first) == _address(second)


def _address(value: Any) -> int:
    """Two views, such as rows of a vector env's batch, are the same if they begin at the same place."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return int(value.ctypes.data) if isinstance(value, np.ndarray) else id(value)


def _unknown() -> MexError:
    return MexError(
        "The env writes over its observation or mask, and act was not shown this episode's first, so what "
        "that was is lost. Copy each one before you step the env, as with copy.deepcopy(observation)."
    )
