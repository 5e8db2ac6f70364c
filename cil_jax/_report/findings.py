"""What the pages show of a model's answers: each class, the confusions, the worst mistakes."""

import collections
import datetime
from collections.abc import Sequence
from typing import TypedDict

import cv2
import numpy as np
import simplejpeg

from cil_jax._inference.evaluating import Tested
from cil_jax._math import confidence, metrics
from cil_jax._report import pages

_CONFUSIONS = 10
_MISTAKES = 18
_THUMBNAIL = 160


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
    """The surest wrong answer of each class that has one, with its photo; none without photos."""
    if tested.photo is None:
        return []
    wrong = np.flatnonzero(~tested.correct)
    surest: dict[int, int] = {}
    for row in wrong[np.argsort(-tested.confidences[wrong], kind="stable")].tolist():
        surest.setdefault(tested.labels[row], row)
    shown = []
    for row in list(surest.values())[:_MISTAKES]:
        name, view = tested.photo(row)
        small = cv2.resize(view, (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA)
        shown.append(
            {
                "name": name,
                "picture": pages.inline(simplejpeg.encode_jpeg(small), "jpeg"),
                "truth": classes[tested.labels[row]],
                "guess": classes[tested.guesses[row]],
                "confidence": tested.confidences[row],
            }
        )
    return shown


def now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
