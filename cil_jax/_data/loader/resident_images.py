"""Images that the devices hold: those in the host's memory, and files that are decoded once."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cil_jax._data import examples
from cil_jax._data.examples import Examples, Source
from cil_jax._data.images.transform import Transform
from cil_jax._devices import sharding, stopping
from cil_jax._devices.pools import Block, Resident, block_of

_DECODED_AT_ONCE = 2048


class PlannedImages(NamedTuple):
    """About the most that a run reads at a time, so that its pools are made only once."""

    in_memory: Mapping[int, int]  # For each side.
    held_out_files: int


def in_memory(data: Examples, planned: Mapping[int, int]) -> Resident:
    arrays, rows = examples.pixel_rows(data)
    side = arrays[0].shape[1]
    return Resident(
        pool="images",
        contents="the exemplars and other decoded images",
        blocks=[block_of(array, 3 * side**2) for array in arrays],
        index=rows[:, None],
        width=3 * side**2,
        dtype=np.dtype(np.uint8),
        planned=planned.get(side, 0),
    )


class HeldFiles:
    """A catalog's files as canvases or test views. Each host decodes only its own devices' part."""

    def __init__(
        self, source: Source, transform: Transform, for_training: bool, planned: int
    ) -> None:
        self.contents = "the training images" if for_training else "the held-out images"
        self.side = transform.canvas_side if for_training else transform.view_size
        self._source = source
        self._transform = transform
        self._for_training = for_training
        self._planned = planned
        # Zeros for a file that this host hasn't decoded or for a centre view, and -1 if broken.
        self._shapes = np.zeros((len(source.catalog.names), 2), np.int32)

    def resident(self, file_rows: np.ndarray) -> Resident:
        return Resident(
            pool=self.contents,
            contents=self.contents,
            blocks=[Block(self, len(self._shapes), self._decode)],
            index=file_rows[:, None],
            width=3 * self.side**2,
            dtype=np.dtype(np.uint8),
            planned=self._planned,
        )

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        quiet = Source(self._source.catalog, max_broken=1.0, warns=False)
        quiet.fingerprints = self._source.fingerprints
        pixels = examples.blank(len(rows), self._transform, self._for_training).pixels
        for start in range(0, len(rows), _DECODED_AT_ONCE):
            if stopping.asked():  # The loop then stops before its first step.
                break
            part = slice(start, start + _DECODED_AT_ONCE)
            decoded = quiet.load(rows[part], self._transform, self._for_training)
            self._shapes[rows[part]] = np.where(decoded.readable[:, None], decoded.shapes, -1)
            pixels[part] = decoded.pixels
        return pixels.reshape(len(rows), -1)

    def shapes_of(self, rows: np.ndarray) -> np.ndarray:
        """Of files that are on the devices. Every process must call it."""
        known = sharding.all_gather_hosts(self._shapes[rows])
        broken = known[..., 0].min(0) < 0
        # Every process meets these again, so that all name them, and stop together if they must.
        self._source.load(rows[broken], self._transform, self._for_training)
        return np.where(broken[:, None], -1, known.max(0))
