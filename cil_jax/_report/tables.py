"""The comparison table, as Markdown, CSV and LaTeX."""

import csv
import dataclasses
import io
import re
import statistics
import textwrap
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from cil_jax._math.metrics import backward_transfer, mean_of_known
from cil_jax._methods import built_in
from cil_jax._report import published
from cil_jax._report.grouping import Protocol, Results
from cil_jax._report.histories import History

# Each column's heading, the unit that it is shown in, and its decimals, in the CSV file's order.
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
    "top5": ("Top-5", 1, 2),
    "acc_all_with_dev": ("Acc_all, whole test set", 1, 2),
    "final_with_dev": ("Final, whole test set", 1, 2),
    "classes": ("Classes", 1, 0),
    "old_before": ("Old classes before", 1, 2),
    "old_after": ("Old classes after", 1, 2),
    "new_after": ("New classes", 1, 2),
    "backward_transfer": ("Backward transfer", 1, 2),
}
_OF_A_COMPARISON = (
    *("acc_all", "acc_avg", "final", "final_avg", "forgetting", "backward_transfer", "top5"),
    *("acc_all_with_dev", "final_with_dev"),
    *("parameters", "exemplar_bytes", "bytes_per_class", "seconds"),
)
_OF_A_RELEASE = ("old_before", "old_after", "new_after")
_OF_A_HISTORY = ("classes", "final", "final_avg", *_OF_A_RELEASE, "parameters", "exemplar_bytes")
# What a page has room for, under headings of two short lines.
_ON_A_PAGE = {
    "classes": ("Classes", ""),
    "acc_all": ("Mean", "Acc_all"),
    "acc_avg": ("Mean", "Acc_avg"),
    "final": ("Final", "Acc_all"),
    "backward_transfer": ("Backward", "transfer"),
    "old_before": ("Old", "before"),
    "old_after": ("Old", "after"),
    "new_after": ("New", "classes"),
    "parameters": ("Params", "(M)"),
    "bytes_per_class": ("kB a", "class"),
}
_LINES_ON_A_PAGE = 44
_LETTERS_ON_A_LINE = 24  # Of a method's name, which wraps.
_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would belong to the line break before it.
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
}


Measures = Mapping[str, float | None]


@dataclasses.dataclass(frozen=True)
class Row:
    method: str
    variant: str
    status: str  # measured, unfinished or published
    samples: Sequence[Measures]  # Of single runs, or each class order's means.
    runs: int = 1

    def summary(self, column: str) -> tuple[float | None, float | None]:
        """The mean, and the sample deviation if there are several samples."""
        values = [value for one in self.samples if (value := one.get(column)) is not None]
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None

    def cell(self, column: str) -> str:
        mean, spread = self.summary(column)
        _, unit, places = _COLUMNS[column]
        if mean is None:
            return ""
        shown = f"{mean / unit:.{places}f}"
        return f"{shown} ± {spread:.{places}f}" if spread is not None and unit == 1 else shown


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Row]
    is_history: bool = False

    @property
    def columns(self) -> Sequence[str]:
        return _OF_A_HISTORY if self.is_history else _OF_A_COMPARISON

    def cells(self, columns: Sequence[str] | None = None) -> list[list[str]]:
        """The headings, and then each row, with all of the measures or with these."""
        columns = self.columns if columns is None else columns
        names = ["Run", "Variant"] if self.is_history else ["Method", "Variant", "Runs"]
        lines = [names + [_COLUMNS[column][0] for column in columns]]
        for row in self.rows:
            count = "published" if row.status == "published" else str(row.runs)
            lines.append([row.method, row.variant, count][: len(names)])
            lines[-1] += map(row.cell, columns)
        return lines


def _measures(run: Results, name: str) -> Measures:
    variant = run["variants"][name]
    last = variant["steps"][-1]
    classes = sum(run["tasks"][: len(variant["steps"])])
    means = ("acc_all", "acc_avg", "forgetting", "top5", "acc_all_with_dev")
    measures = {
        **{key: variant.get(key) for key in means},
        **{key: run[key] for key in ("exemplar_bytes", "seconds")},
        "parameters": variant.get("parameters", run["parameters"]),
        # Older results lack it, but have the accuracies that it comes from.
        "backward_transfer": backward_transfer([step["task_acc"] for step in variant["steps"]]),
        "final": last["acc_all"],
        "final_avg": last["acc_avg"],
        "final_with_dev": last.get("acc_all_with_dev"),
        "bytes_per_class": (run["exemplar_bytes"] + run["statistics_bytes"]) / classes,
    }
    method = built_in(run["method"])
    if method and not method.shelves:  # It reads every old image, so no memory describes it.
        del measures["exemplar_bytes"], measures["bytes_per_class"]
    return measures


def _mean_measures(runs: Sequence[Results], name: str) -> Measures:
    each = [_measures(run, name) for run in runs]
    return {key: mean_of_known([one[key] for one in each]) for key in each[0]}


def _status(run: Results) -> str:
    return "measured" if run["finished"] else "unfinished"


def of_protocol(protocol: Protocol) -> Table:
    rows = []
    known: dict[str, Measures] = {}
    for group in protocol.groups:
        first = group.runs[0]
        for name in first["variants"]:
            samples = [_mean_measures(runs, name) for runs in group.samples]
            rows.append(Row(group.name, name, _status(first), samples, len(group.runs)))
        known |= published.figures_for(first)
    rows += [Row(name, "", "published", [values]) for name, values in known.items()]
    return Table(protocol.title, rows)


def of_history(history: History) -> Table:
    rows = []
    for run in history.runs:
        variant = next(iter(run["variants"]))
        release = {key: run.get("release", {}).get(key) for key in _OF_A_RELEASE}
        measures = {**_measures(run, variant), **release, "classes": len(run["classes"])}
        told = ", ".join(filter(None, [run["command"], "" if run["finished"] else "UNFINISHED"]))
        name = run["path"].name + (f" ({told})" if told else "")
        rows.append(Row(name, variant, _status(run), [measures]))
    return Table(history.title, rows, is_history=True)


def of_unstarted(runs: Sequence[Results]) -> Table:
    names = (f"{run['method']} (UNFINISHED: {run['path'].name})" for run in runs)
    return Table("No step finished yet", [Row(name, "", "unfinished", []) for name in names])


def markdown_text(text: str) -> str:
    return re.sub(r"([\\|*`<>\[\]&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def as_markdown(table: Table) -> str:
    headings, *body = ([markdown_text(cell) for cell in line] for line in table.cells())
    align = ["left"] * 2 + ["right"] * (len(headings) - 2)
    text = tabulate(body, headings, "pipe", disable_numparse=True, colalign=align)
    return f"### {markdown_text(table.title)}\n\n{text}\n"


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _latex_float(caption: str, alignment: str, headings: list[str], body: list[str]) -> str:
    lines = [
        r"\begin{table*}  % Needs the packages booktabs and graphicx.",
        rf"\caption{{{_latex_text(caption)}}}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", *headings, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def as_latex(table: Table) -> str:
    """The main columns that hold a figure. Long names wrap, and a long table is several floats."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(_latex_text, cells)) + r" \\"

    columns = [c for c in table.columns if c in _ON_A_PAGE and any(r.cell(c) for r in table.rows)]
    first, *rows = table.cells(columns)
    names = [(name, "") for name in first[: len(first) - len(columns)]]
    headings = list(map(line, zip(*names, *(_ON_A_PAGE[column] for column in columns))))
    pages: list[list[str]] = [[]]
    for name, *cells in rows:
        opening, *rest = textwrap.wrap(name, _LETTERS_ON_A_LINE) or [""]
        lines = [line([opening, *cells]), *(r"\quad " + line([part]) for part in rest)]
        if pages[-1] and len(pages[-1]) + len(lines) > _LINES_ON_A_PAGE:
            pages.append([])
        pages[-1] += lines
    alignment = "ll" + "r" * (len(first) - 2)
    return "\n".join(
        _latex_float(table.title + (", continued" if index else ""), alignment, headings, body)
        for index, body in enumerate(pages)
    )


def as_csv(tables: Sequence[Table]) -> str:
    def text(cell: str) -> str:  # A spreadsheet would run a cell that starts like a formula.
        return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell

    writer = csv.writer(content := io.StringIO())
    numbers = [name + suffix for name in _COLUMNS for suffix in ("", "_deviation")]
    writer.writerow(["protocol", "method", "variant", "status", "runs", *numbers])
    for table in tables:
        for row in table.rows:
            values = [v and round(v, 4) for name in _COLUMNS for v in row.summary(name)]
            count = "" if row.status == "published" else row.runs
            names = map(text, (table.title, row.method, row.variant, row.status))
            writer.writerow([*names, count, *values])
    return content.getvalue()
