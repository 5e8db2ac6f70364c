"""The public face of a finished run."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cil_jax._errors import GateFailed, InputError
from cil_jax._inference import evaluation_figures, familiarity, inputs
from cil_jax._inference.evaluating import TestSet
from cil_jax._inference.gates import Gates
from cil_jax._inference.onnx import exporting
from cil_jax._inference.predictor import Predictor, softmax
from cil_jax._run.store import learned_images, verdict
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


class _Answer(NamedTuple):
    path: str | None
    probabilities: np.ndarray
    familiarity: float


class _Broken(NamedTuple):
    path: str | None
    position: int
    reason: str


def _path_of(image: inputs.Picture) -> str | None:
    return image if isinstance(image, str) else None


def _refuse(broken: list[_Broken]) -> None:
    if lines := "".join(f"\n  '{one.path or one.position}': {one.reason}" for one in broken):
        raise InputError(f"These images are broken. Remove or replace them:{lines}")


def _answers(
    predictor: Predictor, scale: familiarity.Scale, images: object
) -> Iterator[_Answer | _Broken]:
    pictures = list(inputs.pictures_in(images))
    paths = list(map(_path_of, pictures))
    view = functools.partial(inputs.view_of, predictor.transform)
    for broken, readable, views in inputs.in_chunks(pictures, view):
        found: dict[int, _Answer | _Broken] = {i: _Broken(paths[i], i, broken[i]) for i in broken}
        if readable:
            logits, rating, lead = predictor.scored(views)
            rated = scale.familiarity(rating, views, lead).tolist()
            for position, probabilities, value in zip(readable, softmax(logits), rated):
                found[position] = _Answer(paths[position], probabilities, value)
        yield from (found[position] for position in sorted(found))


def _raising_last(answers: Iterator[_Answer | _Broken]) -> Iterator[_Answer]:
    broken = []
    for answer in answers:
        if isinstance(answer, _Broken):
            broken.append(answer)
        else:
            yield answer
    _refuse(broken)


class Model:
    """One decision rule of a finished run. `cil_jax.load` makes it.

    `images` is a file or a folder, a file's bytes, an open file, a PIL image, a uint8 array
    [height, width, 3], a batch of such arrays, or a list of any of these. Each gets the test
    transform of training.
    """

    def __init__(self, predictor: Predictor) -> None:
        # All that predicting, evaluating and exporting need is read now, since a server's folder
        # may be replaced under it. The held-out pixels, which may be gigabytes, are left.
        self._predictor = predictor
        self._scale = familiarity.scale_for(predictor)
        self._gate_failures = verdict.failures_in(verdict.verdict_of(predictor.run))
        predictor.run.identity()
        if learned_images.entry_names(predictor.run.state):
            _ = predictor.learned

    @property
    def classes(self) -> list[str]:
        """The class names in label order."""
        return list(self._predictor.classes)

    def probabilities(self, images: object) -> np.ndarray:
        """Float32 [images, classes]."""
        answers = _raising_last(_answers(self._predictor, familiarity.Scale(), images))
        rows = [answer.probabilities for answer in answers]
        return np.array(rows, np.float32).reshape(-1, len(self._predictor.classes))

    def embed(self, images: object) -> np.ndarray:
        """The features that the model's head reads, for search or clustering.

        Args:
            images: See the class.

        Returns:
            Float32 [images, features]. Those of `probe` stay the same through additions. Fusion's
            and DER's gain a branch's with each.
        """
        given = list(inputs.pictures_in(images))
        view = functools.partial(inputs.view_of, self._predictor.transform)
        parts = []
        broken: list[_Broken] = []
        for reasons, _, views in inputs.in_chunks(given, view):
            broken += [_Broken(_path_of(given[i]), i, reason) for i, reason in reasons.items()]
            parts += [] if broken else [self._predictor.features(views)]
        _refuse(broken)
        return np.concatenate(parts) if parts else self._predictor.features(np.zeros(0))

    def _predictions(
        self, images: object, top_k: int, keep_broken: bool = False
    ) -> Iterator[dict[str, Any]]:
        if not isinstance(top_k, int | np.integer) or top_k < 1:
            raise InputError(f"top_k can't be {top_k!r}. Give 1 or more.")
        answers = _answers(self._predictor, self._scale, images)
        for answer in answers if keep_broken else _raising_last(answers):
            if isinstance(answer, _Broken):
                yield {"path": answer.path, "error": answer.reason}
                continue
            best = np.argsort(-answer.probabilities, kind="stable")[:top_k]
            yield {
                "path": answer.path,
                "classes": [self._predictor.classes[label] for label in best],
                "probabilities": answer.probabilities[best].tolist(),
                "known": answer.familiarity >= self._predictor.threshold,
                "familiarity": answer.familiarity,
            }

    def predict(
        self, images: object, top_k: int = 5, *, keep_broken: bool = False
    ) -> list[dict[str, Any]]:
        """A row for each image, in order.

        Args:
            images: See the class.
            top_k: How many classes a row lists.
            keep_broken: Give a broken image the row {"path", "error"}, instead of raising.

        Returns:
            Rows of `path` (None unless it was given as one), the best `classes`, their
            `probabilities`, `familiarity`, and whether that makes the picture `known`.
        """
        return list(self._predictions(images, top_k, keep_broken))

    def _familiarity_of(self, images: object) -> np.ndarray:
        values = []
        for answer in _answers(self._predictor, self._scale, images):
            if isinstance(answer, _Broken):
                _log.warning("Skipping the broken image '%s': %s", answer.path, answer.reason)
            else:
                values.append(answer.familiarity)
        if not values:
            raise InputError("None of the unknown pictures can be read. Give others.")
        return np.array(values)

    def evaluate(
        self,
        folder: fileio.PathLike,
        *,
        unknown: object = None,
        min_accuracy: float | None = None,
        min_class_accuracy: float | None = None,
        html: fileio.PathLike | None = None,
    ) -> dict[str, Any]:
        """Measures the model on labelled photos.

        Args:
            folder: Class folders, or a table of paths and labels. Copies of training images are
                left out, and named under `trained_on`.
            unknown: Images of none of the classes, to measure how well they are rejected.
            min_accuracy: A gate, in percent.
            min_class_accuracy: A gate on every class that has a photo here, in percent.
            html: A file to write a page to, with thumbnails of the worst mistakes.

        Returns:
            `accuracy` in percent over the `images`, `calibration_error` and more. `failures` has
            a sentence for each gate that failed.
        """
        gates = Gates(min_accuracy=min_accuracy, min_class_accuracy=min_class_accuracy)
        page = None if html is None else evaluation_figures.page_path(html)
        test = TestSet.unseen_by(self._predictor, folder)
        rated = None if unknown is None else self._familiarity_of(unknown)
        (tested,) = test.test([self._predictor], None if unknown is None else self._scale)
        found = evaluation_figures.figures(self._predictor, test, tested, rated, gates)
        if page:
            evaluation_figures.write_page(page, self._predictor, tested, found, gates)
        return found

    def export(
        self,
        path: fileio.PathLike,
        precision: str = "float32",
        *,
        test: fileio.PathLike | None = None,
        despite_gate: bool = False,
    ) -> float:
        """Writes an ONNX model, if onnxruntime's answers agree with this one's.

        Args:
            path: The file to write.
            precision: Of its weights: "float32", "float16" or "int8".
            test: Labelled photos, on which the file must lose under a point of accuracy.
            despite_gate: Export a run that failed a gate, instead of raising `GateFailed`.

        Returns:
            The largest difference in a probability that the check found.
        """
        return self._export(path, precision, test, despite_gate).difference

    def _export(
        self, path: fileio.PathLike, precision: str, test: fileio.PathLike | None, despite: bool
    ) -> exporting.Exported:
        run = self._predictor.run
        if self._gate_failures and not despite:
            raise GateFailed(
                f"'{run.path}' failed a gate, or comes from a run that did, so nothing was "
                f"written. {' '.join(self._gate_failures)} To export it anyway, give "
                "--despite_gate."
            )
        return exporting.export(self._predictor, self._scale, path, precision, test)
