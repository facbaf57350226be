"""A table in a text file, however it was saved: any separator or encoding, with notes round it, or half written."""

import codecs
import csv
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.report import numbers

SEPARATORS = "\t;,| "
HEADER_WITHIN = 300  # lines


def key_of(name: str) -> str:
    """A column's name, without what typing and saving may change."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("#\"'").strip().lower())


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = text.rstrip("\0\x1a")  # a crash can leave zeros where the last lines were to go
    if "\0" in text:
        raise UsageError(f"{path} is not text, so it has no columns. Export it as CSV.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Table:
    """The header is the last line above the numbers that `fits`, which is given a line's keys."""

    def __init__(self, path: Path, text: str, fits: Callable[[list[str]], bool]) -> None:
        self.path, self._lines = path, text.split("\n")
        if not text.strip():
            raise UsageError(f"{path} is empty: no columns were found.")
        found, best = None, (False, 0, 0, ",")
        for index, line in enumerate(self._lines[:HEADER_WITHIN]):
            if found and any(map(numbers.is_number, cells := _split(line, found[1]))) and 2 * len(cells) > found[2]:
                break
            for separator in SEPARATORS:
                cells, below = _split(line, separator), _split("".join(self._lines[index + 1 : index + 2]), separator)
                if len(cells) > 1 and fits([key_of(cell) for cell in cells]):
                    found = index, separator, len(cells)
                    break
                likely = len(cells) == len(below) > 1 and any(map(numbers.is_number, below))
                best = max(best, (likely, -index, len(cells), separator))
        self.fits = found is not None
        self._start, self._separator = found[:2] if found else (-best[1], best[3])
        self.names = [name.strip() for name in _split(self._lines[self._start], self._separator)]
        self.keys = [key_of(name) for name in self.names]
        self.above = self._lines[: self._start]

    def error(self, problem: str, fix: str) -> UsageError:
        names = ", ".join(name[:60] for name in self.names[:80] if name)
        return UsageError(f"{self.path} {problem}. The columns found are: {names or 'none'}. {fix}")

    def read(self, keys: list[str], whole: tuple[str, ...] = (), text: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
        """These columns of every row that has a number in the first of them. `whole` ones are counts."""
        if doubled := [key for key in (*keys, *text) if self.keys.count(key) > 1]:
            raise self.error(f"is ambiguous: it has two columns called {doubled[0]}", "Rename one.")
        places = [self.keys.index(key) for key in (*keys, *text)]
        lines = self._lines[self._start + 1 : len(self._lines) - self._is_cut_short(places)]
        by_column = self._plain_columns(lines, places) or list(zip(*self._rows(lines, places)))
        line_numbers, *columns = by_column or [()] * (len(places) + 1)
        sample = [cell for column in columns[: len(keys)] for cell in column[:: len(column) // 5000 + 1]]
        mark = numbers.decimal_mark(sample) or numbers.decimal_mark(self._sample())
        if mark is None and self._separator == ";" and any("," in cell for cell in sample):
            mark = ","  # which is why spreadsheets write semicolons
        found = {key: np.array([cell.strip() for cell in column]) for key, column in zip(text, columns[len(keys) :])}
        for key, column in zip(keys, columns):
            try:
                found[key] = numbers.parse(column, mark, key in whole)
            except numbers.CellError as error:
                index, problem = error.args
                raise UsageError(
                    f"{self.path}, line {line_numbers[index]}: {key} {column[index]!r} {problem}."
                ) from None
        return found

    def _sample(self) -> list[str]:
        rows = (_split(line, self._separator) for line in self._lines[self._start + 1 : self._start + 50])
        return [cell for row in rows if len(row) == len(self.keys) for cell in row if cell.count(".") < 2]

    def _plain_columns(self, lines: list[str], places: list[int]) -> list[Any] | None:
        """What `_rows` gives, by column and far sooner, if every line is a whole row that is keyed by a count."""
        width, separator = len(self.keys), self._separator
        if separator == " " or set(map(str.count, lines, itertools.repeat(separator))) != {width - 1}:
            return None
        if '"' in (body := separator.join(lines)):
            return None
        cells = body.split(separator)
        columns = [cells[place::width] for place in places]
        first = self._start + 2
        return [range(first, first + len(lines)), *columns] if all(map(str.isdigit, columns[0])) else None

    def _rows(self, lines: list[str], places: list[int]) -> Iterator[tuple]:
        """Each row's line number, and its cells at `places`."""
        width, first, needed = len(self.keys), places[0], max(places) + 1
        reader, stray, started = _reader(lines, self._separator), None, False
        try:
            for row in reader:
                number, cell = self._start + 1 + reader.line_num, row[first] if len(row) > first else ""
                if not (cell.isdigit() or numbers.is_number(cell)):
                    is_data = started and len(row) == width and numbers.cleaned(cell) not in numbers.MISSING
                    if is_data and not row[0].startswith("#") and any(map(numbers.is_number, row)):
                        stray = stray or (number, cell)  # a row of totals, unless more rows follow
                    continue
                if stray:
                    raise UsageError(f"{self.path}, line {stray[0]}: {self.keys[first]} {stray[1]!r} is not a number.")
                if len(row) > width and any(cell.strip() for cell in row[width:]):
                    raise self.error(
                        f"is ambiguous: line {number} has {len(row)} cells under {width} columns",
                        "If it has decimal commas, quote them or separate the cells by semicolons.",
                    )
                started = True
                row += [""] * (needed - len(row))
                yield number, *[row[place] for place in places]
        except csv.Error as error:
            raise self.error(
                f"cannot be read past line {self._start + reader.line_num} ({error})", "Close its quotes."
            ) from error

    def _is_cut_short(self, places: list[int]) -> bool:
        """Whether the text ends in the middle of a row. A whole row may lack its newline too."""
        *before, last = (
            _split(line, self._separator) for line in self._lines[max(self._start + 1, len(self._lines) - 20) :] or [""]
        )
        width = len(self.keys) - len(list(itertools.takewhile(lambda key: not key, reversed(self.keys))))
        if len(last) != width or width - 1 not in places or not numbers.is_number(last[places[0]]):
            return len(last) < width
        decimals = [
            len(re.split("[.,]", row[width - 1].strip() + ".")[1]) for row in (*before, last) if len(row) == width
        ]
        usual = set(decimals[:-1])
        if numbers.is_number(last[-1]) and not (len(decimals) > 3 and len(usual) == 1 and decimals[-1] < min(usual)):
            return False
        warnings.warn(f"The last line of {self.path} looks half written, and was left out.", stacklevel=2)
        return True


def _reader(lines: list[str], separator: str) -> Any:
    if separator == " ":
        lines = [line.strip() for line in lines]
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(_reader([line], separator), [])
    except csv.Error:
        return []
