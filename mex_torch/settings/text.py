"""Settings and names as text: for people, for sorting, and for file names."""

import hashlib
import re
from typing import Any

_LONGEST_FILE_NAME = 100


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(as_text, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def figure(number: float, digits: int = 5) -> str:
    """To that many significant digits, but with no exponent for a merely large number."""
    return f"{number:.0f}" if 10 ** (digits - 1) <= abs(number) < 1e15 else f"{number:.{digits}g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(name: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def sort_key(name: str) -> list[str | float]:
    """Numbers go by their size, so that size=5 comes before size=10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?|inf\b)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def file_name(name: str) -> str:
    """Safe on any system, and never a path. Where it drops something of `name`, a hash stands for that."""
    plain = re.sub("[/:]", "-", name.replace(" ", "_"))
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "-", plain)[:_LONGEST_FILE_NAME].strip(".-")
    return safe if safe == plain != "" else f"{safe}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
