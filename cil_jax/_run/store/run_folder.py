"""A run's folder: its manifest, its lock, and the checks made before it is used."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import numbers
from collections.abc import Iterator

import filelock
import jax
from etils import epath

from cil_jax._config.defaults import fixed_on_resuming, option_keys
from cil_jax._config.keys import Flat, differences
from cil_jax._config.schema import Settings, settings_of
from cil_jax._errors import InputError, some_of
from cil_jax._run.store import migrations, stored_json
from cil_jax._run.store.ownership import MAX_TASKS, ManifestOwner
from cil_jax._run.store.record import Json, Record
from cil_jax._storage import fileio, private_paths
from cil_jax._storage.checkpoint import Checkpoints, Entries

FORMAT = 3
MANIFEST = "run.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a run is. It is written before any training, and changes only to gain tasks."""

    command: str  # train, refit, import, add, edit or compact
    config: Flat
    classes: list[str]  # A name for each of the method's labels. `shown` has the user's classes.
    tasks: list[list[int]]
    data: dict[str, str]  # The catalog's fingerprint.
    first_readable: int = 0  # The first task whose images are in `data.path`.
    parent: str = ""  # A digest of what it was derived from.
    implied: Flat = dataclasses.field(default_factory=dict)  # By the pretrained model's files.
    outputs: list[list[int]] = dataclasses.field(default_factory=list)  # `groups`, once edited.
    serving: Json = dataclasses.field(default_factory=dict)  # The saved balance and threshold.
    history: list[Json] = dataclasses.field(default_factory=list)  # Its ancestors, oldest first.
    photos: str = ""  # After `edit`, a digest of those that remain, and their labels.
    keeps_copies_together: bool = False  # When it holds images out.
    contents: dict[str, str] = dataclasses.field(default_factory=dict)  # Digests beside `data`.
    format: int = FORMAT

    @functools.cached_property
    def settings(self) -> Settings:
        return settings_of(self.config)

    @property
    def groups(self) -> list[list[int]]:
        """The labels of each class that the model shows."""
        return self.outputs or [[label] for label in range(len(self.classes))]

    @property
    def shown(self) -> list[str]:
        return [self.classes[group[0]] for group in self.groups]

    @property
    def retired(self) -> dict[str, list[int]]:
        """The labels of each retired class. They are in no group, but keep their name."""
        shown = {label for group in self.groups for label in group}
        found: dict[str, list[int]] = {}
        for label, name in enumerate(self.classes):
            if name and label not in shown:
                found.setdefault(name, []).append(label)
        return found

    @functools.cached_property
    def label_of(self) -> dict[str, int]:
        """The label that each class's new photos get."""
        return {self.classes[group[0]]: group[0] for group in self.groups}

    @property
    def parent_run(self) -> str | None:
        return None if self.command in ("train", "import") else self.parent

    def first_new_label(self, new_since: int) -> int:
        """Where the classes that a balance favours begin."""
        tasks = self.tasks
        if len(tasks) == 1:
            raise InputError("This run has no added classes to balance. Leave the balance at 0.")
        if not isinstance(new_since, numbers.Integral) or not 0 < abs(new_since) < len(tasks):
            raise InputError(
                f"new_since can't be {new_since!r}. Give a step from 1 to {len(tasks) - 1}."
            )
        first = max(map(max, tasks[:new_since])) + 1
        if first > max(self.label_of.values()):
            raise InputError(
                f"No class is new since step {new_since}: only known ones were added. Give an "
                "earlier new_since, or leave the balance at 0."
            )
        return first


def _stored_manifest(workdir: epath.Path) -> Json:
    if not (workdir / MANIFEST).exists():
        raise InputError(
            f"'{workdir}' is not a run: it has no {MANIFEST}. Give the --workdir of a `train`, "
            "`import`, `add`, `edit`, `refit` or `compact`."
        )
    return fileio.read_versioned(workdir / MANIFEST, FORMAT)


def read_manifest(workdir: epath.Path) -> Manifest:
    path = workdir / MANIFEST
    content = _stored_manifest(workdir)
    stored_json.require_manifest(path, content, Manifest)
    manifest = fileio.require_shape(path, migrations.upgrade_manifest(content), Manifest)
    return dataclasses.replace(manifest, config=private_paths.revealed(manifest.config))


def checkpoints_of(workdir: epath.Path, manifest: Manifest) -> Checkpoints:
    """The checkpoints of the run that the manifest describes, in today's format."""
    fields = dataclasses.asdict(manifest)
    upgrade = functools.partial(migrations.upgrade_commit, workdir, fields)
    return Checkpoints(workdir, ManifestOwner(fields), upgrade)


def has_saved(workdir: epath.Path) -> bool:
    return (workdir / MANIFEST).exists() and any((workdir / "checkpoints").glob("*.json"))


def keeps_copies_together(workdir: epath.Path) -> bool:
    """A run that has begun keeps the split that it began with."""
    return not has_saved(workdir) or read_manifest(workdir).keeps_copies_together


def earlier_defaults(workdir: epath.Path) -> Flat:
    """The keys that a run which has begun keeps, whatever its shipped config says today."""
    if not has_saved(workdir):
        return {}
    read_manifest(workdir)  # It refuses a damaged file.
    return migrations.superseded_preset_keys(_stored_manifest(workdir))


def _goes_further(workdir: epath.Path, old: Manifest, config: Flat) -> bool:
    """Whether `config` raises the `protocol.max_tasks` of a run that has reached it."""
    before, now = old.config[MAX_TASKS], config[MAX_TASKS]
    if old.command != "train" or not 0 < before < (now or math.inf):
        return False
    # Part-way through a task, a snapshot's shapes may follow the number of tasks.
    newest = checkpoints_of(workdir, old).newest()
    if newest is None or newest.record["task"] < len(old.tasks):
        raise InputError(
            f"'{workdir}' is unfinished. Finish it with {MAX_TASKS}={before}, and then raise that."
        )
    return True


def require_same_config(workdir: epath.Path, config: Flat) -> None:
    manifest = read_manifest(workdir)
    # A method file may have gained options since.
    old = fixed_on_resuming(option_keys(config["method"]) | manifest.config)
    if _goes_further(workdir, manifest, config):
        old[MAX_TASKS] = config[MAX_TASKS]
    if changed := differences(*map(private_paths.hidden, (old, fixed_on_resuming(config)))):
        raise InputError(
            f"'{workdir}' was started with another config. Restore it, or give a new "
            f"--workdir:{changed}"
        )


def data_changes(old: Manifest, data: dict[str, str], contents: dict[str, str]) -> str:
    """Contents count only where both have them. A TFDS set, for one, has none."""
    compared = old.contents and contents
    return differences(old.data, data) or (differences(old.contents, contents) if compared else "")


def require_same_data(workdir: epath.Path, old: Manifest, new: Manifest) -> None:
    if changed := data_changes(old, new.data, new.contents):
        raise InputError(
            f"'{workdir}' was started on other data. Restore it, or give a new --workdir:{changed}"
        )


def require_usable(workdir: epath.Path, manifest: Manifest) -> None:
    """Refuses a folder that holds anything but this very run."""
    if workdir.exists() and not workdir.is_dir():
        raise InputError(f"'{workdir}' is a file. Give a folder as --workdir.")
    if (data := manifest.settings.data.path) and fileio.is_within(workdir, fileio.resolve(data)):
        raise InputError(
            f"'{workdir}' is inside the data, and would become a class. Give a --workdir outside "
            f"'{data}'."
        )
    if manifest.command not in ("edit", "compact") and not has_saved(workdir):
        manifest.settings.memory.require_room(len(manifest.classes))
    names = fileio.names_in(workdir)
    # Looked for after the listing, since the first host may be creating the run just now.
    if not (workdir / MANIFEST).exists():
        # Logs are let through, because a shell's redirection makes them before the run starts.
        if others := [n for n in names if n[0] != "." and not n.endswith((".log", ".out", ".err"))]:
            raise InputError(
                f"'{workdir}' is not a run, and holds {some_of(others, 3)}. Give a new or empty "
                "folder as --workdir."
            )
        return
    old = read_manifest(workdir)
    if not has_saved(workdir):  # Nothing is lost if a corrected command starts it afresh.
        return
    if (old.command, old.parent) != (manifest.command, manifest.parent):
        raise InputError(
            f"'{workdir}' holds a run that `{old.command}` made from something else. Give a new "
            "--workdir."
        )
    edits = ("classes", "outputs", "serving", "photos") if old.command == "edit" else ()
    if any(getattr(old, name) != getattr(manifest, name) for name in edits):
        raise InputError(f"'{workdir}' holds another edit of that run. Give a new --workdir.")
    require_same_config(workdir, manifest.config)
    require_same_data(workdir, old, manifest)


@contextlib.contextmanager
def claimed(workdir: epath.Path, manifest: Manifest) -> Iterator[None]:
    """Creates the run if it is new, and holds its lock. Only the first process writes."""
    require_usable(workdir, manifest)
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            fileio.make_folder(workdir)
            private_paths.remember(manifest.config)
            if not fileio.is_remote(workdir):
                # The system releases this lock when its holder dies, so none is ever stale.
                try:
                    stack.enter_context(filelock.FileLock(str(workdir / ".lock"), timeout=0))
                except filelock.Timeout as error:
                    raise InputError(
                        f"Another process is running in '{workdir}'. Stop it, or give another "
                        "--workdir."
                    ) from error
            if not has_saved(workdir):
                hidden = dataclasses.replace(manifest, config=private_paths.hidden(manifest.config))
                fileio.write_json(workdir / MANIFEST, dataclasses.asdict(hidden))
            elif _goes_further(workdir, read_manifest(workdir), manifest.config):
                stored = _stored_manifest(workdir)
                stored["config"][MAX_TASKS] = manifest.config[MAX_TASKS]
                stored |= {"classes": manifest.classes, "tasks": manifest.tasks}
                fileio.write_json(workdir / MANIFEST, stored)
        yield


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    path: epath.Path
    manifest: Manifest
    record: Record
    state: Entries

    def identity(self) -> str:
        """The same for a moved or copied run. It digests what is stored, so no release moves it."""
        return self._identity

    @functools.cached_property
    def _identity(self) -> str:
        described = [_stored_manifest(self.path), self.state.checksums()]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]

    def require_in_place(self) -> None:
        """For what a loaded model reads only when it is asked to."""
        with contextlib.suppress(InputError):
            if open_finished(self.path).identity() == self.identity():
                return
        raise InputError(
            f"'{self.path}' no longer holds the run {self.identity()}, which this model was loaded "
            "from. The model still predicts. For this, load the run from where it is now."
        )


def open_finished(path: fileio.PathLike) -> FinishedRun:
    workdir = fileio.resolve(path)
    manifest = read_manifest(workdir)
    newest = checkpoints_of(workdir, manifest).newest()
    record = Record.from_json(newest.record) if newest else Record()
    if newest is None or record.task < len(manifest.tasks):
        raise InputError(
            f"'{workdir}' has finished {record.task} of its {len(manifest.tasks)} tasks. Run the "
            "command that started it again, to finish it."
        )
    return FinishedRun(workdir, manifest, record, newest.state)
