"""What a prompt or adapter method adds to a transformer's blocks, and what it gets back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jax import Array

from cil_jax._errors import InputError

PROJECTIONS = ("query", "key", "value")  # In the order of the columns of a block's `qkv` layer.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Adaptation:
    """Additions to one block of a transformer. Each is optional, and passes gradients.

    Attributes:
        tokens: Extra tokens, [n, width] or [batch, n, width]. They enter at this block, between
            the class token (with any earlier extra tokens) and the patches, and stay to the end.
            No position is added to them.
        prefix: Keys and values, each [n, width] or [batch, n, width]. They are divided among the
            heads, and go before the block's projected keys and values.
        low_rank: For any of "query", "key" and "value", a pair of `down` [width, rank] and `up`
            [rank, width]. That projection of x gains `x @ down @ up`.
        beside_mlp: A function of x [batch, tokens, width] and a random key or None. x is the
            stream after attention and before the second norm, and the result is added to the
            block's output. It must treat each token by itself, since the last block drops the
            patches that nothing reads.

    Example:
        >>> import numpy as np
        >>> keys, values = np.zeros((2, 5, 768), np.float32)
        >>> blocks = {0: Adaptation(prefix=(keys, values))}
    """

    tokens: Array | None = None
    prefix: tuple[Array, Array] | None = None
    low_rank: Mapping[str, tuple[Array, Array]] = dataclasses.field(default_factory=dict)
    beside_mlp: Callable[[Array, Array | None], Array] | None = None


class Adapted(NamedTuple):
    """The outputs of an adapted transformer. Under `jit`, those that go unused cost nothing.

    Attributes:
        features: Float32 [batch, feature_size], pooled as without adaptations.
        tokens: The extra tokens after the final norm, [batch, n, width], in order of entry.
        attention_inputs: For each block, the normed tokens [batch, tokens, width] that it projects
            to queries, keys and values.
    """

    features: Array
    tokens: Array
    attention_inputs: list[Array]


def check_adaptations(blocks: Mapping[int, Adaptation], depth: int, batch: int, width: int) -> None:
    """Raises InputError for an adaptation that would be ignored, or broadcast by accident."""
    for index, adaptation in blocks.items():
        if index not in range(depth):
            raise InputError(
                f"The transformer has no block {index!r} to adapt. Its blocks are 0 to {depth - 1}."
            )
        if fault := _fault(adaptation, batch, width):
            raise InputError(f"Can't adapt block {index}: {fault}.")


def _fault(adaptation: Adaptation, batch: int, width: int) -> str | None:
    keys, values = adaptation.prefix or (None, None)
    for name, rows in (("tokens", adaptation.tokens), ("prefix's keys", keys)):
        if rows is None:
            continue
        if rows.ndim < 2 or rows.shape[:-2] not in ((), (batch,)) or rows.shape[-1] != width:
            return f"the {name} are {list(rows.shape)}, not [n, {width}] or [{batch}, n, {width}]"
    if keys is not None and values is not None and keys.shape != values.shape:
        return f"the prefix's keys are {list(keys.shape)}, and its values {list(values.shape)}"
    for name, (down, up) in adaptation.low_rank.items():
        if name not in PROJECTIONS:
            return f"low_rank names {name!r}, which is none of {', '.join(PROJECTIONS)}"
        if down.ndim != 2 or len(down) != width or up.shape != down.shape[::-1]:
            return (
                f"low_rank[{name!r}] has {list(down.shape)} and {list(up.shape)}, not "
                f"[{width}, rank] and [rank, {width}]"
            )
    return None
