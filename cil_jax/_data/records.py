"""Random access to a sequence of ArrayRecord files, from many threads or processes."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"


def is_whole(path: str, count: int) -> bool:
    """A file's index is at its end, so one that was cut short has none."""
    reader = ArrayRecordReader(path, _RANDOM_ACCESS)
    return reader.ok() and reader.num_records() == count


class RecordFiles:
    def __init__(self, paths: Sequence[str], counts: Sequence[int]) -> None:
        self.paths, self._counts = list(paths), list(counts)
        self._starts = [0, *itertools.accumulate(counts)]
        self._idle: list[list[Any]] = [[] for _ in paths]  # A reader serves one thread at a time.

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFiles, (self.paths, self._counts)

    def __call__(self, row: int) -> bytes:
        file = bisect.bisect_right(self._starts, row) - 1
        try:
            reader = self._idle[file].pop()
        except IndexError:
            reader = ArrayRecordReader(self.paths[file], _RANDOM_ACCESS)
        try:
            record = reader.read([int(row) - self._starts[file]])[0]
        except (RuntimeError, IndexError) as error:
            raise OSError(f"'{self.paths[file]}' is damaged: {error}") from error
        if not self._idle[file]:  # One stays open for each file, which bounds open descriptors.
            self._idle[file].append(reader)
        return record

    def __iter__(self) -> Iterator[bytes]:
        for path, count in zip(self.paths, self._counts):
            reader = ArrayRecordReader(path)
            for _ in range(count):
                yield reader.read()
            reader.close()
