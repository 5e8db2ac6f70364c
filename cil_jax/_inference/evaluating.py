"""Runs models over a user's labelled photos."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.images.cropping import centre_view
from cil_jax._data.images.transform import Transform
from cil_jax._data.sources.catalog import (
    TEST,
    TRAIN,
    assign_splits,
    spelled_alike,
    with_whole_test_set,
)
from cil_jax._data.sources.opening import open_data
from cil_jax._errors import InputError, some_of
from cil_jax._inference import inputs
from cil_jax._inference.familiarity import Scale
from cil_jax._inference.predictor import Predictor, scoring_together, softmax
from cil_jax._run.store.learned_images import Learned
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Tested:
    """One model's answers. Each array has a row for each photo."""

    labels: np.ndarray
    guesses: np.ndarray
    confidences: np.ndarray
    logits: np.ndarray | None = None  # Cross-validation keeps none.
    familiarity: np.ndarray | None = None
    image: Callable[[int], tuple[str, np.ndarray]] | None = None  # A row's name and test view.

    @classmethod
    def of(cls, labels: np.ndarray, logits: np.ndarray) -> "Tested":
        return cls(labels, logits.argmax(1), softmax(logits).max(1), logits)

    @property
    def correct(self) -> np.ndarray:
        return self.guesses == self.labels


class TestSet:
    """The photos of `data` whose class is among `classes`. Others are named and left out."""

    def __init__(
        self, data: fileio.PathLike, classes: Sequence[str], dev_from: str = "test"
    ) -> None:
        self.catalog = catalog = open_data(data)
        label_of = {name: label for label, name in enumerate(classes)}
        self.labels = np.array([label_of.get(name, -1) for name in catalog.classes])[catalog.labels]
        wanted = np.ones(len(self.labels), bool)
        if TRAIN in catalog.splits and (catalog.splits != TRAIN).any():
            _log.info("'%s' has splits, so only its test split is scored, as in training", data)
            splits = assign_splits(catalog, 0)
            splits = with_whole_test_set(catalog, splits, 0) if dev_from == "train" else splits
            wanted = splits == TEST
        unknown_images = np.unique(catalog.labels[wanted & (self.labels < 0)])
        self.unknown_classes = [catalog.classes[label] for label in unknown_images]
        for known, given in spelled_alike([*classes, *self.unknown_classes]):
            if known in label_of and given not in label_of:
                raise InputError(
                    f"'{data}' has the class {given!r}, which the model knows as {known!r}. Spell "
                    "it as the model does."
                )
        self.rows: list[int] = np.flatnonzero(wanted & (self.labels >= 0)).tolist()
        self.given_classes = [classes[label] for label in np.unique(self.labels[self.rows])]
        self.trained_on: list[str] = []  # The names of the images that were left out for it.
        self.broken: dict[str, str] = {}
        self._useless = InputError(
            f"'{data}' has no readable image of a known class: its folders are "
            f"{some_of(catalog.classes)}. Name them as the model does: {some_of(classes)}."
        )
        if not self.rows:
            raise self._useless
        if self.unknown_classes:
            unknown = some_of(self.unknown_classes, 20)
            _log.warning("Left out, because the model doesn't know them: %s", unknown)

    @classmethod
    def unseen_by(cls, predictor: Predictor, data: fileio.PathLike) -> "TestSet":
        images = cls(data, predictor.classes, predictor.run.manifest.settings.data.dev_from)
        images.leave_out(predictor.learned, predictor.transform)
        return images

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        """Of its `rows`, before any is left out."""
        return matching.of_files(self.catalog.read, self.rows)

    def leave_out(self, learned: Learned, transform: Transform) -> None:
        """An image that was trained on would flatter the model, and so would any copy of it."""
        trained = learned[learned.trained]
        if trained.of_view.any():
            _log.warning(
                "This run began before runs kept fingerprints, so it knows only its exemplars. "
                "Make sure that '%s' has none of its other training photos",
                self.catalog.path,
            )
        found = trained.rows_like(self.fingerprints, self.catalog.read, self.rows, transform)
        self.trained_on = [self.catalog.names[row] for row, hit in zip(self.rows, found) if hit]
        self.rows = [row for row, hit in zip(self.rows, found) if not hit]
        names = some_of(self.trained_on)
        if not self.rows:
            raise InputError(
                f"Every photo of '{self.catalog.path}' is a training photo, or a copy of one: "
                f"{names}. Give others."
            )
        if count := len(self.trained_on):
            _log.warning("%d test photo(s) are trained on, and are left out: %s", count, names)

    def batches(
        self, transform: Transform, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Test views and their rows, of all the photos or of some, less the broken ones."""
        rows = self.rows if rows is None else rows
        any_read = False
        for batch in inputs.catalog_views(transform, self.catalog, rows, self.broken):
            any_read = True
            yield batch
        if not any_read:
            raise self._useless

    def test(self, predictors: Sequence[Predictor], scale: Scale | None = None) -> list[Tested]:
        """Each predictor's answers. With a `scale`, the last's have their familiarity."""
        transform = predictors[0].transform
        score = scoring_together(predictors)
        rows: list[int] = []
        chunks = []
        familiarity = []
        for views, read in self.batches(transform):
            rows += read
            chunks.append(score(views))
            _, rating, lead = chunks[-1][-1]
            familiarity += [scale.familiarity(rating, views, lead)] if scale else []

        def image(index: int) -> tuple[str, np.ndarray]:
            content = self.catalog.read(rows[index])
            return self.catalog.names[rows[index]], centre_view(transform, content)

        *others, last = (
            Tested.of(self.labels[rows], np.concatenate([scored.logits for scored in parts]))
            for parts in zip(*chunks)
        )
        rated = np.concatenate(familiarity) if scale else None
        return [*others, dataclasses.replace(last, familiarity=rated, image=image)]
