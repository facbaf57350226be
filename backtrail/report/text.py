"""Names that stay text, whatever opens the file."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from backtrail.base.files import atomic_file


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
