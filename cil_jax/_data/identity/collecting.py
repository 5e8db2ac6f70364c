"""Collects a data set's fingerprints as training decodes its files, to spare a pass over them."""

import jax
import numpy as np

from cil_jax._data.identity import matching
from cil_jax._data.sources.catalog import Catalog
from cil_jax._devices import sharding

_SHARED_AT_ONCE = 16_384  # Rows, of which every host gets a copy from every other.


class Fingerprints:
    def __init__(self, catalog: Catalog, wanted: np.ndarray) -> None:
        self._catalog = catalog
        self._table = np.zeros((len(wanted), matching.FINGERPRINT.itemsize), np.uint8)
        self.wanted = wanted.copy()  # [files]: those that whoever decodes them should `note`.

    def note(self, row: int, fingerprint: bytes) -> None:
        self._table[row] = np.frombuffer(fingerprint, np.uint8)
        self.wanted[row] = False

    def note_all(self, rows: np.ndarray, fingerprints: np.ndarray) -> None:
        self._table[rows] = fingerprints
        self.wanted[rows] = False

    def _share(self, rows: np.ndarray) -> None:
        for start in range(0, len(rows), _SHARED_AT_ONCE):
            part = rows[start : start + _SHARED_AT_ONCE]
            # Each host has a row's fingerprint or else zeros, so none wins over a whole one.
            found = sharding.all_gather_hosts(self._table[part])
            whose = matching.digests_in(found).any(-1).argmax(0)
            self.note_all(part, found[whose, np.arange(len(part))])

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Reads the files that no host has met, as after a resume. Every process must call it."""
        self._share(rows)
        unmet = rows[~matching.digests_in(self._table[rows]).any(1)]
        own = unmet[jax.process_index() :: jax.process_count()]
        self.note_all(own, matching.of_files(self._catalog.read, own.tolist()))
        self._share(unmet)
        return self._table[rows]
