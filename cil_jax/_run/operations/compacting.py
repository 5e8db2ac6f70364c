"""`compact`: a new run whose one task has all its parent's classes, and whose base is distilled."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from cil_jax._config.keys import Flat, keys_of
from cil_jax._data import examples, memory
from cil_jax._data.examples import Examples
from cil_jax._data.loader.resident_images import PlannedImages
from cil_jax._data.sources.catalog import TRAIN, Catalog
from cil_jax._data.sources.unlabelled import open_unlabelled
from cil_jax._engine.method import Method
from cil_jax._engine.stages import Stage, named
from cil_jax._engine.task import Task, Updates
from cil_jax._errors import InputError, some_of
from cil_jax._math import randomness
from cil_jax._math.trees import Tree
from cil_jax._run import runner
from cil_jax._run.operations import adding, deriving, repeated_images
from cil_jax._run.operations.training import finished_results
from cil_jax._run.store import learned_images, run_folder, stored_images
from cil_jax._run.store.record import Json, Record
from cil_jax._run.store.run_folder import FinishedRun, Manifest
from cil_jax._run.task_data import KEPT, TaskData
from cil_jax._storage import fileio

CountClasses = Callable[[Catalog], Counter[str]]
_FREE_KEYS = ("base.", "run.", "seed", "data.max_broken", "data.resident_bytes")
_TIMES_A_BRANCH = 4  # How much longer than a task's branch the student trains.
_NEVER = -1e4  # On the teacher's logit of a removed class.
_log = logging.getLogger(__name__)


def _new_ids(ids: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """The next `add` is task 1 again, and may bring the same file names."""
    return (randomness.mix(ids, tasks) >> np.uint64(1)).astype(np.int64)


def _as_one_task(parent: FinishedRun, shelf: str) -> Examples:
    stored = memory.recall(parent.state, len(parent.manifest.tasks) - 1, shelf)
    ids = _new_ids(stored.ids, stored.tasks)
    return dataclasses.replace(stored, tasks=np.zeros_like(stored.tasks), ids=ids)


def _learned_as_one_task(parent: FinishedRun) -> Updates:
    """Its ids are those that `_as_one_task` gives."""
    images = learned_images.learned_by(parent)
    task_of: dict[int, int] = {}
    for _, block in stored_images.blocks(parent):
        task_of.update(zip(block["ids"].tolist(), block["tasks"].tolist()))
    tasks = np.array([task_of.get(image, 0) for image in images.ids.tolist()], np.int64)
    return dataclasses.replace(images, ids=_new_ids(images.ids, tasks)).as_entries(1)


class _Remembered(TaskData):
    """One task, whose images are those that the parent stores."""

    def __init__(self, manifest: Manifest, parent: FinishedRun) -> None:
        super().__init__(manifest, None)
        self.first_readable = 0
        self._exemplars = _as_one_task(parent, memory.EXEMPLARS)
        self._held_out = {split: _as_one_task(parent, shelf) for split, shelf in KEPT.items()}

    def train(self, task: int) -> Examples:
        return self._exemplars

    def held_out(self, split: int, last_task: int, state: Mapping[str, Tree]) -> Examples:
        return self._held_out[split]

    def planned_images(self, kept: memory.Memory) -> PlannedImages:
        """Its `source` has unlabelled images, which no later task needs room for."""
        return PlannedImages({}, 0)

    def described(self) -> Json:
        return {"training_images": 0, "digest": "", "first_task": 1}

    def keep(self, task: int, state: Mapping[str, Tree]) -> dict[str, Tree]:
        return {
            f"{KEPT[split]}/{task}": self._block(data, split) if len(data) else None
            for split, data in self._held_out.items()
        }


def _config(parent: FinishedRun, images: fileio.PathLike, changes: Mapping[str, object]) -> Flat:
    """Its `base.*` keys are the distillation's, by default a longer form of a branch's recipe."""
    branch = parent.manifest.settings.incremental
    recipe = dataclasses.replace(
        branch,
        epochs=_TIMES_A_BRANCH * branch.epochs,
        min_steps=_TIMES_A_BRANCH * branch.min_steps,
        schedule="smooth_cosine",
        sizes=(),
        grow_at=(),
    )
    config, _ = deriving.inherit_config(
        parent, {**keys_of(recipe, "base"), **changes, "data.path": images}
    )
    if fixed := [key for key in changes if not key.startswith(_FREE_KEYS)]:
        raise InputError(
            f"`compact` can't change {some_of(fixed)}. Its recipe is in the keys base.*, such as "
            "base.epochs; remove the others."
        )
    return config


def _unlabelled(parent: FinishedRun, source: examples.Source, config: Flat) -> Examples:
    """Without held-out photos, on which the student would match its teacher by heart."""
    catalog = source.catalog
    rows = np.flatnonzero(catalog.splits == TRAIN)
    found = repeated_images.repeats_in(catalog, parent)
    held = found.held_out[rows]
    if held.any():
        _log.warning("%d photos are among those that the run holds out, and stay so", held.sum())
    if (forgotten := found.forgotten[rows]).any():
        _log.warning("%d photos were forgotten, and are left out", forgotten.sum())
    rows = rows[~held & ~forgotten]
    images = examples.from_files(source, rows, np.zeros(len(rows), np.int32), 0)
    transform = parent.manifest.settings.transform
    if not 0 < len(rows) * 3 * transform.canvas_side**2 <= config["data.resident_bytes"]:
        return images
    return examples.from_block(examples.to_block(images, transform, for_training=True))


def _teacher(parent: FinishedRun, method: Method) -> Tree:
    """The model as it is served: its first variant, its saved balance and its shown classes."""
    manifest = parent.manifest
    balance = manifest.serving.get("balance", 0)
    first_new = manifest.first_new_label(manifest.serving["new_since"]) if balance else 0
    offsets = np.full(len(manifest.classes), _NEVER, np.float32)
    for group in manifest.retired.values():  # The student must still tell their images apart.
        offsets[group] = 0
    for group in manifest.groups:
        offsets[group] = balance * (group[0] >= first_new)
    model = method.narrowed(method.model(parent.state), method.variants[0])
    return {"model": model, "offsets": offsets}


def _require_shown(
    classes: list[str], catalog: Catalog | None, count_classes: CountClasses
) -> None:
    """The student learns a class without exemplars only from images that the teacher gives it."""
    counts = count_classes(catalog) if classes and catalog else Counter()
    if lost := [name for name in classes if counts[name] < adding.LEAST_EXEMPLARS]:
        raise InputError(
            f"{len(lost)} classes have no exemplar, and would be lost: {some_of(lost)}. Give "
            f"--images with {adding.LEAST_EXEMPLARS} or more that the run takes for each, or "
            "`edit --remove` them."
        )


def compact(
    parent: FinishedRun,
    method: Method,
    workdir: fileio.PathLike,
    images: fileio.PathLike | None,
    changes: Mapping[str, object],
    count_classes: CountClasses,
) -> Json:
    """`count_classes` says how many of a catalog's training images the parent gives each class."""
    old = parent.manifest
    if method.distil is None:
        raise InputError(
            f"There is nothing to compact: '{parent.path}' is a {old.settings.method!r} run, and "
            "only score fusion has branches to distil into one network."
        )
    if len(old.tasks) == 1:
        raise InputError(f"There is nothing to compact: '{parent.path}' is already one network.")
    path = deriving.apart_from(parent, workdir)
    config = _config(parent, images or "", changes)
    if shown := finished_results(path, config, parent.identity()):
        return shown
    catalog = None if images is None else open_unlabelled(images)
    manifest = dataclasses.replace(
        old,
        command="compact",
        config=config,
        tasks=[list(range(len(old.classes)))],
        data=catalog.fingerprint() if catalog else {},
        first_readable=1,
        serving=deriving.without_balance(old.serving),
        photos="",
        **deriving.lineage(parent),
    )
    run_folder.require_usable(path, manifest)
    if not run_folder.has_saved(path):
        _require_shown(adding.without_exemplars(parent, method), catalog, count_classes)
    task_data = _Remembered(manifest, parent)
    more = Examples()
    if catalog:
        task_data.source = examples.Source(catalog, manifest.settings.data.max_broken)
        more = _unlabelled(parent, task_data.source, config)
    distil = named("distil", method.distil, teacher=_teacher(parent, method), images=more)

    def stages(task: Task) -> list[Stage]:
        return [distil, *method.stages(task)]

    def start() -> tuple[Record, Updates]:
        broken = task_data.source.broken if task_data.source else {}
        return Record(broken_files=broken), _learned_as_one_task(parent)

    _log.info("Distilling %d branches, with %d unlabelled images", len(old.tasks), len(more))
    distilling = dataclasses.replace(method, stages=stages)
    return runner.execute(path, manifest, task_data, start, distilling)
