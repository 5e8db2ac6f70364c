"""`report`: tables, plots and a page that set runs side by side."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from cil_jax._methods import built_in
from cil_jax._report import grouping, histories, output_folder, pages, plots, tables

_NOTE = (
    "Acc_all, Acc_avg and Top-5 are means over the steps, base included, in percent on the test "
    "split. The whole test set has the development split too, so a method that tunes on that has "
    "no such figure. ± is the sample deviation over runs, or over class orders where the title "
    "says so. Published rows are quoted, not measured: their networks, class orders and test "
    "splits are their authors'."
)
_LONGEST_FILE_NAME = 50  # Characters, of up to four bytes each.


class _Drawing(NamedTuple):
    file: str
    description: str
    figure: Figure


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


def _mean_steps(variants: plots.Runs) -> dict[str, list[dict[str, float]]]:
    def mean(steps: Sequence[Mapping[str, float]], metric: str) -> float:
        return np.array([step[metric] for step in steps], float).mean()

    by_step = zip(*(variant["steps"] for variant in variants))
    return {"steps": [{m: mean(steps, m) for m in plots.METRICS} for steps in by_step]}


def _comparing(protocol: grouping.Protocol, suffix: str) -> Iterator[_Drawing]:
    curves = {}
    for group in protocol.groups:
        variant, *others = group.runs[0]["variants"]
        name = f"{group.name}, {variant}" if others else group.name
        samples = ([run["variants"][variant] for run in runs] for runs in group.samples)
        curves[name] = list(map(_mean_steps, samples))
    by_step = plots.by_step(curves, protocol.first["tasks"])
    yield _Drawing(f"accuracy{suffix}", "Accuracy against the classes seen", by_step)
    if figure := _trade_off(protocol.groups):
        yield _Drawing(f"trade_off{suffix}", "Novel against base classes' accuracy", figure)


def _retracing(history: histories.History, suffix: str) -> Iterator[_Drawing]:
    steps = [grouping.default_variant(run)["steps"][-1] for run in history.runs]
    new_classes = np.diff([len(run["classes"]) for run in history.runs], prepend=0).tolist()
    figure = plots.by_step({history.title: [{"steps": steps}]}, new_classes)
    yield _Drawing(f"history{suffix}", "Each run's accuracy against its classes", figure)


def _matrices(runs: Sequence[grouping.Results]) -> Iterator[_Drawing]:
    names = [re.sub(r"[^\w.-]", "_", run["path"].name)[:_LONGEST_FILE_NAME] for run in runs]
    for index, (name, run) in enumerate(zip(names, runs)):
        for variant, found in list(run["variants"].items())[:1]:
            unique = name if names.count(name) == 1 else f"{name}_{index + 1}"
            title = f"{run['path'].name}, {variant}"
            yield _Drawing(f"tasks_{unique}", title, plots.task_matrix(found["steps"], title))


def _rendered(drawings: Iterable[_Drawing], files: dict[str, bytes]) -> list[tuple[str, str]]:
    """Adds each to `files` as PNG and PDF, and returns its description and source for the page."""
    pictures = []
    for name, description, figure in drawings:
        files |= {f"{name}.{kind}": plots.rendered(figure, kind) for kind in ("png", "pdf")}
        pictures.append((description, pages.inline(files[f"{name}.png"])))
    return pictures


def _suffixes(things: Sequence[object], stem: str = "") -> list[str]:
    return [f"{stem}_{i + 1}" if things[1:] else stem for i in range(len(things))]


def _sections(
    runs: Sequence[grouping.Results], chains: Sequence[histories.History]
) -> Iterator[tuple[tables.Table, Iterable[_Drawing]]]:
    protocols = [p for p in grouping.protocols_of(runs) if not histories.adds_nothing(p, chains)]
    means = grouping.over_class_orders(protocols)
    for listed, stem in ((means, "_over_orders"), (protocols, "")):
        for protocol, suffix in zip(listed, _suffixes(listed, stem)):
            yield tables.of_protocol(protocol), _comparing(protocol, suffix)
    for history, suffix in zip(chains, _suffixes(chains)):
        yield tables.of_history(history), _retracing(history, suffix)
    if waiting := [run for run in runs if not run["variants"]]:
        yield tables.of_unstarted(waiting), []


def write(paths: Sequence[str], out: epath.Path, failed: Mapping[str, str] | None = None) -> str:
    """Writes everything into `out`, and returns the Markdown. `failed` has a sweep's reasons."""
    failed = failed or {}
    runs = grouping.read_all(paths)
    chains = histories.histories_of(runs)
    sections = list(_sections(runs, chains))
    listed = [table for table, _ in sections]
    missing = (f"{name} failed, and is in no table." for name in failed)
    remarks = [*map(tables.markdown_text, missing), _NOTE]
    markdown = "\n".join([*map(tables.as_markdown, listed), *(f"{line}\n" for line in remarks)])
    files: dict[str, bytes] = {}
    past = {run["path"] for history in chains for run in history.runs[:-1]}
    page = pages.render(
        "report.html",
        runs=len(runs),
        failed=failed,
        note=_NOTE,
        sections=[(table, _rendered(drawings, files)) for table, drawings in sections],
        matrices=_rendered(_matrices([run for run in runs if run["path"] not in past]), files),
    )
    texts = {
        "table.md": markdown,
        "table.tex": "\n".join(map(tables.as_latex, listed)),
        "table.csv": tables.as_csv(listed),
        "report.html": page,
    }
    files |= {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    output_folder.write_all(out, files)
    return markdown
