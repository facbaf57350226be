"""backtrail report"""

from pathlib import Path

import click

from backtrail.cli.plot import group_option, paths_argument


@click.command()
@paths_argument
@click.option("--out", type=Path, default="report.html", show_default=True, help="The page. A .md file goes beside it.")
@click.option("--csv", type=Path, help="Also write the scores to this CSV file, and the other tables beside it.")
@click.option("--latex", type=Path, help="The same, as LaTeX.")
@group_option
def report(paths: tuple[Path, ...], out: Path, csv: Path | None, latex: Path | None, group_by: str | None) -> None:
    """Write one HTML page with curves and tables of scores, and the tables as Markdown."""
    from backtrail.report.page import write_report

    click.echo(write_report(paths, out, group_by=group_by, csv=csv, latex=latex))
    click.echo(f"Wrote {', '.join(str(path) for path in (out, out.with_suffix('.md'), csv, latex) if path)}", err=True)
