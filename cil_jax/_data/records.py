"""Random access to a sequence of ArrayRecord files, from many threads or processes."""

import bisect
import itertools
import threading
from collections.abc import Iterator, Sequence

from array_record.python.array_record_module import ArrayRecordReader

from cil_jax._data import fetching

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_SAMPLED_READS = 8  # Checks read a few images of every file. More means that a stage wants it.


def is_whole(path: str, count: int) -> bool:
    """A file's index is at its end, so one that was cut short has none."""
    reader = ArrayRecordReader(path, _RANDOM_ACCESS)
    return reader.ok() and reader.num_records() == count


class _File:
    def __init__(self, path: str, fetches: bool) -> None:
        self._origin = self._path = path
        self._fetches = fetches
        self._reads = 0
        self._reader: ArrayRecordReader | None = None
        self._lock = threading.Lock()  # Held while fetching, which the other threads wait for.

    def _take_reader(self) -> tuple[ArrayRecordReader, str]:
        with self._lock:
            self._reads += 1
            if self._fetches and self._reads == _SAMPLED_READS + 1:
                self._path = fetching.fetched(self._origin)
                self._reader = None
            idle = self._reader
            self._reader = None  # A reader serves one thread at a time.
            path = self._path
        return idle or ArrayRecordReader(path, _RANDOM_ACCESS), path

    def read(self, index: int) -> bytes:
        reader, path = self._take_reader()
        try:
            (record,) = reader.read([index])
        except (RuntimeError, IndexError) as error:
            self._path = self._origin  # A copy may have been removed, or be the damaged one.
            raise OSError(f"'{path}' is damaged: {error}") from error
        if path == self._path:  # One stays open for each file, which bounds open descriptors.
            self._reader = reader
        return record


class RecordFiles:
    """With `fetches`, a file that is in demand is first read whole."""

    def __init__(self, paths: Sequence[str], counts: Sequence[int], fetches: bool = False) -> None:
        self.paths = list(paths)
        self._counts = list(counts)
        self._fetches = fetches
        self._starts = [0, *itertools.accumulate(counts)]
        self._files = [_File(path, fetches) for path in paths]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return RecordFiles, (self.paths, self._counts, self._fetches)

    def __call__(self, row: int) -> bytes:
        file = bisect.bisect_right(self._starts, row) - 1
        return self._files[file].read(int(row) - self._starts[file])

    def __iter__(self) -> Iterator[bytes]:
        for path, count in zip(self.paths, self._counts):
            reader = ArrayRecordReader(path)
            for _ in range(count):
                yield reader.read()
            reader.close()
