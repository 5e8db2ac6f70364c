"""Joins the other processes of a run on many hosts."""

import argparse
import os
import re
from collections.abc import Mapping

from cil_jax._errors import InputError


def _tasks_on_this_node(slurm: Mapping[str, str]) -> int:
    """Slurm lists each node's tasks as in "4(x2),3"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[int(slurm["SLURM_NODEID"])]


def _slurm_devices(slurm: Mapping[str, str]) -> dict[str, object]:
    """This task's share of the GPUs that it sees; an empty list means all. JAX would take one."""
    if "JAX_LOCAL_DEVICE_IDS" in slurm or "SLURM_STEP_TASKS_PER_NODE" not in slurm:
        return {}
    tasks = _tasks_on_this_node(slurm)
    visible = slurm.get("CUDA_VISIBLE_DEVICES") or slurm.get("ROCR_VISIBLE_DEVICES")
    on_node = int(slurm.get("SLURM_GPUS_ON_NODE", 0))
    seen = len(visible.split(",")) if visible else on_node
    if tasks > 1 and not seen:  # Slurm doesn't manage them.
        return {}
    asked = slurm.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # It may name a type first.
    share = seen // tasks
    bound = seen < on_node or asked == str(seen) or not share  # It sees only its own.
    if bound or tasks == 1:
        return {"local_device_ids": []}
    first = int(slurm["SLURM_LOCALID"]) * share
    return {"local_device_ids": list(range(first, first + share))}


def arguments(flags: argparse.Namespace) -> dict[str, object] | None:
    """What to pass to `jax.distributed.initialize`; None for a plain one-machine run."""
    if not hasattr(flags, "coordinator"):
        return None
    address = flags.coordinator
    count = flags.num_processes
    index = flags.process_id
    if (address, count, index) == (None, None, None):
        # Under srun, not merely inside an allocation; and GKE lists a pod's hosts.
        under_slurm = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
        on_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
        return _slurm_devices(os.environ) if flags.distributed or under_slurm or on_pod else None
    host, _, port = (address or "").rpartition(":")
    if not (host and port.isdigit() and count and index is not None and 0 <= index < count):
        raise InputError(
            f"--coordinator={address} --num_processes={count} --process_id={index} won't do. Give "
            "all three: HOST:PORT, the count, and an id from 0 to one below it."
        )
    given = {"coordinator_address": address, "num_processes": count, "process_id": index}
    if host in ("localhost", "127.0.0.1", "[::1]"):  # By default JAX listens on every interface.
        given["coordinator_bind_address"] = address
    return given | {"cluster_detection_method": "deactivate"}


def join(given: Mapping[str, object]) -> None:
    import jax

    # JAX's own SIGTERM handler would stand in the way of the loop's.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**given)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(
            f"No cluster was detected ({error}). Give --coordinator, --num_processes and "
            "--process_id, or drop --distributed."
        ) from error
