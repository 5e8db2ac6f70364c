"""The host's half of the feed of images: which views a step sees, and the files' pixels."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.images import augment, cropping, trivial_augment
from cil_jax._data.images.decoding import BrokenImage, Encoded
from cil_jax._data.images.transform import (
    DRAWS,
    FLIP,
    WHOLE_PICTURE,
    Transform,
    centre_boxes,
    random_boxes,
    shifts,
)
from cil_jax._data.loader.feeds import Reports
from cil_jax._data.loader.samplers import Sampler
from cil_jax._math import randomness

TEST_VIEW = "test"
MIRRORED = "mirrored"
AUGMENTED = "augmented"


@dataclasses.dataclass(frozen=True)
class Viewing:
    """Which views of its images a stage sees."""

    transform: Transform
    kind: str
    seed: int
    small_sizes: tuple[tuple[int, int], ...] = ()  # Each size, and the step at which it ends.

    def size_at(self, step: int) -> int:
        if self.kind != AUGMENTED:
            return self.transform.view_size
        return next((n for n, end in self.small_sizes if step < end), self.transform.image_size)

    @property
    def from_canvases(self) -> bool:
        """Whether files become canvases too, so that holding them changes no view."""
        transform = self.transform
        return (
            self.kind == AUGMENTED and transform.keeps_whole_picture and transform.canvas_size > 0
        )


class LoadedImages(NamedTuple):
    """A streamed row gathers zeros, and a held row streams zeros. What a stage lacks is None."""

    labels: np.ndarray
    tasks: np.ndarray
    weights: np.ndarray
    sampled: np.ndarray  # [batch, 2]: each image's row in the data, and its view.
    pixels: np.ndarray | None = None  # Streamed, and cropped already.
    canvases: np.ndarray | None = None  # Streamed.
    rows: np.ndarray | None = None  # Of the held canvases; -1 for a streamed image.
    boxes: np.ndarray | None = None
    flip: np.ndarray | None = None
    jitter: augment.JitterPlan | None = None
    trivial: trivial_augment.TrivialPlan | None = None
    erased: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class _Notes:
    """What reading a step's files found, by position in its batch."""

    first_view: np.ndarray  # [batch]
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    fingerprints: dict[int, bytes] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ImageLoader:
    sampler: Sampler
    part: slice
    viewing: Viewing
    labels: np.ndarray
    tasks: np.ndarray
    ids: np.ndarray
    file_rows: np.ndarray  # -1 for a held image.
    canvas_rows: np.ndarray  # -1 for a streamed image.
    shapes: np.ndarray  # [images, 2]: zeros if unknown or a centre view, and -1 if broken.
    read: Callable[[int], bytes] | None  # If any image is streamed.
    known_whole: bool
    holds: bool
    fingerprinted: np.ndarray | None = None  # [files]: those whose fingerprints are wanted.

    def __call__(self, step: int) -> tuple[LoadedImages, Reports]:
        indices = self.sampler[step].part(self.part)
        draws = randomness.uniforms(self.viewing.seed, self.ids[indices.rows], indices.views, DRAWS)
        shapes = self.shapes[indices.rows]
        weights = (indices.weights * (shapes[:, 0] >= 0)).astype(np.float32)
        sampled = np.stack([indices.rows, indices.views], 1).astype(np.int32)
        loaded = LoadedImages(self.labels[indices.rows], self.tasks[indices.rows], weights, sampled)
        files = self.file_rows[indices.rows]
        notes = _Notes(indices.views == 0)
        if self.read and self.viewing.from_canvases:
            loaded = loaded._replace(canvases=self._canvases(files, shapes, notes))
        elif self.read:
            wanted = files if self.viewing.kind == AUGMENTED else np.where(weights > 0, files, -1)
            size = self.viewing.size_at(step)
            loaded = loaded._replace(pixels=self._pixels(wanted, draws, size, notes))
        weights[list(notes.failures)] = 0
        if self.holds:
            loaded = loaded._replace(rows=self.canvas_rows[indices.rows])
        if self.holds or loaded.canvases is not None:
            loaded = loaded._replace(boxes=self._boxes(shapes, draws).astype(np.float32))
        noted: dict[int, str | bytes] = {**notes.fingerprints, **notes.failures}
        reports = [(int(files[i]), noted[i]) for i in sorted(noted)]
        return self._with_changes(loaded, draws, indices.views), reports

    def _boxes(self, shapes: np.ndarray, draws: np.ndarray) -> np.ndarray:
        known = np.maximum(shapes, 1).astype(np.int64)
        if self.viewing.kind == AUGMENTED:
            return random_boxes(self.viewing.transform, known, draws)
        return np.where(
            shapes[:, :1] > 0, centre_boxes(self.viewing.transform, known), WHOLE_PICTURE
        )

    def _with_changes(
        self, loaded: LoadedImages, draws: np.ndarray, view: np.ndarray
    ) -> LoadedImages:
        transform = self.viewing.transform
        if self.viewing.kind != AUGMENTED:
            return loaded._replace(flip=view % 2 == 1 if self.viewing.kind == MIRRORED else None)
        return loaded._replace(
            flip=draws[:, FLIP] < 0.5 if transform.flip else None,
            jitter=augment.jitter_plan(transform, draws) if any(transform.jitter) else None,
            trivial=trivial_augment.plan(draws) if transform.trivial_augment else None,
            erased=augment.erasing_plan(transform, draws) if transform.erasing else None,
        )

    def _each_file(
        self, files: np.ndarray, use: Callable[[int, Encoded], None], notes: _Notes
    ) -> None:
        assert self.read
        for i, file in enumerate(files.tolist()):
            try:
                if file < 0:
                    continue
                use(i, image := Encoded(self.read(file)))
                if (
                    notes.first_view[i]
                    and self.fingerprinted is not None
                    and self.fingerprinted[file]
                ):
                    notes.fingerprints[i] = matching.of_image(image)
            except BrokenImage as error:
                notes.failures[i] = str(error)

    def _canvases(self, files: np.ndarray, shapes: np.ndarray, notes: _Notes) -> np.ndarray:
        """Also fills in the files' `shapes`."""
        side = self.viewing.transform.canvas_side
        canvases = np.zeros((len(files), side, side, 3), np.uint8)

        def squeeze(i: int, content: Encoded) -> None:
            canvases[i], shapes[i] = cropping.canvas_of(self.viewing.transform, content)

        self._each_file(files, squeeze, notes)
        return canvases

    def _pixels(self, files: np.ndarray, draws: np.ndarray, size: int, notes: _Notes) -> np.ndarray:
        transform = self.viewing.transform
        pixels = np.empty((len(files), size, size, 3), np.uint8)
        if self.viewing.kind == AUGMENTED and transform.keeps_whole_picture:
            self._cut_crops(files, draws, pixels, notes)
        else:
            self._cut_centres(files, draws, pixels, notes)
        pixels[files < 0] = 0
        pixels[list(notes.failures)] = 0
        return pixels

    def _cut_centres(
        self, files: np.ndarray, draws: np.ndarray, pixels: np.ndarray, notes: _Notes
    ) -> None:
        transform = self.viewing.transform
        moves = shifts(transform, draws)

        def cut(i: int, content: Encoded) -> None:
            if self.viewing.kind == AUGMENTED:
                cropping.cut_shifted(transform, content, moves[i], pixels[i])
            else:
                pixels[i] = cropping.centre_view(transform, content)

        self._each_file(files, cut, notes)

    def _cut_crops(
        self, files: np.ndarray, draws: np.ndarray, pixels: np.ndarray, notes: _Notes
    ) -> None:
        """Reads the headers first, since a crop decides how much of its file to decode."""
        pictures: dict[int, Encoded] = {}
        shapes = np.ones((len(files), 2), np.int64)

        def read_header(i: int, content: Encoded) -> None:
            pictures[i] = content
            shapes[i] = pictures[i].shape

        self._each_file(files, read_header, notes)
        boxes = random_boxes(self.viewing.transform, shapes, draws).tolist()
        for i in list(pictures):
            try:
                # An image keeps its decoded pixels, whose memory the next one should reuse.
                cropping.cut_crop(pictures.pop(i), boxes[i], pixels[i], self.known_whole)
            except BrokenImage as error:
                notes.failures[i] = str(error)
