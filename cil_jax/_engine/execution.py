"""The `run.*` keys, which say how a run executes and change its results by rounding at most."""

import dataclasses

import numpy as np
from jax.sharding import Mesh

from cil_jax._devices import sharding

_SHARE_FOR_IMAGES = 3 / 4  # Of a device's memory. The step has the rest.
_ACCELERATOR_DEPTH = 32
_DISPATCH_BYTES = 256 << 20
_NARROWEST_PASS = 8


def _on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


@dataclasses.dataclass(frozen=True)
class Execution:
    """`docs/configuration.md` explains each key."""

    base_from: str = ""
    feature_cache: str = ""
    checkpoint_seconds: float = 300.0
    checkpoint_steps: int = 0
    threads: int = 0
    workers: int = 0
    forward_batch: int = 0
    dispatch_steps: int = 0
    device_bytes: int = 0
    trunk_cache_bytes: int = 2 << 30
    cpu_kernels: bool = True
    static_shapes: bool | None = None
    profile: str = ""

    def pads(self, mesh: Mesh) -> bool:
        """On the CPU, arithmetic on padding costs more than compiling does."""
        return not _on_cpu(mesh) if self.static_shapes is None else bool(self.static_shapes)

    def device_limit(self, mesh: Mesh) -> int:
        """The bytes that one device offers; 0 if that is unknown, as on the CPU."""
        if self.device_bytes:
            return self.device_bytes
        if _on_cpu(mesh):
            return 0
        mine = min(
            (device.memory_stats() or {}).get("bytes_limit", 0) for device in mesh.local_devices
        )
        # Every host must decide alike. In MiB, since only 32 bits travel.
        return int(sharding.all_gather_hosts(np.array(mine >> 20, np.int32)).min()) << 20

    def room_for_images(self, mesh: Mesh) -> int:
        """The bytes of rows that a stage may keep on all the devices; 0 if that is unknown."""
        return int(_SHARE_FOR_IMAGES * self.device_limit(mesh)) * mesh.size

    def dispatch_depth(self, mesh: Mesh, step_bytes: int) -> int:
        """`step_bytes` is the size of one device's inputs to one step."""
        fitting = np.clip(_DISPATCH_BYTES // max(step_bytes, 1), 1, _ACCELERATOR_DEPTH)
        # On the CPU a dispatch costs nothing beside a step, and a long one delays pre-emption.
        return self.dispatch_steps or (1 if _on_cpu(mesh) else int(fitting))

    def forward_batch_size(self, mesh: Mesh, rows: int, of_table: bool) -> int:
        usual = 64 if _on_cpu(mesh) else 128 * mesh.size
        usual = max(usual, 256) if of_table else usual
        # Padding costs as much as an image, and each size costs a program.
        while usual >= 2 * max(rows, _NARROWEST_PASS) and not self.pads(mesh):
            usual //= 2
        return sharding.round_up(self.forward_batch or usual, mesh.size)
