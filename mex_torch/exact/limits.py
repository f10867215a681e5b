"""Whatever can take exponential time or memory counts its cost before paying it."""

from mex_torch.errors import MexError

MAX_NUMBERS = 2**25  # in one table: 256 MiB


class TooLarge(MexError):
    """The computation would pass a stated limit."""


class Budget:
    """A limit on work, which refuses once it is spent."""

    def __init__(self, task: str, limit: int, unit: str) -> None:
        self._left = limit
        self._refusal = f"{task} needs over {limit:,} {unit}, which is the limit."

    def spend(self, amount: float) -> None:
        if amount > self._left:
            raise TooLarge(self._refusal)
        self._left -= int(amount)
