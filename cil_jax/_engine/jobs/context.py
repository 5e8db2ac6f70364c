"""What all of a run's jobs share: the devices, and what stays on them."""

import functools
import math

from jax.sharding import Mesh

from cil_jax._data import examples
from cil_jax._data.examples import Examples, Source
from cil_jax._data.images.transform import Transform
from cil_jax._data.loader.feeds import Feed
from cil_jax._data.loader.image_feed import image_feed
from cil_jax._data.loader.image_loader import AUGMENTED, Viewing
from cil_jax._data.loader.resident_images import HeldFiles, PlannedImages
from cil_jax._data.loader.samplers import Sampler
from cil_jax._devices import sharding
from cil_jax._devices.pools import Pools
from cil_jax._engine.execution import Execution
from cil_jax._math import randomness

# Both are shares of a stage's room, which is three quarters of the devices' memory.
_SHARE_KEPT_BETWEEN_STAGES = 2 / 3
_SHARE_FOR_HELD_OUT = 1 / 3


class JobContext:
    def __init__(
        self,
        mesh: Mesh,
        execution: Execution,
        transform: Transform,
        seed: int,
        planned: PlannedImages,
    ) -> None:
        self.mesh = mesh
        self.execution = execution
        self.transform = transform
        self.stored_view_seed = randomness.derive(seed, "stored views")
        self._planned = planned
        self._files: dict[tuple[Source, bool], HeldFiles] = {}

    @functools.cached_property
    def _room(self) -> int:
        return self.execution.room_for_images(self.mesh)

    @functools.cached_property
    def pools(self) -> Pools:
        room = self._room or math.inf  # On the CPU, the devices' memory is the host's.
        kept = _SHARE_KEPT_BETWEEN_STAGES * room
        return Pools(self.mesh, room, kept, self.execution.pads(self.mesh))

    def _held_files(self, data: Examples, viewing: Viewing) -> HeldFiles | None:
        """Unless they don't fit, or holding them would change a view."""
        source = examples.source_of(data)
        for_training = viewing.kind == AUGMENTED
        if not source or not self._room or (examples.file_rows(data) < 0).all():
            return None
        if for_training and not viewing.from_canvases:
            return None
        planned = 0 if for_training else self._planned.held_out_files
        if (source, for_training) not in self._files:
            made = HeldFiles(source, self.transform, for_training, planned)
            self._files[source, for_training] = made
        files = self._files[source, for_training]
        if any(pixels.shape[1] != files.side for pixels in examples.pixel_rows(data)[0]):
            return None
        needed = sharding.round_up(max(len(data), planned), self.mesh.size) * 3 * files.side**2
        if needed <= self._room * (1 if for_training else _SHARE_FOR_HELD_OUT):
            return files
        self.pools.announce(files.contents, False, needed)
        return None

    def image_feed(self, data: Examples, sampler: Sampler, viewing: Viewing, recurs: bool) -> Feed:
        """Files that are read again and again are decoded once, if the devices can hold them."""
        files = self._held_files(data, viewing) if recurs else None
        kernels = self.execution.cpu_kernels and self.mesh.devices.flat[0].platform == "cpu"
        return image_feed(
            data, sampler, self.mesh, viewing, files, self._planned.in_memory, kernels
        )
