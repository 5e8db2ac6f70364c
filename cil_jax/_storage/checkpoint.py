"""Saves a run's state so that a crash at any moment leaves the previous save whole.

The state is a dict of named entries. Each is written once, as an Orbax checkpoint of host
arrays, so it opens on any topology. A numbered JSON commit, written last, lists the entries of
one moment with their checksums. Nothing relies on a lock, or on renaming in an object store.
"""

import contextlib
import dataclasses
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, Protocol

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from cil_jax._devices import failures
from cil_jax._errors import InputError, Stop, some_of
from cil_jax._math.trees import Tree
from cil_jax._storage import fileio
from cil_jax._storage.fileio import DamagedFile

FORMAT = 3
_KEPT_COMMITS = 2
_EMPTY = "__empty__"  # Orbax refuses arrays with no element, so these are stored as their shape.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Listing:
    """Where an entry is, and what it must hold."""

    folder: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{6}-[\w-]*\Z")]
    crc32: int


class _StoredCommit(msgspec.Struct):
    format: int
    record: dict[str, Any]
    entries: dict[str, Listing]
    run: dict[str, Any] = {}


def as_entry(name: str, value: Tree) -> Tree:
    """The value as it will read back: host arrays in nested dicts."""
    if isinstance(value, Mapping):
        return {str(key): as_entry(f"{name}/{key}", item) for key, item in value.items()}
    if isinstance(value, list | tuple) or np.asarray(value).dtype.kind in "OUS":
        raise InputError(f"The state's {name!r} is a {type(value).__name__}. Use arrays in dicts.")
    return np.asarray(value)


def _checksum(value: Tree) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(value):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _encode(value: Tree) -> Tree:
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()} or {_EMPTY: np.zeros(1, bool)}
    if value.dtype.name == "bfloat16":
        return {"__bfloat16__": _encode(value.view(np.uint16))}
    return value if value.size else {_EMPTY + value.dtype.name: np.array(value.shape)}


def _decode(value: Tree) -> Tree:
    if not isinstance(value, dict):
        return np.asarray(value)
    key = next(iter(value))
    if key == "__bfloat16__":
        return _decode(value[key]).view(jax.numpy.bfloat16)
    if key.startswith(_EMPTY):
        return {} if key == _EMPTY else np.zeros(value[key], key.removeprefix(_EMPTY))
    return {key: _decode(item) for key, item in value.items()}


@contextlib.contextmanager
def _orbax(compresses: bool = False) -> Iterator[ocp.Checkpointer]:
    # Every host holds the whole state, so each process works alone, with no barrier.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, use_compression=compresses)
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        yield checkpointer


class Entries(Mapping[str, Tree]):
    """A commit's state, read and verified one entry at a time."""

    def __init__(self, folder: epath.Path, listed: Mapping[str, Listing]) -> None:
        self.folder = folder
        self.listed = listed
        self._loaded: dict[str, Tree] = {}

    def load(self) -> None:
        self._loaded = dict(self)

    def __getitem__(self, name: str) -> Tree:
        if name in self._loaded:
            return self._loaded[name]
        listing = self.listed[name]
        path = self.folder / listing.folder
        hint = "Run the command that made the run again, or restore it from a copy."
        try:
            with _orbax() as checkpointer:
                value = _decode(checkpointer.restore(path)["value"])
        except Exception as error:  # Orbax and TensorStore raise many kinds on damaged files.
            if failures.is_out_of_memory(error):
                raise
            raise DamagedFile(f"'{path}' is damaged ({type(error).__name__}). {hint}") from error
        if _checksum(value) != listing.crc32:
            raise DamagedFile(f"'{path}' is damaged (its checksum is wrong). {hint}")
        if "/" not in name:  # A model is asked for again and again. Shelves can be gigabytes.
            self._loaded[name] = value
        return value

    def checksums(self) -> dict[str, int]:
        return {name: listing.crc32 for name, listing in self.listed.items()}

    def __contains__(self, name: object) -> bool:
        return name in self.listed

    def __iter__(self) -> Iterator[str]:
        return iter(self.listed)

    def __len__(self) -> int:
        return len(self.listed)


class Commit(NamedTuple):
    format: int
    record: dict[str, Any]
    state: Entries
    number: int
    mark: Mapping[str, Any]  # Its owner's, if it has one.


class Owner(Protocol):
    """Tells a run's commits from others that were copied beside them."""

    mark: dict[str, Any]

    def disagreements(self, commit: Commit) -> list[str] | None: ...


class Checkpoints:
    """A run's commits. Each that is read passes through `upgrade`, whatever its format."""

    def __init__(
        self,
        workdir: epath.Path,
        owner: Owner | None = None,
        upgrade: Callable[[Commit], Commit] = lambda commit: commit,
    ) -> None:
        self._upgrade = upgrade
        self._folder = workdir / "checkpoints"
        self._owner = owner
        self._mark: Mapping[str, Any] = owner.mark if owner else {}
        self._written: dict[str, tuple[Tree, Listing]] = {}  # Each entry and its listing.
        self._kept: dict[str, Mapping[str, Listing]] = {}  # Good commits' listings, oldest first.

    def _names(self) -> list[str]:
        return fileio.names_in(self._folder)

    def _read(self, name: str) -> Commit | DamagedFile:
        path = self._folder / name
        try:
            content = fileio.read_versioned(path, FORMAT)
            if not fileio.pop_checksum(content):
                raise DamagedFile(
                    f"'{path}' is damaged (its checksum is wrong). Run the command that made the "
                    "run again, or restore it from a copy."
                )
            stored = fileio.require_shape(path, content, _StoredCommit)
            state = Entries(self._folder, stored.entries)
            number = int(name[:6])
            return self._upgrade(Commit(stored.format, stored.record, state, number, stored.run))
        except DamagedFile as error:
            return error

    def _commits(self) -> dict[str, Commit | DamagedFile]:
        """Newest first, without other runs'."""
        names = [name for name in self._names() if re.fullmatch(r"[0-9]{6}\.json", name)]
        commits = {name: self._read(name) for name in reversed(names)}
        if self._owner is None:
            return commits
        verdicts = {
            name: self._owner.disagreements(commit)
            for name, commit in commits.items()
            if isinstance(commit, Commit)
        }
        own = [name for name, keys in verdicts.items() if keys == []]
        if not own and (keys := next(filter(None, verdicts.values()), None)):
            raise InputError(
                f"The run.json in '{self._folder.parent}' doesn't match its checkpoints: they "
                f"differ in {some_of(keys)}. Restore the whole run from a copy."
            )
        # A run that marks its commits goes on doing so, so an unmarked later one is another's.
        others = [n for n, keys in verdicts.items() if keys or (own and n > own[0])]
        return {name: commit for name, commit in commits.items() if name not in others}

    def newest(self) -> Commit | None:
        """The newest commit, with a lazy state, for a reader that changes nothing."""
        commit = next(iter(self._commits().values()), None)
        if isinstance(commit, DamagedFile):
            raise commit
        return commit

    def restore(self, newest: int | None = None) -> Commit | None:
        """The newest commit that is whole, up to this number, with its state in memory."""
        failure = None
        for name, commit in self._commits().items():
            if newest is not None and int(name[:6]) > newest:
                continue
            try:
                if isinstance(commit, DamagedFile):
                    raise commit
                commit.state.load()
            except DamagedFile as error:
                failure = error
                _log.warning("Checkpoint %s is damaged; trying the one before. %s", name, error)
                continue
            listed = commit.state.listed
            self._written = {entry: (commit.state[entry], listed[entry]) for entry in listed}
            self._kept = {name: listed}
            self._mark = self._mark or commit.mark
            return commit
        if failure:
            raise InputError(
                f"No checkpoint in '{self._folder}' is whole. Restore the run from a copy, or "
                "give a new --workdir."
            ) from failure
        return None

    def save(self, record: Mapping[str, Any], state: Mapping[str, Tree]) -> None:
        """Writes the entries that changed, then the commit, then prunes."""
        numbers = [int(name[:6]) for name in self._names() if re.match("[0-9]{6}", name)]
        number = f"{max(numbers, default=0) + 1:06d}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            written = {name: self._write(number, name, value) for name, value in state.items()}
            listed = {name: listing for name, (_, listing) in written.items()}
            entries = {name: dataclasses.asdict(listing) for name, listing in listed.items()}
            content = {"format": FORMAT, "record": record, "entries": entries, "run": self._mark}
            fileio.write_checksummed(self._folder / f"{number}.json", content)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            with contextlib.suppress(OSError):
                self._remove(lambda name: name.startswith(number))
            raise Stop(
                f"Can't save in '{self._folder}' ({str(error)[:200]}). The last good checkpoint "
                "stands: free some space, and run the same command again."
            ) from error
        self._written = written
        self._kept = dict([*self._kept.items(), (f"{number}.json", listed)][-_KEPT_COMMITS:])
        self._prune()

    def drop_working_entries(self) -> None:
        """Removes any earlier commit that lists an entry which the newest one has let go.

        Such an entry, or a stage's progress, may have the features of every training image.
        """
        newest = dict([*self._kept.items()][-1:])
        entries = {entry for listed in newest.values() for entry in listed}
        if any(listed.keys() - entries for listed in self._kept.values()):
            self._kept = newest
            self._prune()

    def _prune(self) -> None:
        used = {listing.folder for kept in self._kept.values() for listing in kept.values()}
        self._remove(lambda name: name not in used and name not in self._kept)

    def _write(self, number: str, name: str, value: Tree) -> tuple[Tree, Listing]:
        if name in self._written and self._written[name][0] is value:
            return self._written[name]
        folder = f"{number}-{re.sub(r'[^A-Za-z0-9]', '_', name)}-{zlib.crc32(name.encode()):x}"
        # Weights and features hardly shrink, and trying takes longer than writing them.
        with _orbax(compresses=isinstance(value, dict) and "pixels" in value) as checkpointer:
            checkpointer.save(self._folder / folder, {"value": _encode(value)})
        return value, Listing(folder, _checksum(value))

    def _remove(self, unwanted: Callable[[str], bool]) -> None:
        # Commits go first, so that none outlives its entries.
        for name in sorted(filter(unwanted, self._names()), key=lambda n: not n.endswith(".json")):
            path = self._folder / name
            if re.match(r"\.?\d{6}", name):
                path.rmtree() if path.is_dir() else path.unlink()
