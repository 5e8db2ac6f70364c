"""The names under which a base's signature stores its loss."""

from cil_jax._methods import BUILT_IN


def is_built_in(qualified_name: str) -> bool:
    return qualified_name.startswith("cil_jax.")


def loss_id(qualified_name: str) -> str:
    """A built-in loss's method and function name, which moving its code doesn't change.

    A researcher's own loss, and a name that is already an id, stay as they are.

    >>> loss_id("cil_jax._methods.bic.loss")
    'bic/loss'
    >>> loss_id("cil_jax._methods.common.training._linear_loss")
    'common/linear_loss'
    """
    if not is_built_in(qualified_name):
        return qualified_name
    *modules, function = qualified_name.split(".")
    method = next((module for module in modules if module in BUILT_IN), "common")
    return f"{method}/{function.lstrip('_')}"
