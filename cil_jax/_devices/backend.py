"""Makes sure that a run doesn't fall back to the CPU because its GPU failed to start."""

import importlib.metadata
import importlib.util
import pkgutil

import jax

from cil_jax._errors import Stop, some_of

_PLUGINS = "jax_plugins"


def _installed_plugins() -> list[str]:
    """JAX finds them in a namespace package, and among the entry points."""
    package = importlib.util.find_spec(_PLUGINS)
    folders = list(package.submodule_search_locations or ()) if package else []
    modules = {module.name for module in pkgutil.iter_modules(folders)}
    advertised = {entry.name for entry in importlib.metadata.entry_points(group=_PLUGINS)}
    return sorted(modules | advertised)


def require_intended() -> None:
    """JAX only logs a plugin's failure, and days on the CPU would follow."""
    chosen = jax.config.jax_platforms  # type: ignore[attr-defined]
    if not chosen and jax.default_backend() == "cpu" and (plugins := _installed_plugins()):
        raise Stop(
            f"JAX's plugin {some_of(plugins)} is installed, but found no device that it can use. "
            "The extra [cuda] needs an NVIDIA driver from 580 on, and a GPU from Turing on; "
            "[cuda12] serves older ones. To use the CPU, set JAX_PLATFORMS=cpu."
        )
