"""backtrail plot"""

from pathlib import Path
from typing import Any

import click

paths_argument = click.argument("paths", nargs=-1, required=True, type=Path)
group_option = click.option(
    "--group-by", metavar="SETTING,...", help="Such as agent,lr or run. Default: all that differ."
)


@click.command()
@paths_argument
@click.option("--out", type=Path, default="curves.png", show_default=True, help="A .png, .svg or .pdf file.")
@click.option("--csv", type=Path, help="Also write the points that were read, unsmoothed.")
@click.option(
    "--kind",
    type=click.Choice(["curves", "profile", "improvement"]),
    default="curves",
    help="Learning curves, performance profiles, or the probability of improvement.",
)
@click.option("--x", default="steps", show_default=True, help="steps, frames, time, or a column's name.")
@click.option("--y", default="return", show_default=True, help="Any logged column, such as average_q.")
@group_option
@click.option(
    "--centre", type=click.Choice(["mean", "iqm"]), default="mean", help="Mean or interquartile mean of runs."
)
@click.option("--window", type=int, help="Points in the moving mean. Default: 20 for episodes, else 1.")
@click.option("--frame-skip", type=int, help="Frames in a step, for logs that do not name their environment.")
def plot(paths: tuple[Path, ...], out: Path, csv: Path | None, **options: Any) -> None:
    """Plot the curves of run folders, trees of them, or other libraries' logs."""
    from backtrail.report import curves

    curves.plot(paths, out, csv=csv, **options)
    click.echo(f"Wrote {out}" + (f" and {csv}" if csv else ""))
