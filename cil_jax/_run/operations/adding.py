"""`add`: a new run that has learned one more folder than its parent."""

import copy
import dataclasses
import logging
from collections.abc import Collection, Mapping

import jax
import numpy as np

from cil_jax._data import memory
from cil_jax._data.identity import file_checksums
from cil_jax._data.sources.catalog import TRAIN, Catalog
from cil_jax._data.sources.opening import open_data
from cil_jax._engine.method import Method
from cil_jax._engine.task import Updates
from cil_jax._errors import InputError, some_of
from cil_jax._run import runner
from cil_jax._run.operations import deriving
from cil_jax._run.operations.repeated_images import repeats_in
from cil_jax._run.operations.training import finished_results
from cil_jax._run.store import learned_images, run_folder, verdict
from cil_jax._run.store.record import BASE_ENTRY, Json, Record
from cil_jax._run.store.run_folder import FinishedRun, Manifest
from cil_jax._run.task_data import TaskData, require_training_images, splits_of
from cil_jax._storage import fileio

LEAST_EXEMPLARS = 3
LEAST_PHOTOS = LEAST_EXEMPLARS + 2  # One more tunes the balance, and one tests it.
_log = logging.getLogger(__name__)


def _exemplar_counts(run: FinishedRun) -> dict[str, int]:
    manifest = run.manifest
    labels = memory.recall(run.state, len(manifest.tasks) - 1).labels
    counts = np.bincount(labels, minlength=len(manifest.classes))
    return {name: int(counts[group].sum()) for name, group in zip(manifest.shown, manifest.groups)}


def without_exemplars(run: FinishedRun, method: Method) -> list[str]:
    """The classes of which the run keeps no exemplar, though its method relies on them."""
    counts = _exemplar_counts(run)
    relies = method.needs_exemplars or any(counts.values())
    return [name for name, count in counts.items() if relies and not count]


def unprotected_classes(run: FinishedRun, method: Method) -> list[str]:
    """Those, less the classes of an imported head, which protects them itself."""
    manifest = run.manifest
    commands = {manifest.command, *(ancestor["command"] for ancestor in manifest.history)}
    imported = len(manifest.tasks[0]) if "import" in commands and "compact" not in commands else 0
    return [name for name in without_exemplars(run, method) if manifest.label_of[name] >= imported]


def require_defended(parent: FinishedRun, method: Method, given: Collection[str]) -> None:
    """An unprotected class would be forgotten, unless it is among those `given` to be added."""
    if lost := [name for name in unprotected_classes(parent, method) if name not in given]:
        raise InputError(
            f"{len(lost)} old class(es) have no exemplar, and would be forgotten: {some_of(lost)}. "
            f"Put {LEAST_PHOTOS} or more photos of each among those to add, or `edit --remove` it."
        )


def _require_protected(parent: FinishedRun, method: Method) -> None:
    if method.adopt and without_exemplars(parent, method) == parent.manifest.shown:
        raise InputError(
            f"'{parent.path}' keeps no photo of its classes ({some_of(parent.manifest.shown)}), so "
            "`add` can't protect them. Import it again with --exemplars=FOLDER, with a few photos "
            "each of some of them."
        )
    enough = min(
        LEAST_EXEMPLARS, parent.manifest.settings.memory.quota(len(parent.manifest.classes))
    )
    counts = {name: count for name, count in _exemplar_counts(parent).items() if count}
    thin = [name for name, count in counts.items() if count < enough]
    if parent.manifest.command == "import" and 2 * len(thin) > len(counts):
        raise InputError(
            f"'{parent.path}' has too few photos of {some_of(thin)} for `add` to protect them. "
            f"Import it again with {LEAST_PHOTOS} or more photos a class in --exemplars."
        )
    if thin and method.needs_exemplars:
        _log.warning(
            "%d old classes have under %d exemplars, and may be forgotten: %s",
            len(thin),
            enough,
            some_of(thin, 20),
        )


class Addition:
    """Checks all that it can on being made, and writes nothing until `run`."""

    def __init__(
        self,
        parent: FinishedRun,
        method: Method,
        data: fileio.PathLike,
        workdir: fileio.PathLike,
        changes: Mapping[str, object],
    ) -> None:
        self._parent = parent
        self._method = method
        self._path = deriving.apart_from(parent, workdir)
        self._config, changed = deriving.inherit_config(parent, {**changes, "data.path": data})
        self._stale = deriving.stale_entries(method, "add", self._config, changed, has_images=False)
        _require_protected(parent, method)
        self._finished = finished_results(self._path, self._config, parent.identity())
        self.repeats = None  # A finished run needs no data.
        if self._finished:
            return
        catalog = open_data(data)
        require_training_images(catalog)
        self.repeats = found = repeats_in(catalog, parent)
        self._manifest = manifest = self._grown(catalog, found.forgotten)
        self.splits = found.corrected(splits_of(manifest, catalog))
        self._curriculum = TaskData(manifest, catalog, self.splits)
        assert self._curriculum.source and self._curriculum.source.fingerprints
        rows = np.arange(len(catalog.names))
        self._curriculum.source.fingerprints.note_all(rows, found.fingerprints)
        self._curriculum.require_learnable()
        run_folder.require_usable(self._path, manifest)

    def _grown(self, catalog: Catalog, forgotten: np.ndarray) -> Manifest:
        old = self._parent.manifest
        labels = np.unique(catalog.labels[(catalog.splits == TRAIN) & ~forgotten])
        if not (given := [catalog.classes[label] for label in labels]):
            raise InputError(
                f"Every photo in '{catalog.path}' was forgotten by this run, so there is nothing "
                "to add. Give others."
            )
        if retired := sorted(old.retired.keys() & given):
            raise InputError(
                f"The run has retired {some_of(retired)}, so nothing was written. Take each out of "
                f"'{catalog.path}', or to teach it anew, first run `cil-jax edit --remove=CLASS`."
            )
        new = sorted(set(given) - set(old.shown))
        new_labels = list(range(len(old.classes), len(old.classes) + len(new)))
        known_labels = sorted(old.label_of[name] for name in given if name not in new)
        if old.serving.get("balance"):
            _log.warning("The saved balance was chosen for the parent, and is not carried over")
        return dataclasses.replace(
            old,
            command="add",
            config=self._config,
            classes=[*old.classes, *new],
            tasks=[*old.tasks, known_labels + new_labels],
            data=catalog.fingerprint(),
            contents=file_checksums.digests(catalog),
            first_readable=len(old.tasks),
            outputs=old.outputs and old.outputs + [[label] for label in new_labels],
            serving=deriving.without_balance(old.serving),
            photos="",
            keeps_copies_together=run_folder.keeps_copies_together(self._path),
            **deriving.lineage(self._parent),
        )

    @property
    def classes(self) -> list[str]:
        return self._finished["classes"] if self._finished else self._manifest.shown

    def images(self) -> learned_images.Learned:
        """What the new run has learned, or will have."""
        if self.repeats is None:
            return learned_images.learned_by(run_folder.open_finished(self._path))
        new = self.repeats.fingerprints[self.splits == TRAIN]
        return self.repeats.learned + learned_images.described(new, trained=True)

    def run(self, unjudged: verdict.Verdict) -> Json:
        """`unjudged` is stored first, so that a run which is cut off never looks ungated."""
        parent = self._parent
        resumes = run_folder.has_saved(self._path)
        earlier = verdict.stored_in(self._path) if resumes else {}

        def mark() -> None:
            if jax.process_index() == 0:
                verdict.store(self._path, verdict.updated(earlier, unjudged))

        def start() -> tuple[Record, Updates]:
            mark()
            record = dataclasses.replace(copy.deepcopy(parent.record), base=None, broken_files={})
            dropped = [*self._stale, BASE_ENTRY]
            return record, deriving.state_without(parent, dropped)

        if resumes:
            mark()
        return self._finished or runner.execute(self._path, self._manifest, self._curriculum, start)
