"""backtrail evaluate --sweep and --snapshots"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backtrail.base.errors import UsageError

if TYPE_CHECKING:
    from backtrail.run.evaluation import Evaluation

OPTIONS = [
    click.Option(
        ["--sweep"],
        metavar="epsilon|temperature[=X,X,...]",
        help="Score each of these values, by default from greedy to random, and plot them.",
    ),
    click.Option(["--snapshots"], is_flag=True, help="Score each of the run's snapshots, and plot them."),
    click.Option(["--out"], type=Path, help="The figure of those. Default: sweep.png or snapshots.png."),
    click.Option(["--csv"], type=Path, help="Also write their scores to this file."),
]


def parse_sweep(text: str) -> tuple[str, list[float] | None]:
    name, equals, values = text.partition("=")
    try:
        return name.strip(), [float(value) for value in values.split(",")] if equals else None
    except ValueError:
        raise UsageError(f"--sweep takes numbers after its name, such as epsilon=0,0.1,1, not {text!r}.") from None


def require_one_task(sweep: str | None, snapshots: bool, best: bool, epsilon: float | None, writes: bool) -> None:
    if sweep is not None and (snapshots or epsilon is not None):
        raise UsageError("--sweep goes with neither --snapshots nor --epsilon. Leave one out.")
    if snapshots and best:
        raise UsageError("--snapshots plays every snapshot, so --best does not apply. Leave one out.")
    if writes and sweep is None and not snapshots:
        raise UsageError("--out and --csv are for --sweep and --snapshots. For plain scores, use --json.")


def fields_of(result: "Evaluation") -> dict[str, object]:
    return {"mean": result.mean, "interval": [x if math.isfinite(x) else None for x in result.interval], **vars(result)}


def show(results: Mapping, name: str, as_json: bool, written: list[Path | None]) -> None:
    """`name` is what the keys of `results` are."""
    texts = {f"{key:g}" if isinstance(key, float) else str(key): result for key, result in results.items()}
    if as_json:
        click.echo(json.dumps({text: fields_of(result) for text, result in texts.items()}))
    else:
        click.echo("\n".join(f"{name} {text:<10}{result}" for text, result in texts.items()))
    click.echo(f"Wrote {' and '.join(str(path) for path in written if path)}", err=True)
