"""Sets up JAX's cache of compiled programs."""

import functools
from contextlib import suppress
from typing import Any

import jax
from jax._src import compilation_cache

from cil_jax._storage import fileio


@functools.cache
def _delete_unreadable_entries() -> None:
    """JAX writes an entry in place and never replaces it, so one that a kill or a full disk cut
    short would be compiled again by every later run. No public interface names that entry."""
    read = compilation_cache.get_executable_and_time

    def read_or_delete(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(cache_key, *arguments, **options)
        except Exception:  # JAX warns, compiles the program, and then finds its place free.
            folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
            with suppress(OSError):
                (fileio.resolve(folder) / f"{cache_key}-cache").unlink()
            raise

    compilation_cache.get_executable_and_time = read_or_delete


def set_up(in_cluster: bool) -> None:
    _delete_unreadable_entries()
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
