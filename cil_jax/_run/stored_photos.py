"""What a finished run holds of its photos: pixels of some, or features and digests of all."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cil_jax._data import copies
from cil_jax._data.catalog import TEST
from cil_jax._data.views import canvas_of, centre_view
from cil_jax._engine.method import PHOTOS, Method
from cil_jax._math.trees import Tree
from cil_jax._run.curriculum import KEPT
from cil_jax._run.folder import FinishedRun


class Copy(NamedTuple):
    """A row of an entry."""

    entry: str
    row: int
    label: int

    @property
    def trained(self) -> bool:
        return not self.entry.startswith(tuple(KEPT.values()))


def is_block(entry: Tree) -> bool:
    return isinstance(entry, Mapping) and {"pixels", "labels", "tasks", "ids"} <= entry.keys()


def blocks(run: FinishedRun) -> Iterator[tuple[str, Tree]]:
    """The entries that hold pixels, each named SHELF/TASK."""
    for name in run.state:
        if name.rpartition("/")[2].isdecimal() and is_block(entry := run.state[name]):
            yield name, entry


def count_pixels(run: FinishedRun) -> int:
    """The pictures whose pixels it holds."""
    return len({image for _, block in blocks(run) for image in block["ids"].tolist()})


def keeps_test_images(run: FinishedRun) -> bool:
    return any(name.startswith(KEPT[TEST]) for name in run.state)


def copies_of(
    run: FinishedRun, method: Method, read: Callable[[int], bytes], rows: Sequence[int]
) -> list[list[Copy]]:
    """Each file's copies in the run: by its digest, or else by the pixels that it would store."""
    transform = run.manifest.settings.transform
    held = collections.defaultdict(list)
    if method.relearns:
        photos = run.state[PHOTOS]
        for row, (digest, label) in enumerate(zip(photos["digests"], photos["labels"].tolist())):
            held[digest.tobytes()].append(Copy(PHOTOS, row, label))
    for name, block in blocks(run):
        for row, (pixels, label) in enumerate(zip(block["pixels"], block["labels"].tolist())):
            held[copies.digest_of(pixels.tobytes())].append(Copy(name, row, label))

    def look_up(content: bytes) -> list[Copy]:
        if method.relearns:
            return held.get(copies.digest_of(content), [])
        forms: list[np.ndarray] = [centre_view(transform, content)]
        forms.append(canvas_of(transform, content)[0])
        marks = {copies.digest_of(form.tobytes()) for form in forms}
        return sorted(copy for mark in marks for copy in held.get(mark, []))

    return [found or [] for found in copies.from_each(read, rows, look_up)]
