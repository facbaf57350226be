"""A report as one HTML page that needs no other file, and as Markdown."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from backtrail.base.errors import UsageError
from backtrail.base.files import atomic_file
from backtrail.report.curves import draw
from backtrail.report.groups import Groups, grouped
from backtrail.report.runs import Paths, Run, read_runs
from backtrail.report.summary import Summary, summaries
from backtrail.report.text import for_markdown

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
    paths: Paths, out: str | os.PathLike = "report.html", *, group_by: str | Sequence[str] | None = None
) -> str:
    """Write curves and tables of these runs to `out`, and the tables alone beside it as .md. Returns that Markdown.

    `paths` and `group_by` are as in `plot`.
    """
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is a web page, so end {out} in .html.")
    return write_page(read_runs(paths), Path(out), group_by)


def write_page(
    runs: list[Run],
    out: Path,
    group_by: str | Sequence[str] | None = None,
    notes: Sequence[str] = (),
    more: Sequence[Summary] = (),
) -> str:
    groups = grouped(runs, group_by)
    tables = summaries(groups)
    if not tables:
        raise NothingToReport("These runs have no finished episode or evaluation yet, so there is nothing to report.")
    tables += [table for table in more if table.rows]
    markdown = "\n".join(map(as_markdown, tables))
    for path, text in ((Path(out), "\n".join(_html(groups, tables, notes))), (Path(out).with_suffix(".md"), markdown)):
        with atomic_file(path) as file:
            file.write(text.encode())
    return markdown


def as_markdown(table: Summary) -> str:
    rows = [f"| {' | '.join(map(for_markdown, row))} |" for row in (table.header, *table.rows)]
    return "\n".join([f"## {table.title}\n", rows[0], "|---" * len(table.header) + "|", *rows[1:], f"\n{table.note}\n"])


def _html(groups: Groups, tables: list[Summary], notes: Sequence[str]) -> Iterator[str]:
    picture = io.BytesIO()
    draw(groups, "steps", "return", "mean", None).savefig(picture, format="svg")
    yield _HEAD
    yield from (f"<p><strong>{escape(note)}</strong></p>" for note in notes)
    yield f'<img alt="Learning curves" src="data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}">'
    for table in tables:
        yield f"<h2>{table.title}</h2><div><table>"
        for tag, row in [("th", table.header), *(("td", row) for row in table.rows)]:
            yield "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        yield f"</table></div><p>{escape(table.note)}</p>"
    yield "<details><summary>The runs that were read</summary><ul>"
    for run in (run for panel in groups.values() for runs in panel.values() for run in runs):
        yield f"<li>{escape(run.label)}: {escape(run.name)}</li>"
    yield "</ul></details></body></html>\n"
