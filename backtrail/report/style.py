"""What all figures share: their lines' looks, legends, captions and files."""

import itertools
import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from backtrail.base.errors import UsageError
from backtrail.base.files import atomic_file

# Okabe and Ito's colours, which colour-blind readers can tell apart. Further groups repeat them with other dashes.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
FORMATS = ("png", "svg", "pdf")
Styles = dict[str, dict[str, Any]]


def styles_of(labels: Iterable[str]) -> Styles:
    looks = itertools.cycle(itertools.product(("-", "--", "-."), COLOURS))
    return {label: {"linestyle": dashes, "color": colour} for label, (dashes, colour) in zip(labels, looks)}


def new_figure(width: float = 7, height: float = 4.4) -> Figure:
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def finish(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(textwrap.fill(title, 55), parse_math=False)
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def add_legend(axes: Axes, entries: Mapping[str, Artist]) -> None:
    legend = axes.legend(entries.values(), ["label"] * len(entries), edgecolor="none", framealpha=0.85, fontsize=8.5)
    for text, label in zip(legend.get_texts(), entries):  # set afterwards, or matplotlib would read _ and $ in them
        text.set(text=textwrap.fill(label, 60), parse_math=False)


def add_caption(figure: Figure, text: str) -> None:
    figure.supxlabel(textwrap.fill(text, int(figure.get_figwidth() * 16)), fontsize=8, color="0.3", parse_math=False)


def require_format(out: str | os.PathLike | None) -> None:
    if out is not None and Path(out).suffix[1:].lower() not in FORMATS:
        raise UsageError(f"Cannot save a figure as {out}. End the name in .png, .svg or .pdf.")


def save(figure: Figure, out: str | os.PathLike) -> None:
    with atomic_file(Path(out)) as file:
        figure.savefig(file, format=Path(out).suffix[1:].lower())
