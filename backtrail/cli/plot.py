"""backtrail plot"""

from pathlib import Path

import click


@click.command()
@click.argument("paths", nargs=-1, required=True, type=Path)
@click.option("--out", type=Path, default="curves.png", show_default=True, help="A .png, .svg or .pdf file.")
@click.option("--csv", type=Path, help="Also write the points that were read, unsmoothed.")
@click.option("--window", type=int, default=20, show_default=True, help="Training episodes in the moving mean.")
def plot(paths: tuple[Path, ...], out: Path, csv: Path | None, window: int) -> None:
    """Plot the learning curves of run folders, or of trees of them."""
    from backtrail.report import curves

    curves.plot(paths, out, csv=csv, window=window)
    click.echo(f"Wrote {out}" + (f" and {csv}" if csv else ""))
