"""Random access to a sequence of ArrayRecord files, from many threads or processes."""

import bisect
import itertools
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from cil_jax._data.sources.packed import fetching
from cil_jax._storage import fileio

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_SAMPLED_READS = 8  # Checks read a few images of every file. More means that a stage wants it.


def is_whole(path: str, count: int) -> bool:
    """A file's index is at its end, so one that was cut short has none."""
    reader = ArrayRecordReader(path, _RANDOM_ACCESS)
    return reader.ok() and reader.num_records() == count


class _Altered(OSError):
    """A record was read, and is not what was written."""


class _File:
    def __init__(self, path: str, fetches: bool, checksums: np.ndarray | None) -> None:
        self._origin = path
        self._fetches = fetches
        self._checksums = checksums
        self._reads = 0
        self._switch_to(path)
        self._lock = threading.Lock()  # Held while fetching, which the other threads wait for.

    def _switch_to(self, path: str) -> None:
        self._path = path
        self._idle: list[ArrayRecordReader] = []  # A reader serves one thread at a time.
        # ArrayRecord's own hashes show flipped bytes. Ours show a file of another packing, so each
        # record is checked only once.
        self._checked = np.zeros(0 if self._checksums is None else len(self._checksums), bool)

    def _take_reader(self) -> tuple[ArrayRecordReader, str]:
        with self._lock:
            self._reads += 1
            if self._fetches and self._reads == _SAMPLED_READS + 1:
                self._switch_to(fetching.fetched(self._origin))
            idle = self._idle.pop() if self._idle else None
            path = self._path
        return idle or ArrayRecordReader(path, _RANDOM_ACCESS), path

    def _record(self, reader: ArrayRecordReader, index: int) -> bytes:
        try:
            (record,) = reader.read([index])
        except (RuntimeError, IndexError) as error:
            raise (_Altered if "Corrupted" in str(error) else OSError)(str(error)) from error
        if self._checksums is not None and not self._checked[index]:
            if zlib.crc32(record) != self._checksums[index]:
                raise _Altered("a picture's checksum is wrong")
            self._checked[index] = True
        return record

    def read(self, index: int) -> bytes:
        reader, path = self._take_reader()
        try:
            record = self._record(reader, index)
        except OSError as error:
            if path != self._origin:  # A copy may have been removed, or be the damaged one.
                Path(path).unlink(missing_ok=True)
                with self._lock:
                    self._switch_to(self._origin)
                return self.read(index)
            if isinstance(error, _Altered):
                raise fileio.DamagedFile(
                    f"'{path}' is damaged ({error}). Run the same `cil-jax pack` again, or restore "
                    "it from a copy."
                ) from error
            raise OSError(f"'{path}' is out of reach or damaged: {error}") from error
        # A disk's file keeps one, which bounds open descriptors. A bucket's each have a client.
        if path == self._path and (not self._idle or fileio.is_remote(path)):
            self._idle.append(reader)
        return record


class RecordFiles:
    """With `fetches`, a file that is in demand is first read whole. `checksums` are CRC-32s."""

    def __init__(
        self,
        paths: Sequence[str],
        counts: Sequence[int],
        fetches: bool = False,
        checksums: np.ndarray | None = None,
    ) -> None:
        self.paths = list(paths)
        self.checksums = checksums
        self._counts = list(counts)
        self._fetches = fetches
        self._starts = [0, *itertools.accumulate(counts)]
        self._files = [
            _File(path, fetches, None if checksums is None else checksums[start:end])
            for path, start, end in zip(paths, self._starts, self._starts[1:])
        ]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return RecordFiles, (self.paths, self._counts, self._fetches, self.checksums)

    def __call__(self, row: int) -> bytes:
        file = bisect.bisect_right(self._starts, row) - 1
        return self._files[file].read(int(row) - self._starts[file])

    def __iter__(self) -> Iterator[bytes]:
        for path, count in zip(self.paths, self._counts):
            reader = ArrayRecordReader(path)
            for _ in range(count):
                yield reader.read()
            reader.close()
