"""Which classes each task brings, and where their images are."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from cil_jax._config.schema import Protocol
from cil_jax._data import examples, memory
from cil_jax._data.examples import Examples, Source
from cil_jax._data.identity import duplicates, file_checksums, matching
from cil_jax._data.identity.checking import TINY
from cil_jax._data.identity.collecting import Fingerprints
from cil_jax._data.images.decoding import BrokenImage, decode
from cil_jax._data.loader.resident_images import PlannedImages
from cil_jax._data.sources.catalog import (
    DEV,
    TEST,
    TRAIN,
    Catalog,
    assign_splits,
    class_name,
    rows_by_class,
    with_whole_test_set,
)
from cil_jax._devices.threads import thread_map
from cil_jax._errors import InputError, did_you_mean, some_of
from cil_jax._math import randomness
from cil_jax._math.trees import Tree
from cil_jax._methods import find_method
from cil_jax._run.store.record import Json
from cil_jax._run.store.run_folder import Manifest

KEPT = {DEV: "kept/dev", TEST: "kept/test"}
LEARNED = "cil_jax/learned"  # A task's entry under it has the fingerprints of its images.
_log = logging.getLogger(__name__)


def require_training_images(catalog: Catalog) -> None:
    counts = np.bincount(catalog.labels[catalog.splits == TRAIN], minlength=len(catalog.classes))
    if empty := [name for name, count in zip(catalog.classes, counts) if not count]:
        raise InputError(
            f"In '{catalog.path}', these classes have no training image: {some_of(empty)}. Add "
            "images, or remove or rename their folders."
        )


def _class_order(protocol: Protocol, catalog: Catalog) -> list[int]:
    """Indices into the catalog's classes."""
    count = protocol.first_classes or len(catalog.classes)
    if count > len(catalog.classes):
        raise InputError(
            f"protocol.first_classes is {count}, but '{catalog.path}' has {len(catalog.classes)} "
            "classes. Give that many or fewer, or 0 for all."
        )
    if not protocol.order and protocol.order_seed >= 0:
        return np.random.RandomState(protocol.order_seed).permutation(count).tolist()
    index = {name: number for number, name in enumerate(catalog.classes)}
    given = [class_name(one) if isinstance(one, str) else one for one in protocol.order]
    if unknown := [one for one in given if isinstance(one, str) and one not in index]:
        raise InputError(
            f"protocol.order has {some_of(unknown)}, which '{catalog.path}' lacks. "
            f"{did_you_mean(unknown[0], index)}"
        )
    if repeated := [one for one, times in Counter(given).items() if times > 1]:
        raise InputError(f"protocol.order has {some_of(repeated)} more than once. Keep one.")
    if outside := [one for one in given if isinstance(one, int) and not 0 <= one < len(index)]:
        raise InputError(
            f"protocol.order can't have {some_of(outside)}. Give numbers below {len(index)}, or "
            "class names; a name that is a number needs quotes."
        )
    return [index[one] if isinstance(one, str) else one for one in given] or list(range(count))


def plan_tasks(protocol: Protocol, catalog: Catalog) -> tuple[list[str], list[list[int]]]:
    """The class names in label order, and each task's labels."""
    require_training_images(catalog)
    order = _class_order(protocol, catalog)
    base = protocol.base_classes or len(order)
    if base > len(order):
        raise InputError(
            f"protocol.base_classes is {base}, but '{catalog.path}' has {len(order)} classes. "
            f"Give {len(order)} or fewer."
        )
    ends = [*range(base, len(order), protocol.increment), len(order)][: protocol.max_tasks or None]
    tasks = [list(range(start, end)) for start, end in zip([0, *ends], ends)]
    return [catalog.classes[i] for i in order[: ends[-1]]], tasks


def splits_of(manifest: Manifest, catalog: Catalog) -> np.ndarray:
    """Each image's split. A method that relearns tests itself, so it trains on every photo."""
    data = manifest.settings.data
    method = find_method(manifest.settings.method)
    has_splits = (catalog.splits != TRAIN).any()
    if method.relearns and not has_splits:
        return catalog.splits.copy()
    compared = manifest.keeps_copies_together and len(catalog.names) <= duplicates.MOST_COMPARED
    copies = duplicates.near_copies(catalog) if compared and not has_splits else None
    splits = assign_splits(catalog, data.held_out_share, copies)
    if data.dev_from == "test":
        return splits
    return with_whole_test_set(catalog, splits, data.held_out_share / 2 if method.uses_dev else 0)


class TaskData:
    """Tasks from `first_readable` on are in the catalog. Of earlier ones a run has what it kept."""

    def __init__(
        self, manifest: Manifest, catalog: Catalog | None, splits: np.ndarray | None = None
    ) -> None:
        data = manifest.settings.data
        self.tasks = [np.array(labels) for labels in manifest.tasks]
        self.first_readable = manifest.first_readable if catalog else len(self.tasks)
        self.source = Source(catalog, data.max_broken) if catalog else None
        self._transform = manifest.settings.transform
        self._dev_is_from_train = data.dev_from == "train"
        self._relearns = find_method(manifest.settings.method).relearns
        self._kept_of_a_class = 0 if self._relearns else manifest.settings.memory.held_out
        self._cache: dict[tuple[int, int], Examples] = {}
        if catalog:
            label_of = manifest.label_of
            self._labels = np.array([label_of.get(n, -1) for n in catalog.classes])[catalog.labels]
            self._splits = splits_of(manifest, catalog) if splits is None else splits
            side = max(self._transform.short_side, self._transform.canvas_side)
            fits = int((self._labels >= 0).sum()) * 3 * side**2 <= data.resident_bytes
            # A held photo is seen through its canvas, so the set's size would change its features.
            self._resident = fits and not self._relearns
        if self.source:
            wanted = np.isin(self._splits, (TRAIN, DEV))
            self.source.fingerprints = Fingerprints(self.source.catalog, wanted)

    def require_learnable(self) -> None:
        """A label is given for good, so a class must have a training image that can be read."""
        assert self.source
        catalog = self.source.catalog
        read = self.source.read
        by_class = rows_by_class(catalog.labels, len(catalog.classes))
        taught = {int(label) for task in self.tasks[self.first_readable :] for label in task}
        training = {
            name: rows[self._splits[rows] == TRAIN].tolist()
            for name, rows in zip(catalog.classes, by_class)
            if self._labels[rows[0]] in taught
        }

        def readable(row: int) -> bool:
            with suppress(BrokenImage):
                return decode(read(row), (8, 8)).size > 0
            return False

        found = thread_map(lambda rows: any(map(readable, rows)), training.values())
        if empty := [name for name, any_read in zip(training, found) if not any_read]:
            raise InputError(
                f"In '{catalog.path}', these classes have no readable training image: "
                f"{some_of(empty)}. Add images, or remove their folders. `cil-jax check` lists "
                "the broken files."
            )
        tiny = [name for name, rows in training.items() if len(rows) < TINY]
        if tiny and not self._relearns:
            _log.warning(
                "These classes have under %d training images, and may be learned badly: %s",
                TINY,
                some_of(tiny),
            )

    def _files(self, task: int, split: int) -> Examples:
        assert self.source
        rows = np.flatnonzero((self._splits == split) & np.isin(self._labels, self.tasks[task]))
        rows = rows[np.argsort(self.source.catalog.ids[rows])]  # The same order in any container.
        return examples.from_files(self.source, rows, self._labels[rows], task)

    def _block(self, data: Examples, split: int) -> examples.Block:
        return examples.to_block(data, self._transform, split == TRAIN)

    def _read(self, task: int, split: int) -> Examples:
        if (task, split) not in self._cache:
            data = self._files(task, split)
            if split != TRAIN and self.first_readable and self._kept_of_a_class:
                # No more than the old classes kept, or the new ones would outvote them.
                data = data.first_of_each_class(self._kept_of_a_class)
            if self._resident and len(data):
                data = examples.from_block(self._block(data, split))
            self._cache[task, split] = data
        return self._cache[task, split]

    def train(self, task: int) -> Examples:
        if task < self.first_readable:
            raise InputError(
                f"This needs the training images of task {task}, which the run doesn't keep. For "
                "a run made by `train`, give the original data with --config.data.path=FOLDER."
            )
        return self._read(task, TRAIN)

    def base_contents(self) -> str:
        """A digest of the bytes of the first task's training images."""
        assert self.source
        rows = np.flatnonzero((self._splits == TRAIN) & np.isin(self._labels, self.tasks[0]))
        return file_checksums.digest_of_base(self.source.catalog, rows)

    def digests(self, data: Examples) -> np.ndarray:
        assert self.source
        catalog = self.source.catalog
        row_of = {image: row for row, image in enumerate(catalog.ids.tolist())}
        rows = [row_of[image] for image in (data.ids ^ data.tasks).tolist()]
        found = (
            digest or bytes(duplicates.DIGEST_BYTES) for digest in duplicates.digests(catalog, rows)
        )
        return np.frombuffer(b"".join(found), np.uint8).reshape(-1, duplicates.DIGEST_BYTES)

    def held_out(self, split: int, last_task: int, state: Mapping[str, Tree]) -> Examples:
        """The development or test images of every task up to this one."""
        kept = memory.recall(state, min(last_task, self.first_readable - 1), KEPT[split])
        held = sum((self._read(t, split) for t in range(self.first_readable, last_task + 1)), kept)
        if not len(kept) or not self._kept_of_a_class:
            return held
        # A known class that gained images counts with those that the run will keep of it.
        stays = memory.within_quota(held.labels, held.tasks, self._kept_of_a_class)
        return held[stays | ~np.isin(held.labels, held.labels[len(kept) :])]

    def planned_images(self, kept: memory.Memory) -> PlannedImages:
        if self.source is None:
            return PlannedImages({}, 0)
        train = np.bincount(self._labels[(self._labels >= 0) & (self._splits == TRAIN)])
        held_out = int((self._labels >= 0).sum() - train.sum())
        exemplars = np.minimum(train, kept.quota(max(len(train), 1))).sum()
        sides = Counter({self._transform.canvas_side: int(exemplars)})
        if self._resident:
            of_tasks = [train[labels[labels < len(train)]].sum() for labels in self.tasks]
            sides[self._transform.canvas_side] += int(max(of_tasks))
            sides[self._transform.view_size] += held_out
        return PlannedImages(sides, held_out)

    def described(self) -> Json:
        """Tells data sets and test splits apart, and is the same for a copy of the same bytes."""
        if self.source is None:
            return {"training_images": 0, "digest": "", "first_task": self.first_readable}
        catalog = self.source.catalog
        splits = self._splits
        if self._dev_is_from_train:  # What a method does with its training set is its own affair.
            splits = np.where((splits == DEV) & (catalog.splits == TRAIN), TRAIN, splits)
        marks = np.sort(randomness.mix(catalog.ids, catalog.sizes, splits))
        return {
            "training_images": int((splits == TRAIN).sum()),
            "digest": hashlib.sha256(marks.tobytes()).hexdigest()[:12],
            "first_task": self.first_readable,
        }

    def keep(self, task: int, state: Mapping[str, Tree]) -> dict[str, Tree]:
        """Updates that keep this task's fingerprints and a few held-out images, for later."""
        if task < self.first_readable:
            return {}
        updates: dict[str, Tree] = {}
        for split, shelf in KEPT.items():
            few = self._read(task, split).first_of_each_class(self._kept_of_a_class)
            block = self._block(few, split) if len(few) else None
            updates |= memory.shelve(state, shelf, task, block, self._kept_of_a_class)
        kept = [image for block in updates.values() if block for image in block["ids"].tolist()]
        return updates | self._fingerprinted(task, kept)

    def _fingerprinted(self, task: int, kept: list[int]) -> dict[str, Tree]:
        """Of the test images only those that are `kept` count, since no other leaves a trace."""
        if not (self.source and self.source.fingerprints):
            return {}
        ids = self.source.catalog.ids ^ task
        held_out = np.isin(ids, kept)
        used = np.isin(self._splits, (TRAIN, DEV)) | held_out
        rows = np.flatnonzero(used & np.isin(self._labels, self.tasks[task]))
        rows = rows[np.argsort(ids[rows])]
        entry = {
            "fingerprints": self.source.fingerprints.of(rows),
            "labels": self._labels[rows].astype(np.int32),
            "ids": ids[rows],
            "trained": self._splits[rows] == TRAIN,
            "held_out": held_out[rows],
        }
        readable = matching.digests_in(entry["fingerprints"]).any(1)
        return {f"{LEARNED}/{task}": {name: column[readable] for name, column in entry.items()}}

    def recall_fingerprints(self, state: Mapping[str, Tree]) -> None:
        """Takes over those of a run on the same files, so that they aren't read again."""
        for task in range(self.first_readable, len(self.tasks)):
            if self.source and self.source.fingerprints and f"{LEARNED}/{task}" in state:
                entry = state[f"{LEARNED}/{task}"]
                ids = self.source.catalog.ids ^ task
                _, rows, stored = np.intersect1d(ids, entry["ids"], return_indices=True)
                self.source.fingerprints.note_all(rows, entry["fingerprints"][stored])
