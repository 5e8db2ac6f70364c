"""Sets up the process for a command, and ends it: logging, signals, JAX and the allocator."""

import argparse
import io
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from cil_jax._commands import cluster
from cil_jax._cpu import allocator
from cil_jax._devices import heartbeat
from cil_jax._errors import InputError, Preempted

_ENDINGS = {
    signal.SIGTERM: ("Stopped by SIGTERM. Run the same command again.", Preempted.exit_status),
    signal.SIGINT: ("Interrupted. The same command resumes a run.", 130),
}
_PARTING_SECONDS = 10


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
    logging.raiseExceptions = False  # The log may be on the disk that is full.


def leave_on_signals() -> None:
    """Every file is written so that this is safe. A run catches SIGTERM itself, to save first."""

    def leave(number: int, _: object) -> None:
        message, status = _ENDINGS[signal.Signals(number)]
        new_line = "\n" if os.isatty(2) else ""
        with suppress(OSError):
            os.write(2, f"{new_line}cil-jax: {message}\n".encode())
        os._exit(status)  # An exception could be swallowed, as inside an import or a finaliser.

    signal.signal(signal.SIGTERM, leave)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # As it is in a background job.
        signal.signal(signal.SIGINT, leave)


def end(status: int) -> NoReturn:
    """Exits with this status, whatever a scheduler or a dead peer does in the meantime."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Python would restore the default, and die.
    if status:
        with suppress(OSError):
            sys.stdout.flush()
        # JAX waits at exit for all of a cluster's processes, and aborts if one never comes.
        deadline = threading.Timer(_PARTING_SECONDS, os._exit, [status])
        deadline.daemon = True
        with suppress(RuntimeError):  # There may be no memory for a thread.
            deadline.start()
    else:
        heartbeat.leave()
    sys.exit(status)


def _choose_cache(in_cluster: bool) -> None:
    import jax

    from cil_jax._storage import fileio

    chosen = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if in_cluster:
        # Only the first process writes. If it alone finds a program, the others wait for it to
        # tune its share of their GPU kernels. So only a cache that the user names is taken to be
        # shared. Between CPU processes, a program read back can deadlock in a collective.
        usable = bool(chosen) and jax.default_backend() != "cpu"
        jax.config.update("jax_enable_compilation_cache", usable)
    elif not chosen:
        with suppress(OSError):
            jax.config.update("jax_compilation_cache_dir", str(fileio.cache_folder("programs")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start_jax(flags: argparse.Namespace) -> None:
    allocator.keep_freed_memory()
    import jax

    arguments = cluster.arguments(flags)
    if arguments is not None:
        cluster.join(arguments)
        heartbeat.start()
    _choose_cache(arguments is not None)
    if arguments is None and jax.process_count() > 1:
        raise InputError("This machine is part of a TPU pod. Add --distributed on every host.")
    if jax.process_index():
        logging.getLogger("cil_jax").setLevel(logging.ERROR)
