"""Sets up the process for a command: logging, the cluster, the compilation cache, the allocator."""

import argparse
import io
import logging
import os
import signal
import sys
from contextlib import suppress

from cil_jax._cpu import allocator
from cil_jax._errors import InputError, Preempted


def log_to_stderr(verbose: bool = False) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name the terminal can't show is no crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("cil_jax")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises.


def exit_as_preempted_on_sigterm() -> None:
    """For the time before and after the loop, which has its own handler. Nothing is unsaved."""

    def leave(*_: object) -> None:
        os.write(2, b"cil-jax: Stopped by SIGTERM. Run the same command again.\n")
        os._exit(Preempted.exit_status)  # An exception could be swallowed inside an import.

    signal.signal(signal.SIGTERM, leave)


def cluster_arguments(flags: argparse.Namespace) -> dict[str, object] | None:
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
        return {} if flags.distributed or under_slurm or on_pod else None
    host, _, port = (address or "").rpartition(":")
    if not (host and port.isdigit() and count and index is not None and 0 <= index < count):
        raise InputError(
            f"--coordinator={address} --num_processes={count} --process_id={index} won't do. Give "
            "all three: HOST:PORT, the count, and an id from 0 to one below it."
        )
    arguments = {"coordinator_address": address, "num_processes": count, "process_id": index}
    if host in ("localhost", "127.0.0.1", "[::1]"):  # By default JAX listens on every interface.
        arguments["coordinator_bind_address"] = address
    return arguments | {"cluster_detection_method": "deactivate"}


def start_jax(flags: argparse.Namespace) -> None:
    allocator.keep_freed_memory()
    import jax

    from cil_jax._storage import fileio

    cluster = cluster_arguments(flags)
    if cluster is not None:
        # JAX's own SIGTERM handler would stand in the way of the loop's.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(**cluster)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(
                f"No cluster was detected ({error}). Give --coordinator, --num_processes and "
                "--process_id, or drop --distributed."
            ) from error
    if cluster is not None and jax.default_backend() == "cpu":
        # Between CPU processes, a program read back from the cache can deadlock in a collective.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        with suppress(OSError):
            jax.config.update("jax_compilation_cache_dir", str(fileio.cache_folder("programs")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if cluster is None and jax.process_count() > 1:
        raise InputError("This machine is part of a TPU pod. Add --distributed on every host.")
    if jax.process_index():
        logging.getLogger("cil_jax").setLevel(logging.ERROR)
