"""One kind of path for local disks and object stores, and the safe ways to write to it."""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from etils import epath

from cil_jax._errors import InputError
from cil_jax._storage import bounded_reading, partial_files

PathLike = str | os.PathLike[str]
MAX_STORED_JSON_BYTES = 256 * bounded_reading.MEGABYTE


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve(path: PathLike) -> epath.Path:
    """Makes a local path absolute, and leaves a `gs://` one as it is."""
    try:
        return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))
    except KeyError as error:
        raise InputError(f"Can't open '{path}'. Give a local path, or a gs:// one.") from error


def is_within(path: epath.Path, folder: epath.Path) -> bool:
    """Whether `path` is `folder` or lies inside it, through any links."""
    inner, outer = (str(p) if is_remote(p) else os.path.realpath(p) for p in (path, folder))
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def cache_folder(name: str) -> Path:
    """A local folder for files that can be made again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("CIL_JAX_CACHE") or home / "cil_jax") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def make_folder(path: epath.Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"Can't create the folder '{path}' ({error.strerror}). Choose another path."
        ) from error


def names_in(folder: epath.Path) -> list[str]:
    """Sorted; none if the folder doesn't exist, as an empty one in an object store never does."""
    if not folder.exists():
        return []

    def is_marker(path: epath.Path) -> bool:  # The empty object that a cloud console makes.
        return path == folder or (path.name == folder.name and not path.exists())

    return sorted(path.name for path in folder.iterdir() if not is_marker(path))


@contextlib.contextmanager
def replacing(path: PathLike, sole_writer: bool = False) -> Iterator[Path]:
    """Yields a local file to write, which takes the place of `path` if the block ends well.

    With `sole_writer` its name is always the same, so that the next attempt overwrites whatever
    a killed one left. Otherwise each process has its own.
    """
    if is_remote(path):  # An object store can't rename, and publishes whole objects anyway.
        with tempfile.TemporaryDirectory() as scratch:
            yield (partial := Path(scratch, "partial"))
            epath.Path(partial).copy(path, overwrite=True)
        return
    writer = "" if sole_writer else f".{os.getpid()}"
    partial = Path(path).with_name(f".{Path(path).name}{writer}.partial")
    with partial_files.removed_afterwards(partial):
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def write_whole(path: PathLike, content: bytes | str) -> None:
    """Writes a file so that a reader sees all of the old content or all of the new."""
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_remote(path):  # This needs no local disk.
        epath.Path(path).write_bytes(content)
        return
    try:
        with replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:  # A full disk's names no file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def write_json(path: PathLike, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def write_checksummed(path: PathLike, content: dict[str, Any]) -> None:
    """Writes a JSON object with one more key, `crc32`, which covers all the others."""
    write_whole(path, json.dumps(content | {"crc32": _checksum(content)}))


def pop_checksum(content: dict[str, Any]) -> bool:
    """Takes `crc32` out of what `write_checksummed` wrote, and says whether it was right."""
    return content.pop("crc32", None) == _checksum(content)


class DamagedFile(InputError):
    """A stored file can't be read back as it was written."""


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


def require_shape(path: epath.Path, content: object, shape: Any) -> Any:
    """Returns a file's JSON as an annotated type, or refuses it. Unknown keys are left out."""
    try:
        return msgspec.convert(content, shape)
    except ValueError as error:
        raise DamagedFile(f"'{path}' is damaged ({error}). Restore it from a copy.") from error


def read_versioned(
    path: epath.Path, newest_format: int, max_bytes: int = MAX_STORED_JSON_BYTES
) -> dict[str, Any]:
    """Reads a JSON file that carries a `format`, refusing one from a later release."""
    try:
        content = bounded_reading.parse_json(bounded_reading.read_bytes(path, max_bytes))
        newer = msgspec.convert(content, _Versioned).format > newest_format
    except (OSError, ValueError) as error:
        raise DamagedFile(f"'{path}' is damaged ({error}). Restore it from a copy.") from error
    if newer:
        raise InputError(
            f"'{path}' is in format {content['format']}, and this release reads formats up to "
            f"{newest_format}. Upgrade cil-jax."
        )
    return content
