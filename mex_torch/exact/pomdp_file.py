"""Reading Cassandra's .POMDP format, and the MDP files that share it."""

from os import PathLike
from pathlib import Path

import numpy as np

from mex_torch.errors import MexError
from mex_torch.exact.limits import MAX_NUMBERS, Budget, TooLarge
from mex_torch.exact.pomdp import POMDP, first_bad_row
from mex_torch.exact.pomdp_syntax import Statement, decode, is_number, statements
from mex_torch.exact.reward_table import Index, RewardTable

MAX_BYTES = 2**27
_MAX_SET = 2**16
_MAX_WRITES = 2**30  # a short file of wildcards could otherwise rewrite a large table for hours
_SETS = ("states", "actions", "observations")
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
_SIGNS = {"reward": 1, "rewards": 1, "cost": -1, "costs": -1}
_FILLS = ("uniform", "identity", "reset")


def read_pomdp(path: str | PathLike[str]) -> POMDP:
    """Costs are negated, rows are renormalised, and the discount is checked but not used.

    A file with no observations is an MDP: the state is observed, from the start. The last statement to
    touch an entry wins. `reset` is the start distribution, and `start: reset` is uniform.
    """
    try:
        Budget("the file", MAX_BYTES, "bytes").spend(Path(path).stat().st_size)
        reader = _Reader()
        for statement in statements(decode(Path(path).read_bytes())):
            reader.take(statement)
        return reader.finish()
    except OSError as error:
        raise MexError(f"Cannot read {path}: {error.strerror}.") from error
    except MexError as error:
        raise type(error)(f"{path}: {str(error).rstrip('.')}.") from None


class _Reader:
    """Fills in a POMDP's tables, a statement at a time."""

    def __init__(self) -> None:
        self._declared: dict[str, Statement] = {}
        self._sizes: dict[str, int] = {}
        self._names: dict[str, dict[str, int]] = {name: {} for name in _SETS}
        self._sign = 1
        self._tables: dict[str, np.ndarray] = {}
        self._writers: dict[str, np.ndarray] = {}  # for each row, the last statement to touch it
        self._start_was_used = False
        self._writes = Budget("filling the tables", _MAX_WRITES, "writes")

    def take(self, statement: Statement) -> None:
        try:
            if statement.keyword in _AXES:
                self._assign(statement)
            else:
                self._declare(statement)
        except TooLarge as error:
            raise TooLarge(str(statement.fault(str(error).rstrip(".")))) from None

    def _declare(self, statement: Statement) -> None:
        keyword, words = statement.keyword.partition(" ")[0], statement.body.split()
        if keyword == "OO":
            raise statement.fault(
                "OO, which lets an observation depend on the earlier state, is not supported"
            )
        if keyword not in (*_SETS, "discount", "values", "start"):
            raise statement.fault(f"{keyword[:40]!r} is no keyword")
        if keyword in self._declared:
            raise statement.fault(f"{keyword} was already given on line {self._declared[keyword].line}")
        if self._tables and keyword != "discount" and (keyword != "start" or self._start_was_used):
            raise statement.fault(f"{keyword} must come before the T, O and R statements")
        self._declared[keyword] = statement
        if keyword == "discount" and not 0 <= statement.numbers(1)[0] <= 1:
            raise statement.fault("the discount must be from 0 to 1")
        if keyword == "values":
            if len(words) != 1 or words[0] not in _SIGNS:
                raise statement.fault("values must be reward or cost")
            self._sign = _SIGNS[words[0]]
        if keyword in _SETS:
            self._declare_set(statement, words)

    def _declare_set(self, statement: Statement, words: list[str]) -> None:
        names = self._names[statement.keyword]
        if len(words) == 1 and _is_index(words[0]):
            size = _as_index(words[0])
        else:
            for word in words:
                if word in names:
                    raise statement.fault(f"the name {word[:40]!r} is used twice")
                if is_number(word) or word == "*":
                    raise statement.fault(f"{word[:40]!r} can be neither a count nor a name here")
                names[word] = len(names)
            size = len(names)
        if not size:
            raise statement.fault(f"there must be some {statement.keyword}")
        if size > _MAX_SET:
            raise TooLarge(f"there can be at most {_MAX_SET:,} {statement.keyword}")
        self._sizes[statement.keyword] = size
        states, actions, observations = (self._sizes.get(name, 1) for name in _SETS)
        Budget("a model of this size", MAX_NUMBERS, "probabilities").spend(
            actions * states * (states + observations)
        )

    def _allocate(self, statement: Statement | None) -> None:
        for name in ("states", "actions"):
            if name not in self._sizes:
                cause = f"{name} must be declared"
                raise statement.fault(f"{cause} first") if statement else MexError(cause)
        states, actions = self._sizes["states"], self._sizes["actions"]
        for name in "TO" if "observations" in self._sizes else "T":
            self._tables[name] = np.zeros([self._sizes[axis] for axis in _AXES[name]])
            self._writers[name] = np.full((actions, states, 1), None)
        self._rewards = RewardTable(actions, states, self._sizes.get("observations", 1))

    def _assign(self, statement: Statement) -> None:
        if not self._tables:
            self._allocate(statement)
        name, is_mdp = statement.keyword, "O" not in self._tables
        if name == "O" and is_mdp:
            raise statement.fault("observations must be declared first")
        axes = _AXES[name][:3] if is_mdp else _AXES[name]
        statement = self._without_extra_colon(statement, axes)
        fewest = len(axes) - 2
        if not fewest <= len(statement.fields) <= len(axes):
            raise statement.fault(
                f"{name} takes {fewest} to {len(axes)} indices, not {len(statement.fields)}"
            )
        index = tuple(self._index(*pair, statement) for pair in zip(statement.fields, axes, strict=False))
        values = self._values(statement, tuple(self._sizes[axis] for axis in axes[len(index) :]))
        if name != "R":
            self._writes.spend(self._tables[name][index].size + 8 * self._writers[name][index[:2]].size)
            self._tables[name][index] = values
            self._writers[name][index[:2]].fill(statement._replace(body="", fields=[]))
        elif is_mdp and values.ndim == 2:
            for state, row in enumerate(values):
                self._rewards.assign((*index, state), self._sign * row[:, None])
        else:
            self._rewards.assign(index, self._sign * (values[:, None] if is_mdp and values.ndim else values))

    def _without_extra_colon(self, statement: Statement, axes: tuple[str, ...]) -> Statement:
        """Some files put a colon before the values, so that the first looks like one more index."""
        *earlier, last = statement.fields or [""]
        is_fill = last in _FILLS and not statement.body.strip()
        if is_fill or (is_number(last) and (len(earlier) == len(axes) or not _is_index(last))):
            return statement._replace(fields=earlier, body=f"{last} {statement.body}")
        return statement

    def _index(self, word: str, axis: str, statement: Statement) -> Index:
        if word == "*":
            return slice(None)
        index = _as_index(word) if _is_index(word) else self._names[axis].get(word)
        if index is None or index >= self._sizes[axis]:
            raise statement.fault(f"{word[:40]!r} is not one of the {self._sizes[axis]:,} {axis}")
        return index

    def _values(self, statement: Statement, shape: tuple[int, ...]) -> np.ndarray:
        word, name = statement.body.strip(), statement.keyword
        if word == "uniform" and shape and name != "R":
            return np.array(1 / shape[-1])
        if word == "identity" and len(shape) == 2 and shape[0] == shape[1] and name != "R":
            return np.eye(shape[0])
        if word == "reset" and shape and name != "R":
            return self._reset_row(statement, shape[-1])
        if word in _FILLS:
            raise statement.fault(f"{word} cannot be used here")
        values = statement.numbers(int(np.prod(shape))).reshape(shape)
        if name != "R" and values.min() < 0:
            raise statement.fault(f"the chance {values.min():g} is negative")
        return values

    def _reset_row(self, statement: Statement, size: int) -> np.ndarray:
        """`reset` stands for the start distribution."""
        self._start_was_used, start = True, self._start()
        if len(start) == size:
            return start
        if np.ptp(start):
            raise statement.fault(
                f"reset gives the chances of {len(start):,} states, not {size:,} observations"
            )
        return np.array(1 / size)

    def _start(self) -> np.ndarray:
        states, statement = self._sizes["states"], self._declared.get("start")
        words = statement.body.split() if statement else []
        is_default = words == ["reset"] and "reset" not in self._names["states"]
        if statement is None or is_default or words == ["uniform"]:
            return np.full(states, 1 / states)
        self._writes.spend(64 * len(words))
        # One whole number is a state, unless it can only be the chance of the only state.
        is_state = len(words) == 1 and _is_index(words[0]) and (states > 1 or words != ["1"])
        if statement.keyword == "start" and all(map(is_number, words)) and not is_state:
            start = statement.numbers(states)
            if fault := first_bad_row(start):
                raise statement.fault(f"the start {fault[1]}")
            return start
        listed = np.zeros(states, np.bool_)
        for word in words:
            listed[self._index(word, "states", statement)] = True
        listed ^= statement.keyword == "start exclude"
        if not listed.any():
            raise statement.fault("no state is left to start in")
        return listed / listed.sum()

    def finish(self) -> POMDP:
        if not self._tables:
            self._allocate(None)
        for name, table in self._tables.items():
            if fault := first_bad_row(table):
                (action, state), how = fault
                row = f"{name}: {self._label('actions', action)} : {self._label('states', state)}"
                writer = self._writers[name][action, state, 0]
                raise (
                    writer.fault(f"the row {row} {how}")
                    if writer
                    else MexError(f"the row {row} is never set")
                )
            table /= table.sum(axis=-1, keepdims=True)
        transitions, is_mdp = self._tables["T"], "O" not in self._tables
        emissions = np.eye(self._sizes["states"]) if is_mdp else self._tables["O"]
        rewards = self._rewards.finish(transitions, np.ones((1, 1, 1)) if is_mdp else emissions)
        model = POMDP(transitions, emissions, rewards, self._start(), emissions if is_mdp else None)
        model.payoff = self._rewards
        return model

    def _label(self, axis: str, index: int) -> str:
        return list(self._names[axis])[index][:40] if self._names[axis] else str(index)


def _is_index(word: str) -> bool:
    return word.isascii() and word.isdigit()


def _as_index(word: str) -> int:
    """Python refuses to read thousands of digits, and twenty are already too many."""
    return int(word.lstrip("0")[:20] or "0")
