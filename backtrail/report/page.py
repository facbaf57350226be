"""A report as one HTML page that needs no other file, and as Markdown."""

import base64
import io
import os
import re
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from backtrail.base.errors import UsageError
from backtrail.base.files import atomic_file
from backtrail.base.outputs import require_free
from backtrail.report import comparisons
from backtrail.report.curves import draw
from backtrail.report.groups import Groups, distinct_runs, grouped
from backtrail.report.profiles import draw_improvements, draw_profiles
from backtrail.report.runs import Run
from backtrail.report.sources import Paths
from backtrail.report.summary import each_run, scores_of, summaries
from backtrail.report.tables import Summary, as_csv, as_html, as_latex, as_markdown
from backtrail.report.text import write_csv

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Backtrail report</title><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white }
body { max-width: 74em; margin: 2em auto; padding: 0 1em }
img { max-width: 100% } div { overflow-x: auto } p { color: #555; max-width: 55em } li { overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3em 1.4em .3em 0; border-bottom: 1px solid #ddd }
</style></head><body><h1>Backtrail report</h1>"""


class NothingToReport(UsageError):
    """Runs that have no score yet."""


def write_report(
    paths: Paths,
    out: str | os.PathLike = "report.html",
    *,
    group_by: str | Sequence[str] | None = None,
    csv: str | os.PathLike | None = None,
    latex: str | os.PathLike | None = None,
) -> str:
    """Write curves and tables of these runs to `out`, and the tables alone beside it as .md. Returns that Markdown.

    `paths` and `group_by` are as in `plot`. `csv` and `latex` are files for the table of scores. Each further table
    goes beside them with its title in its name, as in `scores-runs.csv`.
    """
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is a web page, so end {out} in .html.")
    return write_page(distinct_runs(paths), Path(out), group_by=group_by, csv=csv, latex=latex)


def write_page(
    runs: list[Run],
    out: Path,
    *,
    group_by: str | Sequence[str] | None = None,
    csv: str | os.PathLike | None = None,
    latex: str | os.PathLike | None = None,
    notes: Sequence[str] = (),
    more: Sequence[Summary] = (),
) -> str:
    """`notes` head the page, and `more` tables follow the usual ones."""
    groups = grouped(runs, group_by)
    tables = summaries(groups)
    if not tables:
        raise NothingToReport("These runs have no finished episode or evaluation yet, so there is nothing to report.")
    tables += [table for table in more if table.rows]
    listed, beside = each_run(groups), out.with_suffix(".md")
    csvs, texs = (_files_for([*tables, listed], Path(path)) if path is not None else {} for path in (csv, latex))
    require_free([out, beside, *csvs, *texs], [run.source for run in runs])
    if beside.exists() and not beside.read_bytes().lstrip(b"\xef\xbb\xbf").startswith(b"## Scores"):
        raise UsageError(f"The tables would replace {beside}, which is no report. Give the page another name.")
    blank = [f"{run.name} has no score yet, and is in no table." for run in runs if not len(run.y)]
    markdown = "\n".join(map(as_markdown, tables))
    texts = {out: "\n".join(_html(groups, tables, listed, [*notes, *blank])), beside: markdown}
    for path, text in (texts | {path: as_latex(table) for path, table in texs.items()}).items():
        with atomic_file(path) as file:
            file.write(text.encode(errors="replace"))
    for path, table in csvs.items():
        write_csv(path, as_csv(table))
    return markdown


def _files_for(tables: list[Summary], first: Path) -> dict[Path, Summary]:
    names = {
        f"{first.stem}-{re.sub(r'[^a-z]+', '-', table.title.lower())}{first.suffix}": table for table in tables[1:]
    }
    return {first: tables[0], **{first.parent / name: table for name, table in names.items()}}


def _html(groups: Groups, tables: list[Summary], listed: Summary, notes: Sequence[str]) -> Iterator[str]:
    yield _HEAD
    yield from (f"<p><strong>{escape(note)}</strong></p>" for note in notes)
    yield _image(draw(groups, "steps", "return", "mean", None), "Learning curves")
    yield from (f"<h2>{table.title}</h2>{as_html(table)}" for table in tables)
    scores = scores_of(groups)
    if len(listed.rows) > 1 and (profiles := comparisons.profiles(scores)):
        yield _image(draw_profiles(profiles), "Performance profiles")
    if pairs := list(comparisons.improvements(scores)):
        yield _image(draw_improvements(pairs), "Probability of improvement")
    yield f"<details><summary>The runs that were read</summary>{as_html(listed)}</details></body></html>\n"


def _image(figure: Figure, name: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    return f'<img alt="{name}" src="data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}">'
