"""Labelled images that a stage can read: streamed from files, held in memory, or both."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cil_jax._data.catalog import Catalog
from cil_jax._data.decoding import BrokenImage
from cil_jax._data.reading import PatientReader
from cil_jax._data.transform import Transform, canvas_of, centre_view
from cil_jax._errors import InputError, some_of

Block = Mapping[str, np.ndarray]  # pixels, shapes, labels, tasks and ids; see `docs/formats.md`.
_log = logging.getLogger(__name__)


class Source:
    """A catalog's files, and the record of those that turned out to be broken."""

    def __init__(self, catalog: Catalog, max_broken: float, warns: bool = True) -> None:
        self.catalog, self.broken, self._max_broken = catalog, dict[str, str](), max_broken
        self.read, self._warns = PatientReader(catalog.read), warns

    def report_broken(self, row: int, reason: str) -> None:
        name = self.catalog.names[row]
        if name not in self.broken and self._warns:
            _log.warning("Skipping the broken image '%s/%s': %s", self.catalog.path, name, reason)
        self.broken.setdefault(name, reason)
        if len(self.broken) > self._max_broken * len(self.catalog.names):
            raise InputError(
                f"{len(self.broken)} of the {len(self.catalog.names)} images in "
                f"'{self.catalog.path}' are broken, which is past data.max_broken "
                f"({self._max_broken}): {some_of(self.broken)}. `cil-jax check` lists them all. "
                "Raise that key to go on, or remove them and give a new --workdir."
            )

    def load(self, rows: np.ndarray, transform: Transform, whole: bool) -> dict[str, np.ndarray]:
        """Decodes files to `pixels` and `shapes`, and says which were `readable`."""
        side = transform.short_side if whole else transform.image_size
        pixels = np.zeros((len(rows), side, side, 3), np.uint8)
        shapes, reasons = np.zeros((len(rows), 2), np.int32), {}

        def decode_into(positions: np.ndarray) -> None:
            for i in positions.tolist():
                try:
                    content = self.read(int(rows[i]))
                    if whole:
                        pixels[i], shapes[i] = canvas_of(transform, content)
                    else:
                        pixels[i] = centre_view(transform, content)
                except BrokenImage as error:
                    reasons[i] = str(error)

        # Threads only contend for the interpreter on thumbnails.
        threads = min(os.cpu_count() or 1, 32) if self.catalog.sizes.mean() > 8000 else 1
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(decode_into, np.array_split(np.arange(len(rows)), threads)))
        for i in sorted(reasons):
            self.report_broken(rows[i], reasons[i])
        readable = ~np.isin(np.arange(len(rows)), list(reasons))
        return {"pixels": pixels, "shapes": shapes, "readable": readable}


def _none() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Images with `labels`. `len`, indexing with an array and `+` work, and copy no pixel."""

    labels: np.ndarray = dataclasses.field(default_factory=_none)
    _tasks: np.ndarray = dataclasses.field(default_factory=_none)  # The task each came with.
    _ids: np.ndarray = dataclasses.field(default_factory=_none)
    _blocks_at: np.ndarray = dataclasses.field(default_factory=_none)  # -1: in `_source`.
    _rows: np.ndarray = dataclasses.field(default_factory=_none)
    _blocks: tuple[Block, ...] = ()
    _source: Source | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Examples":
        columns = (self.labels, self._tasks, self._ids, self._blocks_at, self._rows)
        labels, tasks, ids, blocks_at, places = (column[rows] for column in columns)
        return Examples(labels, tasks, ids, blocks_at, places, self._blocks, self._source)

    def __add__(self, other: "Examples") -> "Examples":
        shifted = np.where(other._blocks_at < 0, -1, other._blocks_at + len(self._blocks))
        return Examples(
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self._tasks, other._tasks]),
            np.concatenate([self._ids, other._ids]),
            np.concatenate([self._blocks_at, shifted]),
            np.concatenate([self._rows, other._rows]),
            self._blocks + other._blocks,
            self._source or other._source,
        )


def ids_of(examples: Examples) -> np.ndarray:
    return examples._ids


def tasks_of(examples: Examples) -> np.ndarray:
    return examples._tasks


def source_of(examples: Examples) -> Source | None:
    return examples._source


def file_rows(examples: Examples) -> np.ndarray:
    """Each example's row in its catalog, or -1 if it is in memory."""
    return np.where(examples._blocks_at < 0, examples._rows, -1)


def from_files(source: Source, rows: np.ndarray, labels: np.ndarray, task: int) -> Examples:
    # A later task may bring other pictures under the same file names.
    ids = source.catalog.ids[rows] ^ task
    return Examples(labels, np.full(len(rows), task), ids, np.full(len(rows), -1), rows, (), source)


def from_block(block: Block) -> Examples:
    rows = np.arange(len(block["labels"]))
    return Examples(block["labels"], block["tasks"], block["ids"], 0 * rows, rows, (block,))


def column(examples: Examples, name: str) -> np.ndarray:
    """The `pixels` or `shapes` of examples that are all in memory."""
    like = examples._blocks[examples._blocks_at[0]][name]
    values = np.empty((len(examples), *like.shape[1:]), like.dtype)
    for block in np.unique(examples._blocks_at):
        here = examples._blocks_at == block
        values[here] = examples._blocks[block][name][examples._rows[here]]
    return values


def to_block(examples: Examples, transform: Transform, for_training: bool) -> Block:
    """The examples as arrays of their own, less any broken files.

    For training they are canvases. Otherwise they are test views, marked by a shape of zeros.
    """
    whole = for_training and transform.keeps_whole_picture
    side, streamed = transform.short_side if whole else transform.image_size, file_rows(examples)
    block: dict[str, np.ndarray] = {
        "pixels": np.zeros((len(examples), side, side, 3), np.uint8),
        "shapes": np.zeros((len(examples), 2), np.int32),
        "labels": examples.labels.astype(np.int32),
        "tasks": examples._tasks.astype(np.int32),
        "ids": examples._ids,
    }
    readable, in_files = np.ones(len(examples), bool), streamed >= 0
    for name in ("pixels", "shapes") if not in_files.all() else ():
        block[name][~in_files] = column(examples[~in_files], name)
    if examples._source and in_files.any():
        loaded = examples._source.load(streamed[in_files], transform, whole)
        for name in ("pixels", "shapes"):
            if in_files.all():  # Taken as it is, since a copy may be gigabytes.
                block[name] = loaded[name]
            else:
                block[name][in_files] = loaded[name]
        readable[in_files] = loaded["readable"]
    return block if readable.all() else {name: array[readable] for name, array in block.items()}


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """For each label, how many equal ones come before it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def evened(groups: np.ndarray) -> np.ndarray:
    """Every row once, then repeats that bring each group to the size of the largest."""
    _, inverse, counts = np.unique(groups, return_inverse=True, return_counts=True)
    ranks, sizes = rank_in_class(groups), counts[inverse]
    copies = -(-(counts.max(initial=0) - ranks) // sizes)
    return np.concatenate([np.arange(len(groups)), np.repeat(np.arange(len(groups)), copies - 1)])
