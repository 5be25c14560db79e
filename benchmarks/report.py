"""What a benchmark hands back, and how that is printed and written into the docs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import BenchError

END = "<!-- end of figures -->"
VERDICTS = "verdicts"

Rows = Sequence[Sequence[str]]


class Verdict(NamedTuple):
    what: str
    target: str
    measured: str
    met: bool


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Rows


class Report(NamedTuple):
    verdicts: Sequence[Verdict]
    tables: Sequence[Table]
    charts: Mapping[str, str] = {}
    """Each one's SVG, by the name of its file beside the page."""


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def tables(report: Report) -> str:
    return "\n\n".join(f"{t.caption}\n\n{_markdown(t.header, t.rows)}" for t in report.tables)


def verdicts(reports: Mapping[str, Report]) -> str:
    return _verdict_table([row for name in reports for row in _verdict_rows(name, reports[name])])


class Page:
    """A Markdown file with a marked place for the verdicts, and one for each benchmark."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def check(self, names: Sequence[str]) -> None:
        for name in (VERDICTS, *names):
            self._split(name)

    def write(self, name: str, report: Report, machine: str) -> None:
        """Replace one benchmark's tables, charts and verdicts, and leave the others' alone."""
        lines = self._split(VERDICTS)[1].strip().splitlines()[2:]
        old = [re.split(r" *\| *", line)[1:-1] for line in lines]
        at = next((n for n, row in enumerate(old) if row[-1] == name), len(old))
        later = [row for row in old[at:] if row[-1] != name]
        self._replace(VERDICTS, _verdict_table([*old[:at], *_verdict_rows(name, report), *later]))
        self._replace(name, f"{tables(report)}\n\n{machine}")
        for file, svg in report.charts.items():
            self._path.with_name(file).write_text(svg)

    def _replace(self, name: str, figures: str) -> None:
        before, _, after = self._split(name)
        self._path.write_text(f"{before}\n\n{figures}\n\n{after}")

    def _split(self, name: str) -> tuple[str, str, str]:
        begin = f"<!-- figures: {name} -->"
        before, _, rest = self._path.read_text().partition(begin)
        figures, found, after = rest.partition(END)
        if not found or "<!-- figures:" in figures:
            raise BenchError(f"{self._path} needs the line {begin}, and after it {END}")
        return before + begin, figures, END + after


def _verdict_rows(name: str, report: Report) -> Rows:
    return [[*each[:3], "met" if each.met else "MISSED", name] for each in report.verdicts]


def _verdict_table(rows: Rows) -> str:
    return _markdown(["What", "Target", "Measured", "Verdict", "Benchmark"], rows)


def _markdown(header: Sequence[str], rows: Rows) -> str:
    """Laid out to be read in a terminal too."""
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, widths)])} |"
        for name, *cells in (header, rule, *rows)
    )
