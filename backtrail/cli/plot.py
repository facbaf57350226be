"""backtrail plot"""

from pathlib import Path
from typing import Any

import click

paths_argument = click.argument("paths", nargs=-1, required=True)
x_option = click.option("--x", default="steps", show_default=True, help="steps, frames, time, or a column.")
y_option = click.option("--y", default="return", show_default=True, help="Any logged column, such as average_q.")
width_option = click.option("--width", metavar="column|page|INCHES", help="Make figures of this width for a paper.")
skip_option = click.option("--frame-skip", type=int, help="Frames in a step, for logs that do not name their game.")
group_option = click.option(
    "--group-by", metavar="SETTING,...", help="Such as agent,lr or run. Default: all that differ."
)


def _end(text: str) -> float | None:
    return None if text == "auto" else float(text)


def _limits_option(name: str) -> Any:
    return click.option(name, type=_end, nargs=2, metavar="LOW HIGH", help="The axis's ends. Either may be auto.")


@click.command()
@paths_argument
@click.option("--out", type=Path, default="curves.png", show_default=True, help="A .png, .svg or .pdf file.")
@click.option("--csv", type=Path, help="Also write the points that were read, unsmoothed.")
@click.option(
    "--kind",
    type=click.Choice(["curves", "aggregates", "profile", "improvement", "efficiency"]),
    default="curves",
    help="Learning curves, or rliable's aggregates, profiles, probability of improvement, or IQM against steps.",
)
@width_option
@click.option("--title", help="The figure's title.")
@click.option("--xlabel", help="The words on the x axis.")
@click.option("--ylabel", help="The words on the y axis.")
@_limits_option("--xlim")
@_limits_option("--ylim")
@x_option
@y_option
@group_option
@click.option(
    "--centre", type=click.Choice(["mean", "iqm"]), default="mean", help="Mean or interquartile mean of runs."
)
@click.option("--window", type=int, help="Points in the moving mean. Default: 20 for episodes, else 1.")
@skip_option
@click.option("--evaluations/--no-evaluations", default=True, help="Draw evaluations as markers.")
def plot(paths: tuple[str, ...], out: Path, csv: Path | None, **options: Any) -> None:
    """Plot the curves of run folders, trees of them, or other libraries' logs. NAME=PATH names a line."""
    from backtrail.report import curves

    figure = curves.plot(paths, out, csv=csv, **options)
    if options["width"]:
        click.echo(f"Caption: {figure.get_label()}")
    click.echo(f"Wrote {out}" + (f" and {csv}" if csv else ""))
