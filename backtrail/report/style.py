"""What all figures share: their sizes, their lines' looks, legends, captions and files."""

import dataclasses
import itertools
import math
import numbers
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from backtrail.base.errors import UsageError
from backtrail.base.files import atomic_file

# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes and markers do the same in greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)), (0, (9, 2)), (0, (2, 2)), (0, (4, 1, 1, 1, 1, 1)))
MARKERS = "os^Dv<>"
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in ICML's template
WORDS = {
    "steps": "Environment steps",
    "frames": "Frames",
    "time": "Wall time (s)",
    "elapsed": "Wall time (s)",
    "return": "Episode return",
    "length": "Episode length (steps)",
    "mean": "Greedy evaluation return",
    "stochastic_mean": "Stochastic evaluation return",
    "average_q": "Average action value",
    "epsilon": "Exploration rate ε",
}
Width = str | float | None
Limits = Sequence[float | None] | None


@dataclasses.dataclass(frozen=True)
class Drawing:
    """The arguments of `plot` that say how to draw."""

    x: str = "steps"
    y: str = "return"
    centre: str = "mean"
    window: int | None = None
    evaluations: bool = True
    width: Width = None
    title: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    xlim: Limits = None
    ylim: Limits = None

    def __post_init__(self) -> None:
        for name in ("xlim", "ylim"):
            if (limits := getattr(self, name)) is not None and not _are_limits(limits):
                raise UsageError(
                    f"{name} must be two numbers, the lower first, not {limits!r}. "
                    "Either may be None, or auto in a command."
                )


def _are_limits(limits: Any) -> bool:
    if not hasattr(limits, "__len__") or len(limits) != 2:
        return False
    given = [end for end in limits if end is not None]
    are_numbers = all(isinstance(end, numbers.Real) and math.isfinite(end) for end in given)
    return are_numbers and (len(given) < 2 or given[0] < given[1])


class Sheet(Figure):
    """A figure of some panels, `across` to a row and `height` inches high if given. With a `width` it is for a paper.

    It then has exactly that width, type of 7 and 8 points, and one legend. Its caption is only its `get_label()`.
    """

    def __init__(self, width: Width = None, panels: int = 1, across: int = 0, height: float = 0) -> None:
        inches = _inches(width)
        most = int(inches / 1.6) or (5 if panels > 9 else 3)
        self.rows = -(-panels // (across or most))
        self.columns, self.is_printed = -(-panels // self.rows), bool(inches)
        self.points, self.line_width = (7, 1.1) if inches else (9, 1.6)
        inches = inches or (9 if across else 2.4 + 4.6 * self.columns)
        each = min(0.62 * inches / self.columns + 0.45, 2.4) if self.is_printed else 4.2
        size = inches, min(self.rows * (height or each) * (1.4 if height and not self.is_printed else 1), 200)
        super().__init__(figsize=size, dpi=300 if self.is_printed else 130, layout="constrained")
        for index in range(panels):
            self.add_subplot(self.rows, self.columns, index + 1)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # TrueType: many venues refuse Type 3
            super().savefig(*arguments, **options)

    def styles_of(self, labels: Iterable[str]) -> dict[str, dict[str, Any]]:
        """On a screen, the first seven lines are solid."""
        looks = ((index % 7, (index // 7 + index * self.is_printed) % 7) for index in itertools.count())
        return {
            label: dict(color=COLOURS[colour], linestyle=DASHES[dashes], linewidth=self.line_width)
            for label, (colour, dashes) in zip(labels, looks)
        }

    def finish(self, axes: Axes, title: str, x: str, y: str) -> None:
        """`x` and `y` are words, or the names of logged columns. In print, only the outer panels get them."""
        index = self.axes.index(axes)
        text: dict[str, Any] = dict(fontsize=self.points + 1, parse_math=False)
        axes.set_title(_Titles(self.letters() // self.columns - 6).fill(title), **text)
        if not self.is_printed or index + self.columns >= len(self.axes):
            axes.set_xlabel(in_words(x), **text)
        if not self.is_printed or index % self.columns == 0:
            axes.set_ylabel(in_words(y), **text)
        if x.split(",")[0] in ("steps", "frames", "time"):
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 10 else "{x:g}")
            axes.xaxis.set_major_locator(MaxNLocator(min(self.letters() // self.columns // 8, 7), steps=[1, 2, 5, 10]))
        axes.tick_params(labelsize=self.points)
        for axis in (axes.xaxis, axes.yaxis):
            axis.get_offset_text().set_fontsize(self.points)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)

    def customise(self, drawing: Drawing) -> None:
        """Lays the user's words and limits over the finished panels."""
        for axes in self.axes:
            for label, words in ((axes.xaxis.label, drawing.xlabel), (axes.yaxis.label, drawing.ylabel)):
                if words is not None and label.get_text():
                    label.set_text(words)
            _limit("xlim", drawing.xlim, axes.get_xlim(), axes.set_xlim)
            _limit("ylim", drawing.ylim, axes.get_ylim(), axes.set_ylim)
        if drawing.title is None:
            return
        title, size = textwrap.fill(drawing.title, self.letters() - 12), self.points + 1
        if self.legends:  # it stands where a title would
            self.legends[0].set_title(title)
            self.legends[0].get_title().set(fontsize=size, parse_math=False)
        elif len(self.axes) > 1:
            self.suptitle(title, fontsize=size, parse_math=False)
        if len(self.axes) == 1:
            self.axes[0].set_title("" if self.legends else title, fontsize=size, parse_math=False)
        else:
            self.set_figheight(self.get_figheight() + len(title.splitlines()) * size / 48)

    def letters(self) -> int:
        """About how many fit across the figure."""
        return int(self.get_figwidth() * 120 / self.points)

    def add_legend(self, axes: Axes | None, entries: Mapping[str, Artist]) -> None:
        """Inside the panel `axes`. In print, or without one, it goes above them all, where it hides nothing."""
        labels = [textwrap.fill(label, min(self.letters() - 8, 60)) for label in entries]
        options: dict[str, Any] = dict(edgecolor="none", framealpha=0.85, fontsize=self.points, handlelength=2.8)
        arguments = list(entries.values()), ["label"] * len(labels)
        if axes and not self.is_printed:
            legend = axes.legend(*arguments, **options)
        else:
            rows = -(-len(labels) // max(self.letters() // (max(map(len, labels)) + 6), 1))
            columns = -(-len(labels) // rows)
            legend = self.legend(*arguments, loc="outside upper center", ncols=columns, columnspacing=1.2, **options)
            self.set_figheight(self.get_figheight() + (rows + "".join(labels).count("\n")) * self.points / 48)
        for text, label in zip(legend.get_texts(), labels):  # set afterwards, or matplotlib would read _ and $ in them
            text.set(text=label, parse_math=False)

    def add_caption(self, text: str) -> None:
        self.set_label(text := " ".join(text.split()))
        if not self.is_printed:
            lines = textwrap.wrap(text, self.letters() + 10)
            self.supxlabel("\n".join(lines), fontsize=8, color="0.3", parse_math=False)
            self.set_figheight(self.get_figheight() + 0.14 * len(lines))


class _Titles(textwrap.TextWrapper):
    """It also breaks between the words of an environment's id, such as NoisyPositionOnlyCartPole."""

    wordsep_re = re.compile(r"(\s+)|(?<=\w-)(?=[^\W\d])|(?<=[a-z])(?=[A-Z])")


def _limit(name: str, wanted: Limits, drawn: tuple[float, float], set_limits: Callable[..., object]) -> None:
    if wanted is not None:
        low, high = (own if end is None else end for end, own in zip(wanted, drawn))
        if low >= high:
            raise UsageError(f"{name} leaves nothing of a panel from {drawn[0]:.3g} to {drawn[1]:.3g}. Give both ends.")
        set_limits(low, high)


def _inches(width: Width) -> float:
    try:
        inches = WIDTHS.get(str(width)) or float(width or 0)
    except ValueError:
        inches = 0
    if width is not None and not 2 <= inches <= 50:
        raise UsageError(f"width must be column, page, or inches from 2 to 50, not {width!r}.")
    return inches


def in_words(name: str) -> str:
    """`average_loss` is "Average loss". Of a list of names, the first is used."""
    name = name.split(",")[0].strip()
    words = WORDS.get(name) or (f"Column {name}" if name.isdigit() else name.replace("_", " "))
    return words[:1].upper() + words[1:]


def require_format(out: str | os.PathLike | None) -> None:
    if out is not None and Path(out).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"Cannot save a figure as {out}. End the name in .png, .svg or .pdf.")


def save(figure: Figure, out: str | os.PathLike) -> None:
    with atomic_file(Path(out)) as file:
        figure.savefig(file, format=Path(out).suffix[1:].lower())
