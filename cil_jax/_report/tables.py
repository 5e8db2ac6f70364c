"""The comparison table, as Markdown, CSV and LaTeX."""

import csv
import dataclasses
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from cil_jax._methods import built_in
from cil_jax._report import published
from cil_jax._report.grouping import Protocol

# Each column's heading, the unit that it is shown in, and its decimals.
_COLUMNS = {
    "acc_all": ("Acc_all", 1, 2),
    "acc_avg": ("Acc_avg", 1, 2),
    "final": ("Final Acc_all", 1, 2),
    "final_avg": ("Final Acc_avg", 1, 2),
    "forgetting": ("Forgetting", 1, 2),
    "parameters": ("Parameters (M)", 1e6, 2),
    "exemplar_bytes": ("Exemplars (MB)", 1e6, 2),
    "bytes_per_class": ("Memory a class (kB)", 1e3, 1),
    "seconds": ("Time (min)", 60, 1),
}
_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
    "×": r"$\times$",
}


@dataclasses.dataclass(frozen=True)
class Row:
    method: str
    variant: str
    status: str  # measured, unfinished or published
    runs: Sequence[Mapping[str, float | None]]

    def summary(self, column: str) -> tuple[float | None, float | None]:
        """The mean, and the sample deviation if there are several runs."""
        values = [value for run in self.runs if (value := run.get(column)) is not None]
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None


def _measures(run: Mapping[str, Any], name: str) -> dict[str, float | None]:
    variant = run["variants"][name]
    last = variant["steps"][-1]
    classes = sum(run["tasks"][: len(variant["steps"])])
    measures = {
        **{key: variant[key] for key in ("acc_all", "acc_avg", "forgetting")},
        **{key: run[key] for key in ("parameters", "exemplar_bytes", "seconds")},
        "final": last["acc_all"],
        "final_avg": last["acc_avg"],
        "bytes_per_class": (run["exemplar_bytes"] + run["statistics_bytes"]) / classes,
    }
    method = built_in(run["method"])
    if method and not method.shelves:  # It reads every old image, so no memory describes it.
        del measures["exemplar_bytes"], measures["bytes_per_class"]
    return measures


def rows_of(protocol: Protocol) -> list[Row]:
    rows = []
    known: dict[str, Mapping[str, float | None]] = {}
    for group in protocol.groups:
        status = "measured" if group.runs[0]["finished"] else "unfinished"
        for name in group.runs[0]["variants"]:
            rows.append(Row(group.name, name, status, [_measures(run, name) for run in group.runs]))
        known |= published.figures_for(group.runs[0])
    return rows + [Row(name, "", "published", [values]) for name, values in known.items()]


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    def cell(row: Row, column: str) -> str:
        mean, spread = row.summary(column)
        _, unit, places = _COLUMNS[column]
        shown = "" if mean is None else f"{mean / unit:.{places}f}"
        return (
            f"{shown} ± {spread / unit:.{places}f}" if spread is not None and unit == 1 else shown
        )

    table = [["Method", "Variant", "Runs", *(heading for heading, *_ in _COLUMNS.values())]]
    for row in rows:
        count = "published" if row.status == "published" else str(len(row.runs))
        table.append([row.method, row.variant, count, *(cell(row, name) for name in _COLUMNS)])
    return table


def markdown_text(text: str) -> str:
    return re.sub(r"([\\|*`<>\[\]&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def as_markdown(title: str, rows: Sequence[Row]) -> str:
    headings, *body = ([markdown_text(cell) for cell in line] for line in _cells(rows))
    align = ["left"] * 2 + ["right"] * (len(headings) - 2)
    table = tabulate(body, headings, "pipe", disable_numparse=True, colalign=align)
    return f"### {markdown_text(title)}\n\n{table}\n"


def as_latex(title: str, rows: Sequence[Row]) -> str:
    def text(cell: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(cell.split()))

    headings, *body = (" & ".join(map(text, line)) + r" \\" for line in _cells(rows))
    lines = [
        r"\begin{table*}  % Needs the packages booktabs and graphicx.",
        rf"\caption{{{text(title)}}}",
        r"\resizebox{\textwidth}{!}{%",
        rf"\begin{{tabular}}{{ll{'r' * (len(_COLUMNS) + 1)}}}",
        *(r"\toprule", headings, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(tables: Sequence[tuple[str, Sequence[Row]]]) -> str:
    def text(cell: str) -> str:  # A spreadsheet would run a cell that starts like a formula.
        return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell

    writer = csv.writer(content := io.StringIO())
    numbers = [name + suffix for name in _COLUMNS for suffix in ("", "_deviation")]
    writer.writerow(["protocol", "method", "variant", "status", "runs", *numbers])
    for title, rows in tables:
        for row in rows:
            values = [v and round(v, 4) for name in _COLUMNS for v in row.summary(name)]
            count = "" if row.status == "published" else len(row.runs)
            names = map(text, (title, row.method, row.variant, row.status))
            writer.writerow([*names, count, *values])
    return content.getvalue()
