"""Names that stay text, whatever opens the file, and scores that keep their digits."""

import csv
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from backtrail.base.files import atomic_file

_LATEX = {mark: "\\" + mark for mark in "#$%&_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "–": "--", "−": "$-$"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "…": r"\ldots{}"}
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
)
_LATEX |= {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", _GREEK.split())}


def places_for(value: float, usual: int, spread: float = 0.0) -> int | None:
    """The `usual` decimal places, or as many more as three digits of the value and one of its `spread` need.

    None if the value is better written with an exponent.
    """
    spread = spread if math.isfinite(spread) and spread > 1e-9 * abs(value) else 0.0  # less is rounding error
    if not math.isfinite(value) or abs(value) >= 1e15 or 0 < max(abs(value), spread) < 1e-6:
        return None
    size = max(abs(value), spread / 10)
    needed = [digits - 1 - math.floor(math.log10(x)) for x, digits in ((size, 3), (spread, 1)) if x]
    fraction = "" if spread else f"{value:.{max([usual, *needed])}f}".partition(".")[2].rstrip("0")
    return max([usual, *needed]) if spread else max(usual, len(fraction))


def significant(value: float, decimals: int = 2, *, spread: float = 0.0) -> str:
    """A score with the places that `places_for` gives."""
    places = places_for(value, decimals, spread)
    return f"{value:.3g}" if places is None else f"{value + 0.0:.{places}f}"


def for_latex(text: str) -> str:
    """Brackets and stars are braced too, since at the start of a row they would join the `\\\\` before it."""
    return re.sub("-(?=-)", "-{}", " ".join(text.split())).translate(str.maketrans(_LATEX))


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
