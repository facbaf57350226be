"""Names that stay text, whatever opens the file, and scores that keep their digits."""

import csv
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from backtrail.base.files import atomic_file


def significant(value: float, decimals: int = 2, *, spread: float = 0.0, grouping: str = "") -> str:
    """With `decimals` places, or as many more as three digits of the value and one of its `spread` need."""
    sizes = [(abs(x), digits) for x, digits in ((value, 3), (spread, 1)) if x and math.isfinite(x)]
    needed = max((digits - 1 - math.floor(math.log10(size)) for size, digits in sizes), default=0)
    if abs(value) >= 1e15 or 0 < max(abs(value), abs(spread)) < 1e-6:
        return f"{value:.3g}"
    whole, _, fraction = f"{value + 0.0:{grouping}.{min(max(decimals, needed), 9)}f}".partition(".")
    return f"{whole}.{fraction[:decimals]}{fraction[decimals:].rstrip('0')}".rstrip(".")


def for_spreadsheets(name: str) -> str:
    """A cell that starts like a formula gets a leading apostrophe, which our reader drops again."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("'", "\t", "\r")) else name


def for_markdown(text: str) -> str:
    """An underscore inside a word has no meaning, so setting names stay readable."""
    text = re.sub(r"([\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with atomic_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        csv.writer(text, lineterminator="\n").writerows(rows)
        text.detach()
