"""Cutting the text of a .POMDP file into statements. `pomdp_file` gives them their meaning."""

import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mex_torch.errors import MexError
from mex_torch.settings.text import counted

_COMMENT = re.compile(r"#[^\n]*")
_DETACHED_SIGN = re.compile(r"(?<![^\s:])([-+])(\s++)(?=\.?\d)", re.ASCII)
_KEYWORD = re.compile(r"\s*+(start\s++(?:in|ex)clude|[^\s:]++)\s*+:", re.ASCII)
_FIELDS = re.compile(r"\s*+[^\s:]++(?:\s*+:\s*+[^\s:]++){0,8}+", re.ASCII)
# Words, up to the one that begins the next statement.
_BODY = re.compile(r"(?:\s*+(?!start\s++(?:in|ex)clude\s*+:)[^\s:]++(?!\s*+:))*+", re.ASCII)
_NUMBER = re.compile(r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+", re.ASCII)
_NUMBERS = re.compile(rf"(?:\s*+{_NUMBER.pattern}(?!\S))*+\s*+", re.ASCII)
_TABLES = ("T", "O", "R")
_QUOTED_LENGTH = 70


class Statement(NamedTuple):
    """One entry of a .POMDP file."""

    line: int
    keyword: str
    fields: list[str]  # the indices of a T, O or R statement
    body: str
    quote: str  # how it begins

    def fault(self, cause: str) -> MexError:
        return MexError(f"line {self.line}: {cause}, in {self.quote!r}")

    def numbers(self, count: int) -> np.ndarray:
        match = _NUMBERS.match(self.body)
        assert match is not None
        if word := self.body[match.end() :].split(maxsplit=1)[:1]:
            line = self.line + self.body.count("\n", 0, match.end())
            raise self._replace(line=line).fault(f"{word[0][:_QUOTED_LENGTH]!r} is not a number")
        values = np.fromstring(self.body, sep=" ") if match[0].strip() else np.zeros(0)
        if len(values) != count:
            raise self.fault(f"expected {counted(count, 'number')}, but found {len(values):,}")
        if not abs(values).max() < 1e100:
            raise self.fault("a number is too large")
        return values


def is_number(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None


def decode(data: bytes) -> str:
    """The text, with no comments. Those may hold any bytes."""
    return _COMMENT.sub("", io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read())


def statements(text: str) -> Iterator[Statement]:
    text = _DETACHED_SIGN.sub(r"\2\1", text)  # the space moves ahead of the sign, so lines keep their numbers
    position, line, counted = 0, 1, 0
    while head := _KEYWORD.match(text, position):
        start, position = head.start(1), head.end()
        line, counted = line + text.count("\n", counted, start), start
        keyword, fields = " ".join(head[1].split()), []
        if keyword in _TABLES and (indices := _FIELDS.match(text, position)):
            fields, position = indices[0].replace(":", " ").split(), indices.end()
        body = _BODY.match(text, position)
        assert body is not None
        position = body.end()
        quote = " ".join(text[start : min(position, start + _QUOTED_LENGTH)].split())
        # With the line breaks before it, so that a bad number's own line can be named.
        yield Statement(line, keyword, fields, "\n" * text.count("\n", start, body.start()) + body[0], quote)
    if rest := text[position:].lstrip():
        line += text.count("\n", counted, len(text) - len(rest))
        quote = rest[:_QUOTED_LENGTH].partition("\n")[0]
        raise Statement(line, "", [], "", quote).fault("expected a keyword and a colon")
