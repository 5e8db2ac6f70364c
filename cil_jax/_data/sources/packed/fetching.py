"""Brings a whole file near in one sequential read, so that its records cost no round trip each."""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import filelock
from etils import epath

from cil_jax._math import randomness
from cil_jax._storage import fileio

_PIECE = 32 << 20
_SPARE_SHARE = 0.1  # Of the cache's disk, which copies leave free.
_IDLE_SECONDS = 3600  # A copy fetched or found since then may be in use.
_log = logging.getLogger(__name__)


def _has_room(folder: Path, size: int) -> bool:
    usage = shutil.disk_usage(folder)
    return usage.free - size >= _SPARE_SHARE * usage.total


def _make_room(folder: Path, size: int) -> bool:
    copies = sorted((path.stat().st_mtime, path) for path in folder.glob("*.array_record"))
    for used, path in copies:
        if not _has_room(folder, size) and used < time.time() - _IDLE_SECONDS:
            path.unlink(missing_ok=True)
    return _has_room(folder, size)


def _local_copy(path: str) -> str:
    status = epath.Path(path).stat()
    folder = fileio.cache_folder("packed")
    copy = folder / f"{randomness.derive(path, status.length, status.mtime):x}.array_record"
    with filelock.FileLock(copy.with_suffix(".lock")):  # Worker processes want the same files.
        if not copy.exists():
            if not _make_room(folder, status.length):
                raise OSError(f"'{folder}' has no room; CIL_JAX_CACHE can move it")
            with (
                fileio.replacing(copy, sole_writer=True) as partial,
                epath.Path(path).open("rb") as source,
                partial.open("wb") as target,
            ):
                shutil.copyfileobj(source, target, _PIECE)
        os.utime(copy)
    return str(copy)


def fetched(path: str) -> str:
    """A bucket's file is copied to the local cache, and a disk's is read into the page cache."""
    if not fileio.is_remote(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            while file.read(_PIECE):
                pass
        return path
    try:
        return _local_copy(path)
    except OSError as error:
        _log.warning("Reading '%s' one image at a time, since it can't be copied: %s", path, error)
        return path
