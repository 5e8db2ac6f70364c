"""Brings a dispatch its rows of the resident arrays, from the devices' pools or from the host."""

import functools
from collections.abc import Mapping

import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.stages import Wrapped

from cil_jax._devices import sharding
from cil_jax._devices.pools import Pools, Resident
from cil_jax._devices.sharding import SHARDED, STACKED, gather_rows, jit_shard_map

Gathered = Mapping[str, Array]  # The resident arrays' rows for a dispatch: [steps, batch, values].


@functools.cache
def compile_gather(mesh: Mesh) -> Wrapped:
    """Reads `rows` [steps, batch, pieces] of each pool, and joins an example's pieces.

    It is a program of its own, so that no step is compiled again for another size of pool.
    """

    def gather(pools: Mapping[str, Array], rows: Mapping[str, Array]) -> Gathered:
        def one_step(rows: Mapping[str, Array]) -> Gathered:
            return {
                name: gather_rows(pools[name], wanted.reshape(-1)).reshape(len(wanted), -1)
                for name, wanted in rows.items()
            }

        return lax.map(one_step, rows)

    return jit_shard_map(gather, mesh, (SHARDED, STACKED), STACKED)


class Gathering:
    """Making one uploads whatever the pools lack. Every process must make it."""

    def __init__(self, residents: Mapping[str, Resident], pools: Pools, mesh: Mesh) -> None:
        self._residents = residents
        self._mesh = mesh
        self._pools = pools.arrange(residents)
        needed = sum(len(resident.wanted) * resident.row_bytes for resident in residents.values())
        for contents in dict.fromkeys(resident.contents for resident in residents.values()):
            names = [name for name, resident in residents.items() if resident.contents == contents]
            fits = all(name in self._pools for name in names)
            if residents[names[0]].lasts or not fits:
                pools.announce(contents, fits, needed)
        self._index = {
            name: self._pools[name].hold(resident) if name in self._pools else resident.index
            for name, resident in residents.items()
        }

    def __call__(self, examples: Array) -> Gathered:
        """`examples` is [steps, batch], with -1 for one that is streamed from its file."""
        own = sharding.local_parts(examples)
        rows = {n: np.where(own[..., None] < 0, -1, index[own]) for n, index in self._index.items()}
        wanted = {name: rows.pop(name) for name in self._pools}
        from_host = {name: self._residents[name].read(rows[name]) for name in rows}
        wanted, gathered = sharding.join_local_parts((wanted, from_host), self._mesh)
        if wanted:
            arrays = {name: pool.array for name, pool in self._pools.items()}
            gathered |= compile_gather(self._mesh)(arrays, wanted)
        return gathered
