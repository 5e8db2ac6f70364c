"""Tells failing storage from a broken image: the first stops a run, and the second is skipped."""

import dataclasses
import os
import stat
import time
from collections.abc import Callable

from etils import epath

from cil_jax._data.images.decoding import BrokenImage
from cil_jax._errors import Stop
from cil_jax._storage import fileio

MAX_IMAGE_BYTES = 2 * 10**9  # The most pixels that are decoded take this much in 16-bit RGBA.
_PAUSES = (0.2, 2.0, 8.0)  # Seconds before each further try.
_SHELL_PIPES = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # Somebody does write to these.


def read_file(path: str) -> bytes:
    """A file's bytes. A named pipe or a device, which may never end, is a BrokenImage."""
    if fileio.is_remote(path):
        return epath.Path(path).read_bytes()
    status = os.stat(path)
    if status.st_size > MAX_IMAGE_BYTES:
        raise BrokenImage(
            f"it is past the limit of {MAX_IMAGE_BYTES / 1e9:g} GB for an image's file"
        )
    if not stat.S_ISREG(status.st_mode) and not path.startswith(_SHELL_PIPES):
        raise BrokenImage("it is a pipe, a device or a folder, and not a file")
    with open(path, "rb", buffering=0) as file:
        return file.read()


@dataclasses.dataclass(frozen=True)
class RetryingReader:
    """Skipping what storage fails to give would make a run's images depend on chance."""

    read: Callable[[int], bytes]

    def __call__(self, row: int) -> bytes:
        pauses = iter(_PAUSES)
        while True:
            try:
                return self.read(row)
            except OSError as error:
                if (pause := next(pauses, None)) is None:
                    raise Stop(
                        f"The data can't be read ({error}). Restore it, and run the same command "
                        "again to resume."
                    ) from error
                time.sleep(pause)
