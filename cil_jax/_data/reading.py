"""Tells failing storage from a broken image: the first stops a run, and the second is skipped."""

import dataclasses
import time
from collections.abc import Callable

from cil_jax._errors import Stop

_PAUSES = (0.2, 2.0, 8.0)  # Seconds before each further try.


@dataclasses.dataclass(frozen=True)
class PatientReader:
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
