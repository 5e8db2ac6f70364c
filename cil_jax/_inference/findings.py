"""What the pages show of a model's answers: each class, the confusions, the worst mistakes."""

import collections
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from cil_jax._inference.evaluating import Tested
from cil_jax._math import confidence, metrics

_CONFUSIONS = 10
_MISTAKES = 18


class Share(TypedDict):
    """Percentages are None where there is no image."""

    accuracy: float | None
    interval: list[float] | None
    images: int


def share(correct: np.ndarray) -> Share:
    interval = confidence.interval(correct)
    return Share(accuracy=metrics.percent(correct), interval=interval, images=len(correct))


def by_class(tested: Tested, classes: Sequence[str]) -> dict[str, Share]:
    correct = tested.correct
    return {name: share(correct[tested.labels == label]) for label, name in enumerate(classes)}


def confusions(tested: Tested, classes: Sequence[str]) -> list[list[str | int]]:
    """Rows of the true class, the guess, how often, and out of how many."""
    wrong = ~tested.correct
    pairs = collections.Counter(zip(tested.labels[wrong], tested.guesses[wrong]))
    return [
        [classes[true], classes[guess], count, int((tested.labels == true).sum())]
        for (true, guess), count in pairs.most_common(_CONFUSIONS)
    ]


def mistakes(tested: Tested, classes: Sequence[str]) -> list[dict[str, object]]:
    """The surest wrong answer of each class that has one, with its view if that is at hand."""
    if tested.image is None:
        return []
    wrong = np.flatnonzero(~tested.correct)
    surest: dict[int, int] = {}
    for row in wrong[np.argsort(-tested.confidences[wrong], kind="stable")].tolist():
        surest.setdefault(tested.labels[row], row)
    shown = []
    for row in list(surest.values())[:_MISTAKES]:
        name, view = tested.image(row)
        shown.append(
            {
                "name": name,
                "view": view,
                "truth": classes[tested.labels[row]],
                "guess": classes[tested.guesses[row]],
                "confidence": tested.confidences[row],
            }
        )
    return shown
