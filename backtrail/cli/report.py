"""backtrail report"""

from pathlib import Path

import click

from backtrail.cli.plot import group_option, paths_argument


@click.command()
@paths_argument
@click.option("--out", type=Path, default="report.html", show_default=True, help="The page. A .md file goes beside it.")
@group_option
def report(paths: tuple[Path, ...], out: Path, group_by: str | None) -> None:
    """Write one HTML page with curves and tables of scores, and the tables as Markdown."""
    from backtrail.report.page import write_report

    click.echo(write_report(paths, out, group_by=group_by))
    click.echo(f"Wrote {out} and {out.with_suffix('.md')}", err=True)
