"""Keeps rows of host arrays on the devices from stage to stage, and uploads only the new ones.

A pool is one array [capacity, width], split over the devices. Its shape stays the same while rows
come and go, so one program writes it and one reads it for a whole run. Rows are flat, since a TPU
pads an array's last two axes. Every process makes the same calls, and so the same decisions.
"""

import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.stages import Wrapped

from cil_jax._devices import sharding
from cil_jax._devices.sharding import SHARDED

_PIECE_BYTES = 32 << 20  # For each device. The host never builds more of an upload than this.
_SLACK = 9 / 8  # Plans are estimates, and tasks differ a little in size.
_log = logging.getLogger(__name__)


class Block(NamedTuple):
    """Rows that never change, and that are known again by the identity of their `owner`."""

    owner: object
    rows: int
    read: Callable[[np.ndarray], np.ndarray]  # From row numbers to [rows, width].


def block_of(array: np.ndarray, width: int) -> Block:
    """An array, cut into rows of this width."""
    return Block(array, array.size // width, array.reshape(-1, width).__getitem__)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Resident:
    """What a stage reads from one pool."""

    pool: str
    contents: str  # For the log.
    blocks: Sequence[Block]
    index: np.ndarray  # [examples, pieces]: rows of the blocks laid end to end, or -1 for zeros.
    width: int
    dtype: np.dtype
    planned: int = 0  # The most rows that the pool is expected to need in this run.
    lasts: bool = True  # Whether later stages may ask for the same blocks.

    @property
    def key(self) -> tuple[str, int, str]:
        return self.pool, self.width, self.dtype.name

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(block.rows for block in self.blocks)])

    @functools.cached_property
    def wanted(self) -> np.ndarray:
        """The rows that `index` names, in order and once each."""
        named = np.zeros(self._starts[-1] + 1, bool)
        named[self.index] = True
        return np.flatnonzero(named[:-1])

    def by_block(self, rows: np.ndarray) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        """Each block that has some of `rows`: where in `rows` they are, and where in the block."""
        for block, start in zip(self.blocks, self._starts):
            if len(places := np.flatnonzero((rows >= start) & (rows < start + block.rows))):
                yield block, places, rows[places] - start

    def read(self, rows: np.ndarray) -> np.ndarray:
        """[..., pieces * width] on the host, from rows [..., pieces] of the blocks."""
        values = np.zeros((rows.size, self.width), self.dtype)
        for block, places, own in self.by_block(rows.reshape(-1)):
            values[places] = block.read(own)
        return values.reshape(*rows.shape[:-1], -1)


@functools.cache
def _compile_zeros(mesh: Mesh) -> Wrapped:
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=NamedSharding(mesh, SHARDED))


@functools.cache
def _compile_write(mesh: Mesh) -> Wrapped:
    def write_rows(shard: Array, places: Array, values: Array) -> Array:
        return shard.at[places].set(values, mode="drop", unique_indices=True)

    return sharding.jit_shard_map(write_rows, mesh, SHARDED, SHARDED, donate=(0,))


class _Known(NamedTuple):
    owner: weakref.ref[object]
    first: int  # The pool's number for the block's first row.
    slots: np.ndarray  # Where each row was last put. It may have been overwritten since.


class Pool:
    """Slot s is on device s % devices, so that new rows are dealt evenly."""

    def __init__(self, like: Resident, capacity: int, mesh: Mesh) -> None:
        self.capacity = capacity
        self.like = jax.ShapeDtypeStruct(
            (capacity, like.width), like.dtype, sharding=NamedSharding(mesh, SHARDED)
        )
        self.bytes = capacity * like.row_bytes
        self.lasts = like.lasts
        self._mesh = mesh
        self._each = capacity // mesh.size
        self._piece = int(np.clip(_PIECE_BYTES // like.row_bytes, 1, self._each))
        self._known: dict[int, _Known] = {}
        self._numbered = 0
        self._holds = np.full(capacity, -1)  # The number of the row in each slot.
        self._read_at = np.zeros(capacity, np.int32)

    @functools.cached_property
    def array(self) -> Array:
        """Made on first use, so that a dry run can plan a pool that it never fills."""
        return _compile_zeros(self._mesh)(self.like.shape, self.like.dtype)

    def _record_of(self, block: Block) -> _Known:
        known = self._known.get(id(block.owner))
        if known is None or known.owner() is not block.owner:
            known = _Known(weakref.ref(block.owner), self._numbered, np.zeros(block.rows, np.int32))
            self._known[id(block.owner)] = known
            self._numbered += block.rows
        return known

    def hold(self, resident: Resident) -> np.ndarray:
        """Uploads the rows that are missing, and returns `resident.index` as rows of `array`."""
        now = self._read_at.max() + 1
        parts = [(b, self._record_of(b), rows) for b, _, rows in resident.by_block(resident.wanted)]
        for _, known, rows in parts:
            self._read_at[known.slots[rows[self._has(known, rows)]]] = now
        longest_unread = np.argsort(self._read_at, kind="stable")
        for block, known, rows in parts:
            missing = rows[~self._has(known, rows)]
            slots, longest_unread = np.split(longest_unread, [len(missing)])
            self._upload(block, missing, slots)
            known.slots[missing] = slots
            self._holds[slots] = known.first + missing
            self._read_at[slots] = now
        places, devices = np.divmod(
            np.concatenate([k.slots[r] for _, k, r in parts]), self._mesh.size
        )
        found = np.full(resident.wanted[-1] + 2, -1, np.int32)
        found[resident.wanted] = devices * self._each + places
        return found[resident.index]

    def _has(self, known: _Known, rows: np.ndarray) -> np.ndarray:
        return self._holds[known.slots[rows]] == known.first + rows

    def _upload(self, block: Block, rows: np.ndarray, slots: np.ndarray) -> None:
        """In pieces, of which each host reads only its own devices' rows."""
        places, devices = np.divmod(slots, self._mesh.size)
        shares = [np.flatnonzero(devices == device) for device in range(self._mesh.size)]
        for start in range(0, max(map(len, shares)), self._piece):
            piece = [share[start : start + self._piece] for share in shares]
            self._write(block, [rows[part] for part in piece], [places[part] for part in piece])

    def _write(self, block: Block, rows: list[np.ndarray], places: list[np.ndarray]) -> None:
        def values_of(device: int) -> np.ndarray:
            if len(rows[device]) == self._piece:
                return block.read(rows[device])
            values = np.zeros((self._piece, self.like.shape[1]), self.like.dtype)
            if len(rows[device]):
                values[: len(rows[device])] = block.read(rows[device])
            return values

        def places_of(device: int) -> np.ndarray:
            beyond = self._each + np.arange(self._piece - len(places[device]))  # They are dropped.
            return np.concatenate([places[device], beyond]).astype(np.int32)

        values = sharding.from_shards((self._piece, self.like.shape[1]), values_of, self._mesh)
        targets = sharding.from_shards((self._piece,), places_of, self._mesh)
        # The last piece travelled while this one was read. Waiting keeps pieces from piling up.
        self.array = _compile_write(self._mesh)(self.array.block_until_ready(), targets, values)


class Pools:
    """A run's pools. A stage's own may take `room` bytes, and others stay while all fit `kept`."""

    def __init__(self, mesh: Mesh, room: float, kept: float, pads: bool) -> None:
        self._mesh = mesh
        self._room = room
        self._kept = kept
        self._pads = pads
        self._pools: dict[object, Pool] = {}  # The longest unused comes first.
        self._capacities: dict[object, int] = {}  # Those that have been compiled for.
        self._announced: dict[str, bool] = {}

    @property
    def bytes(self) -> int:
        """On all the devices together."""
        return sum(pool.bytes for pool in self._pools.values())

    def _least(self, resident: Resident) -> int:
        return sharding.round_up(len(resident.wanted), self._mesh.size)

    def _ample(self, resident: Resident) -> int:
        """A capacity that should serve later tasks too."""
        least = self._least(resident)
        if (pool := self._pools.get(resident.key)) and pool.capacity >= least:
            return pool.capacity
        if not resident.lasts and not self._pads:
            return least
        ample = sharding.round_up(math.ceil(_SLACK * max(least, resident.planned)), self._mesh.size)
        earlier = self._capacities.get(resident.key, 0)
        capacity = earlier if least <= earlier <= 2 * ample else ample
        return capacity if capacity * resident.row_bytes <= self._kept else least

    def arrange(self, residents: Mapping[str, Resident]) -> dict[str, Pool]:
        """The pools of a stage's residents, first come first served. Others stay on the host."""
        self._pools = {key: pool for key, pool in self._pools.items() if pool.lasts}
        capacities = {name: self._ample(resident) for name, resident in residents.items()}
        if sum(capacities[name] * r.row_bytes for name, r in residents.items()) > self._room:
            capacities = {name: self._least(resident) for name, resident in residents.items()}
        used: dict[str, Pool] = {}
        for name, resident in residents.items():
            pool = self._pools.pop(resident.key, None)
            if pool is None or pool.capacity != capacities[name]:
                pool = Pool(resident, capacities[name], self._mesh)
            if pool.bytes + sum(other.bytes for other in used.values()) <= self._room:
                used[name] = pool
                self._capacities[resident.key] = pool.capacity
        while self._pools and self.bytes + sum(pool.bytes for pool in used.values()) > self._kept:
            del self._pools[next(iter(self._pools))]
        self._pools |= {residents[name].key: pool for name, pool in used.items()}
        return used

    def announce(self, contents: str, on_devices: bool, needed: int) -> None:
        """Says where something is, when that changes."""
        if self._announced.get(contents) == on_devices:
            return
        self._announced[contents] = on_devices
        if on_devices:
            _log.info("Keeping %s on the devices", contents)
        else:
            _log.info(
                "Streaming %s from the host, since %.3g GB don't fit their share of the devices' "
                "memory (see run.device_bytes)",
                *(contents, needed / 1e9),
            )
