"""Figures sized for a paper's column. None touches pyplot's global state."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_MARKERS = "osD^v<>P*"
_DASHES = ("-", "--", ":", "-.")
METRICS = ("acc_all", "acc_avg")
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # Names are text, whatever dollar signs they hold.
    "text.usetex": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "cil_jax",
}
Runs = Sequence[Mapping[str, Any]]  # One variant's results in each run of a group.


def _look(index: int) -> dict[str, Any]:
    colour = _COLOURS[index % len(_COLOURS)]
    marker = _MARKERS[index % len(_MARKERS)]
    dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
    return {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.3, "ls": dashes}


def _label(name: str, width: int = 30) -> str:
    """A user's name in short lines, with the code of any character that the font lacks.

    Matplotlib's own wrapping reads dollar signs as mathematics, whatever the style says.
    """
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    drawn = (c if c.isprintable() and font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in name)
    text = textwrap.fill("".join(drawn), width, max_lines=4, placeholder="…")
    return f" {text}" if text.startswith("_") else text  # A legend would leave it out.


@matplotlib.rc_context(_STYLE)
def rendered(figure: Figure, kind: str) -> bytes:
    undated: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    figure.savefig(content := io.BytesIO(), format=kind, dpi=200, metadata=undated)
    return content.getvalue()


@matplotlib.rc_context(_STYLE)
def by_step(curves: Mapping[str, Runs], tasks: Sequence[int]) -> Figure:
    """Acc_all and Acc_avg against the classes seen, with a band of one deviation over runs."""
    labels = list(map(_label, curves))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure = Figure((7, 2.9 + 0.18 * -(-lines // 3)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2, sharey=True), METRICS):
        for index, runs in enumerate(curves.values()):
            values = np.array([[step[metric] for step in run["steps"]] for run in runs], float)
            seen = np.cumsum(tasks)[: values.shape[1]]
            mean = values.mean(0)
            axes.plot(seen, mean, **_look(index))
            if len(runs) > 1:
                spread = values.std(0, ddof=1)
                colour = _look(index)["color"]
                axes.fill_between(seen, mean - spread, mean + spread, fc=colour, alpha=0.15)
        axes.set(xlabel="Classes seen", ylabel=f"{metric.capitalize()} (%)")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25, linewidth=0.5)
    figure.legend(figure.axes[0].lines, labels, loc="outside lower center", ncols=3)
    return figure


@matplotlib.rc_context(_STYLE)
def task_matrix(steps: Sequence[Mapping[str, Any]], title: str) -> Figure:
    count = len(steps)
    matrix = np.array([s["task_acc"] + [None] * (count - len(s["task_acc"])) for s in steps], float)
    side = min(2.2 + 0.25 * count, 7)
    figure = Figure((side + 0.9, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(matrix, "viridis", vmin=0, vmax=100), label="Accuracy (%)")
    for step, task in np.argwhere(np.isfinite(matrix)) if count <= 16 else ():
        value = matrix[step, task]
        ink = "black" if value > 60 else "white"
        axes.text(task, step, f"{value:.0f}", ha="center", va="center", color=ink, size=8)
    axes.set(xlabel="Task", ylabel="After step")
    axes.set_title(_label(title, round(11 * side)), size=9)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    return figure


@matplotlib.rc_context(_STYLE)
def trade_off(
    curves: Mapping[str, np.ndarray],
    points: Mapping[str, Mapping[str, np.ndarray]],
    old: str = "Base",
    new: str = "Novel",
) -> Figure:
    """Each curve is [offsets, 2] of (old, new) accuracy. `points` marks named ones beside it."""
    figure = Figure((4.6, 3.6), layout="constrained")
    axes = figure.subplots()
    marked = {}
    for index, (name, curve) in enumerate(curves.items()):
        colour = _look(index)["color"]
        axes.plot(*curve.T, color=colour, linewidth=1.3, label=_label(name, 50))
        for marker, (label, point) in zip(_MARKERS, points[name].items()):
            axes.plot(*point, marker, color=colour, markersize=5, markeredgecolor="white", mew=0.5)
            marked[label] = marker
    for label, marker in marked.items():
        axes.plot([], [], marker, color="grey", markersize=4, label=_label(label))
    axes.set(xlabel=f"{old} classes' accuracy (%)", ylabel=f"{new} classes' accuracy (%)")
    axes.grid(alpha=0.25, linewidth=0.5)
    axes.legend(loc="lower left", fontsize=8)
    return figure
