"""Compiles every stage of the ImageNet configs for a described TPU v5e-16, and lowers it for CUDA.

It needs `pip install libtpu`, but no device and no data. libtpu may look for a cloud's metadata
server, so run it without a network: unshare -rn python benchmarks/compile_stages.py

Where libtpu can't be had, --topology=cpu lowers the same programs for TPU and CUDA, and has the
CPU's compiler count their bytes and operations on 16 simulated devices.
"""

import argparse
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import simplejpeg
from jax.experimental import topologies
from jax.sharding import Mesh
from tabulate import tabulate

from cil_jax._config import keys, loading
from cil_jax._config.schema import settings_of
from cil_jax._data.sources.catalog import TEST, TRAIN, Catalog
from cil_jax._devices.sharding import AXIS
from cil_jax._run import dry_run
from cil_jax._run.store.run_folder import Manifest
from cil_jax._run.task_data import TaskData, plan_tasks
from cil_jax._run.task_sequence import TaskSequence

V5E_BYTES = 16 * 10**9


def imagenet_configs() -> list[str]:
    names = loading.shipped_configs()
    return [name for name in names if loading.load_config(name).data.name == "imagenet2012"]


def made_up_walk(
    name: str,
    changes: Mapping[str, object],
    platform: str,
    mesh: Mesh,
    train: int = 1281,
    val: int = 50,
) -> TaskSequence:
    """A run on 1,000 classes with so many images each, all of them one blank picture."""
    labels = np.repeat(np.arange(1000), train + val)
    splits = np.tile([TRAIN] * train + [TEST] * val, 1000)
    picture = simplejpeg.encode_jpeg(np.zeros((40, 50, 3), np.uint8))
    names = [str(row) for row in range(len(labels))]
    catalog = Catalog("made up", names[:1000], names, labels, splits, 0 * labels, lambda _: picture)
    without_kernels = {"run.cpu_kernels": False, **changes}  # The mesh may be the CPU's.
    config = loading.apply_overrides(keys.flatten(loading.load_config(name)), without_kernels)
    classes, tasks = plan_tasks(settings_of(config).protocol, catalog)
    manifest = Manifest("train", config, classes, tasks, {})
    return TaskSequence(manifest, TaskData(manifest, catalog), platform, mesh)


def compiled_stages(name: str, mesh: Mesh, every_task: bool) -> Iterator[dict[str, Any]]:
    sequence = made_up_walk(name, {"run.device_bytes": V5E_BYTES}, "tpu", mesh)
    last = len(sequence.manifest.tasks) - 1
    for stage in dry_run.plan_stages(sequence):
        for steps in stage.phases if every_task or stage.task in (0, last) else ():
            gathering = stage.gathering()
            for trace in filter(None, (gathering, stage.trace(steps.start))):
                trace.lower(lowering_platforms=("cuda",))
                trace.lower(lowering_platforms=("tpu",))
            if gathering:
                gathering.lower().compile()
            cost = stage.cost(steps.start)
            yield {
                "config": name,
                "task": stage.task,
                "stage": stage.name,
                "steps": len(steps),
                "batch": stage.job.sampler.batch_size,
                "MiB a device": round(cost.device_bytes / 2**20),
                "GFLOP a step": round(cost.flops * mesh.size / 1e9, 1),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="default: all of ImageNet's")
    parser.add_argument("--topology", default="v5e:4x4")
    parser.add_argument(
        "--every_task",
        action="store_true",
        help="by default the base and the last task, which have every stage at its largest",
    )
    flags = parser.parse_args()
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    jax.config.update("jax_platforms", "cpu")
    if flags.topology == "cpu":
        jax.config.update("jax_num_cpu_devices", 16)
        devices = jax.devices()
    elif importlib.util.find_spec("libtpu"):
        devices = topologies.get_topology_desc(flags.topology, "tpu").devices
    else:
        parser.error("Describing a TPU needs libtpu. Install it, or give --topology=cpu.")
    mesh = Mesh(np.array(devices), (AXIS,))
    rows = []
    for name in flags.configs or imagenet_configs():
        for row in compiled_stages(name, mesh, flags.every_task):
            print(json.dumps(row), flush=True)
            rows.append(row)
    print(tabulate(rows, "keys", "pipe", intfmt=","))


if __name__ == "__main__":
    main()
