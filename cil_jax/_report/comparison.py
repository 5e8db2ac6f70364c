"""`report`: tables and plots that set runs side by side."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from cil_jax._methods import built_in
from cil_jax._report import grouping, plots, tables
from cil_jax._storage import fileio

_NOTE = (
    "Acc_all and Acc_avg are means over the steps, base included, in percent on the test split; "
    "± is the sample deviation over runs. Published rows are quoted, not measured: their "
    "networks, class orders and test splits are their authors'.\n"
)


def _trade_off(groups: Sequence[grouping.Group]) -> Figure | None:
    curves = {}
    points = {}
    for group in groups:
        variants = group.runs[0]["variants"]
        last = {
            name: [run["variants"][name]["steps"][-1] for run in group.runs] for name in variants
        }
        method = built_in(group.runs[0]["method"])
        default = next(iter(last.values()))
        # Only a method that chooses its operating points has a curve to place them on.
        if not (method and method.uses_dev) or "trade_off" not in default[0]:
            continue
        swept = np.array([step["trade_off"] for step in default], float)
        curves[group.name] = swept.mean(0)[:, 1:]
        points[group.name] = {
            name: np.array([[s["base_acc"], s["novel_acc"]] for s in steps], float).mean(0)
            for name, steps in last.items()
        }
    return plots.trade_off(curves, points) if curves else None


def _figures(protocol: grouping.Protocol, suffix: str) -> Iterator[tuple[str, Figure]]:
    curves = {}
    for group in protocol.groups:
        variant, *others = group.runs[0]["variants"]
        name = f"{group.name}, {variant}" if others else group.name
        curves[name] = [run["variants"][variant] for run in group.runs]
    yield f"accuracy{suffix}", plots.by_step(curves, protocol.groups[0].runs[0]["tasks"])
    if figure := _trade_off(protocol.groups):
        yield f"trade_off{suffix}", figure


def _matrices(runs: Sequence[grouping.Results]) -> Iterator[tuple[str, Figure]]:
    names = [re.sub(r"[^\w.-]", "_", run["path"].name) for run in runs]
    for index, (name, run) in enumerate(zip(names, runs)):
        for variant, found in list(run["variants"].items())[:1]:
            unique = name if names.count(name) == 1 else f"{name}_{index + 1}"
            title = f"{run['path'].name}, {variant}"
            yield f"tasks_{unique}", plots.task_matrix(found["steps"], title)


def write(paths: Sequence[str], out: epath.Path) -> str:
    """Writes everything into `out`, and returns the Markdown."""
    runs = grouping.read_all(paths)
    protocols = grouping.protocols_of(runs)
    titled = [(protocol.title, tables.rows_of(protocol)) for protocol in protocols]
    if waiting := [run for run in runs if not run["variants"]]:
        names = (f"{run['method']} (UNFINISHED: {run['path'].name})" for run in waiting)
        titled.append(
            ("No step finished yet", [tables.Row(n, "", "unfinished", [{}]) for n in names])
        )
    markdown = "\n".join([*(tables.as_markdown(*table) for table in titled), _NOTE])
    fileio.make_folder(out)
    fileio.write_whole(out / "table.md", markdown)
    fileio.write_whole(out / "table.tex", "\n".join(tables.as_latex(*table) for table in titled))
    fileio.write_whole(out / "table.csv", tables.as_csv(titled))
    drawings = [_figures(p, f"_{i}" if protocols[1:] else "") for i, p in enumerate(protocols, 1)]
    for drawing in (*drawings, _matrices(runs)):
        for name, figure in drawing:
            for kind in ("png", "pdf"):
                fileio.write_whole(out / f"{name}.{kind}", plots.rendered(figure, kind))
    return markdown
