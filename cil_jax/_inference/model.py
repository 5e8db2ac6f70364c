"""The public face of a finished run."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from cil_jax._data.catalog import TEST, TRAIN, assign_splits
from cil_jax._data.decoding import BrokenImage
from cil_jax._data.opening import open_data
from cil_jax._data.views import centre_view
from cil_jax._errors import InputError, some_of
from cil_jax._inference import inputs, onnx_export
from cil_jax._inference.decision import Decision, softmax
from cil_jax._math import metrics
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


def _scored(decision: Decision, images: object) -> Iterator[tuple[str | None, np.ndarray]]:
    """(path, probabilities) of each readable image. Broken ones are raised after the last."""
    pictures = list(inputs.pictures_in(images))
    broken = []
    found = decision.each(pictures, functools.partial(inputs.view_of, decision.transform))
    for position, (picture, logits) in enumerate(zip(pictures, found)):
        path = picture if isinstance(picture, str) else None
        if isinstance(logits, str):
            broken.append(f"\n  '{path or position}': {logits}")
        else:
            yield path, softmax(logits)
    if broken:
        raise InputError(f"These images are broken. Remove or replace them:{''.join(broken)}")


def predictions(decision: Decision, images: object, top_k: int) -> Iterator[dict[str, Any]]:
    if not isinstance(top_k, int | np.integer) or top_k < 1:
        raise InputError(f"top_k can't be {top_k!r}. Give 1 or more.")
    for path, probabilities in _scored(decision, images):
        best = np.argsort(-probabilities, kind="stable")[:top_k]
        classes = [decision.classes[label] for label in best]
        yield {"path": path, "classes": classes, "probabilities": probabilities[best].tolist()}


def evaluate(decision: Decision, folder: fileio.PathLike) -> dict[str, Any]:
    catalog = open_data(folder)
    label_of = {name: label for label, name in enumerate(decision.classes)}
    labels = np.array([label_of.get(name, -1) for name in catalog.classes])[catalog.labels]
    wanted = np.ones(len(labels), bool)
    if TRAIN in catalog.splits and (catalog.splits != TRAIN).any():
        _log.info("'%s' has splits, so only its test split is scored, as in training", folder)
        wanted = assign_splits(catalog, 0) == TEST
    unknown = [catalog.classes[i] for i in np.unique(catalog.labels[wanted & (labels < 0)])]

    def view(row: int) -> np.ndarray | str:
        try:
            return centre_view(decision.transform, catalog.read(row))
        except (BrokenImage, OSError) as error:
            return str(error)

    rows = np.flatnonzero(wanted & (labels >= 0)).tolist()
    ranks = {}
    broken = {}
    for row, logits in zip(rows, decision.each(rows, view)):
        if isinstance(logits, str):
            broken[catalog.names[row]] = logits
            _log.warning("Skipping the broken image '%s': %s", catalog.names[row], logits)
        else:
            ranks[row] = np.argsort(-logits, kind="stable").tolist().index(labels[row])
    if not ranks:
        raise InputError(
            f"'{folder}' has no readable image of a known class: its folders are "
            f"{some_of(catalog.classes)}. Name them as the model does: {some_of(decision.classes)}."
        )
    if unknown:
        _log.warning("Left out, because the model doesn't know them: %s", some_of(unknown, 20))
    rank = np.array(list(ranks.values()))
    labels = labels[list(ranks)]
    return {
        "accuracy": metrics.percent(rank == 0),
        "top5": metrics.percent(rank < 5),
        "images": len(rank),
        "variant": decision.variant,
        "per_class": {
            decision.classes[i]: metrics.percent(rank[labels == i] == 0) for i in np.unique(labels)
        },
        "unknown_classes": unknown,
        "broken_files": broken,
    }


class Model:
    """One decision rule of a finished run. `cil_jax.load` makes it.

    `images` is a file, a folder, a PIL image, a uint8 array [height, width, 3], a batch of such
    arrays, or a list of any of these. Each gets the test transform of training.
    """

    def __init__(self, decision: Decision) -> None:
        self._decision = decision

    @property
    def classes(self) -> list[str]:
        """The class names in label order."""
        return list(self._decision.classes)

    def probabilities(self, images: object) -> np.ndarray:
        """Float32 [images, classes]."""
        rows = [row for _, row in _scored(self._decision, images)]
        return np.array(rows, np.float32).reshape(-1, len(self._decision.classes))

    def predict(self, images: object, top_k: int = 5) -> list[dict[str, Any]]:
        """For each image its `path` (None for an array), best `classes` and `probabilities`."""
        return list(predictions(self._decision, images, top_k))

    def evaluate(self, folder: fileio.PathLike) -> dict[str, Any]:
        """`accuracy` in percent over the `images` of class folders, and more."""
        return evaluate(self._decision, folder)

    def export(self, path: fileio.PathLike) -> float:
        """Writes an ONNX model, and returns how far onnxruntime's probabilities are from ours."""
        return onnx_export.export(self._decision, path)
