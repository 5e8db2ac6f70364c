"""The JSON files of a packed set (see `docs/formats.md`), and opening the set."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from etils import epath

from cil_jax._data.sources.catalog import Catalog
from cil_jax._data.sources.packed.records import RecordFiles, is_whole
from cil_jax._devices.threads import WAITING_THREADS, thread_map
from cil_jax._errors import InputError
from cil_jax._storage import fileio

Json = dict[str, Any]
FORMAT = 1
INDEX = "packed.json"
PLAN = "packing.json"
_MAX_INDEX_BYTES = 2 * 10**9  # An image takes about 70 bytes.
_FileName = Annotated[str, msgspec.Meta(pattern=r"\A[\w-]+\.array_record\Z")]
_Number = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_HINT = "Run the same `cil-jax pack` again."


def _damaged(path: epath.Path, how: object) -> fileio.DamagedFile:
    return fileio.DamagedFile(f"'{path}' is damaged ({how}). {_HINT}")


def read_checked(path: epath.Path) -> Json:
    """Sets that were packed without checksums have neither a `crc32` nor `checksums`."""
    try:
        content = fileio.read_versioned(path, FORMAT, _MAX_INDEX_BYTES)
    except fileio.DamagedFile as error:
        raise _damaged(path, error.__cause__) from error
    has_checksums = "crc32" in content or "checksums" in content
    if has_checksums and not fileio.pop_checksum(content):
        raise _damaged(path, "its checksum is wrong")
    return content


class _Index(msgspec.Struct):
    files: dict[_FileName, _Number]  # With their counts of records.
    classes: list[str]
    names: list[str]
    labels: list[_Number]
    splits: list[Literal[0, 1, 2]]
    sizes: list[_Number]
    checksums: list[_Number] | None = None

    def __post_init__(self) -> None:
        columns = self.labels, self.splits, self.sizes, self.checksums
        lengths = {len(column) for column in columns if column is not None}
        if lengths | {sum(self.files.values())} != {len(self.names)} or not self.names:
            raise ValueError("its lists and its files differ in length")
        if not max(self.labels) < len(set(self.classes)) == len(self.classes):
            raise ValueError("its labels don't fit its classes")
        "".join(self.names + self.classes).encode(errors="surrogateescape")


def open_packed(root: epath.Path) -> Catalog:
    if not (root / INDEX).exists():
        raise InputError(f"'{root}' is only partly packed. {_HINT}")
    content = read_checked(root / INDEX)
    try:
        index = msgspec.convert(content, _Index)
    except ValueError as error:
        raise _damaged(root / INDEX, error) from error
    paths = [str(root / file) for file in index.files]
    counts = list(index.files.values())
    whole = thread_map(lambda file: is_whole(*file), zip(paths, counts), WAITING_THREADS)
    if not all(whole):
        raise InputError(f"'{paths[whole.index(False)]}' is missing or damaged. {_HINT}")
    checksums = None if index.checksums is None else np.array(index.checksums, np.int64)
    return Catalog(
        str(root),
        index.classes,
        index.names,
        np.array(index.labels, np.int32),
        np.array(index.splits, np.int8),
        np.array(index.sizes, np.int64),
        RecordFiles(paths, counts, fetches=True, checksums=checksums),
        known_whole=True,
    )
