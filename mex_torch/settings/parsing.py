"""Values as people type them, in flags and in TOML files."""

import ast
import json
import re
import tomllib
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from mex_torch.errors import MexError

MAX_NESTING = 32

_COUNT = re.compile(r"(\d+\.?\d*|\.\d+)(?:([eE]\+?\d{1,2})|\s*([kKmM]))", re.ASCII)
_SUFFIXES = {"k": 10**3, "m": 10**6}
# A point or a comma before three digits groups thousands in some countries, and starts decimals in others.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+", re.ASCII)


class _GroupedFloat(float):
    """A TOML float, such as 100.000, that would be ambiguous as a count."""


def parse_count(value: Any) -> Any:
    """Takes `1e5`, `100k` and `1.5M`. Anything else is left for pydantic to convert or refuse."""
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    text = f"{value:.3f}" if isinstance(value, _GroupedFloat) else value
    if not isinstance(text, str):
        return value
    if _GROUPED.fullmatch(text := text.strip()):
        raise ValueError(
            f"{text} is ambiguous, as a point or comma may mark thousands or decimals. "
            "Write a count as 100000, 100k or 1e5, and separate values with spaces"
        )
    if match := _COUNT.fullmatch(text):
        digits, exponent, suffix = match.groups("")
        count = Decimal(digits + exponent) * _SUFFIXES.get(suffix.lower(), 1)
        return int(count) if count == int(count) else value
    return value


def parse_kwargs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(value)
    raise ValueError("""expected a JSON object, such as '{"size": 20}'""")


def is_too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_too_deep(child, levels - 1) for child in children)


def read_toml(path: Path) -> dict[str, Any]:
    """The settings in a config or suite file."""
    too_deep = MexError(f"{path} nests lists or tables more than {MAX_NESTING} deep. Flatten them.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=_toml_float)
    except OSError as error:
        raise MexError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise MexError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise MexError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise too_deep from None
    if not values:
        raise MexError(f"{path} is empty. It should hold settings, such as: steps = 50000")
    if is_too_deep(values):
        raise too_deep
    return with_underscores(values, path)


def with_underscores(table: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """Keys may be spelled as flags are, with hyphens."""
    renamed: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in renamed:
            raise MexError(f"{path} sets {name} twice, in two spellings. Keep one.")
        renamed[name] = value
    return renamed


def _toml_float(text: str) -> float:
    return _GroupedFloat(text) if _GROUPED.fullmatch(text) else float(text)
