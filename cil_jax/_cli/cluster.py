"""Joins the other processes of a run on many hosts."""

import argparse
import os
import re
from collections import Counter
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
    # Without Slurm's count, a task that sees too few to share was given its own by a wrapper.
    if tasks == 1 or asked == str(seen) or (not on_node and seen < tasks):
        return {"local_device_ids": []}
    bound = seen < on_node  # It sees only its own.
    if seen * tasks > on_node if bound else seen % tasks:
        raise InputError(
            f"This node's {tasks} tasks can't each have an equal share of its {max(seen, on_node)} "
            f"GPU(s) to themselves: this one sees {seen}. Give an --ntasks-per-node that divides "
            "the GPUs, and bind no GPU to two tasks."
        )
    if bound:
        return {"local_device_ids": []}
    share = seen // tasks
    first = int(slurm["SLURM_LOCALID"]) * share
    return {"local_device_ids": list(range(first, first + share))}


def _on_listed_pod() -> bool:
    """GKE lists a TPU pod's hosts."""
    return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def arguments(flags: argparse.Namespace) -> dict[str, object] | None:
    """What to pass to `jax.distributed.initialize`; None for a plain one-machine run."""
    if not hasattr(flags, "coordinator"):
        return None
    address = flags.coordinator
    count = flags.num_processes
    index = flags.process_id
    if (address, count, index) == (None, None, None):
        # Under srun, not merely inside an allocation.
        under_slurm = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
        detects = flags.distributed or under_slurm or _on_listed_pod()
        return _slurm_devices(os.environ) if detects else None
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


def require_equal_shares() -> None:
    """JAX's gathers across hosts lay the devices out as [processes, devices of each]."""
    import jax

    shares = Counter(device.process_index for device in jax.devices())
    most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
    if shares[most] != shares[least]:
        raise InputError(
            f"Process {most} has {shares[most]} devices, and process {least} has {shares[least]}. "
            "Give every process as many: under Slurm, the same tasks and GPUs on each node."
        )


def require_one_machine(flags: argparse.Namespace) -> None:
    import jax

    # Starting a pod's TPU waits for its other hosts, so a listed pod is refused before that.
    on_cpu = jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
    if (_on_listed_pod() and not on_cpu) or jax.process_count() > 1:
        hint = f"`{flags.command}` runs on one machine, so set JAX_PLATFORMS=cpu or use another."
        hint = "Add --distributed on every host." if hasattr(flags, "distributed") else hint
        raise InputError(f"This machine is part of a TPU pod. {hint}")
