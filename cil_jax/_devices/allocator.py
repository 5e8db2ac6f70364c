"""Tunes glibc's allocator for XLA on the CPU."""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8


def _cpu_only() -> bool:
    plugins = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return os.environ.get("JAX_PLATFORMS") == "cpu" or not plugins


def keep_freed_memory() -> None:
    """XLA frees its scratch memory after every call; keeping it saves faulting it in again.

    For a program to call, never an import, and before JAX starts: a thread keeps its arena.
    """
    if platform.libc_ver()[0] == "glibc" and _cpu_only():
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_ARENA_MAX, 1)):
            mallopt(option, value)


def release_freed_memory() -> None:
    """For between stages: the next one's arrays have other sizes, and wouldn't fit the holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
