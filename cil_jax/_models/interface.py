"""What the rest of the package knows about a network."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol, TypedDict, runtime_checkable

import numpy as np
from jax import Array

from cil_jax._math.trees import Tree
from cil_jax._models.adaptation import Adaptation, Adapted


class Variables(TypedDict):
    """A network's arrays, each under the name of its part."""

    params: dict[str, Tree]
    batch_stats: dict[str, Tree]  # Empty without BatchNorm.


@runtime_checkable
class Backbone(Protocol):
    """An architecture, which holds no weights. It is hashable, and compares by value."""

    @property
    def feature_size(self) -> int:
        """The length of a feature vector."""

    def init(self, rng: np.random.Generator) -> Variables:
        """Fresh variables on the host."""

    def features(
        self, variables: Mapping[str, Tree], images: Array, train: bool = False
    ) -> tuple[Array, Tree]:
        """Runs the whole network.

        Args:
            variables: "params" and "batch_stats". Other entries are ignored.
            images: Normalised [batch, size, size, 3].
            train: Whether BatchNorm uses the batch's statistics. In a Fit, those span all devices.

        Returns:
            Float32 features [batch, feature_size], and the "batch_stats" after the pass.
        """


@runtime_checkable
class Branching(Backbone, Protocol):
    """A backbone of parts that run in turn, and that divides into a trunk and a branch."""

    has_feature_maps: ClassVar[bool]  # Whether taps are [batch, height, width, channels].

    def taps(
        self, variables: Mapping[str, Tree], x: Array, train: bool = False
    ) -> tuple[list[Array], Tree]:
        """Runs only the parts that `variables` holds.

        Args:
            variables: A whole network's, a trunk's or a branch's.
            x: Images, or for a branch the trunk's last tap.
            train: As in `features`.

        Returns:
            `x` followed by each part's output, and the "batch_stats" after the pass.
        """

    def pool(self, tap: Array, for_linear_head: bool = False) -> Array:
        """Float32 features [batch, feature_size] of the last tap.

        A network that ends without its last activation applies it `for_linear_head`.
        """

    def divide(self, variables: Mapping[str, Tree]) -> tuple[Variables, Variables]:
        """The trunk's variables and the branch's."""

    def as_transformer(self) -> "Transformer":
        """This network, with the places for prompts and adapters.

        Raises:
            InputError: If it is no transformer.
        """


@runtime_checkable
class Transformer(Branching, Protocol):
    """A vision transformer, whose blocks take prompts, prefixes, low-rank updates and adapters."""

    @property
    def depth(self) -> int:
        """The number of blocks."""

    @property
    def width(self) -> int:
        """The length of a token."""

    @property
    def heads(self) -> int:
        """The number of attention heads."""

    def adapted(
        self,
        variables: Mapping[str, Tree],
        images: Array,
        blocks: Mapping[int, Adaptation],
        key: Array | None = None,
    ) -> Adapted:
        """Runs the whole network with additions to some of its blocks.

        Args:
            variables: The whole network's.
            images: Normalised [batch, size, size, 3].
            blocks: The additions, by the block's index from 0.
            key: A random key. Each block's `beside_mlp` gets its own key from it, or else None.

        Returns:
            The features, the extra tokens' outputs, and each block's input to attention.
        """

    def folded(self, variables: Variables, blocks: Mapping[int, Adaptation]) -> Variables:
        """Host variables whose weights include the `low_rank` updates of `blocks`.

        Raises:
            InputError: If a block has any other addition, which no weights can stand for.
        """


class Architecture(Branching, Protocol):
    """A line of the table. It is a frozen dataclass, whose fields are config keys.

    Three are shared by all: `dtype`, `cpu_kernels` and `exportable` say how to compute.
    """

    section: ClassVar[str]  # Of the config.
    dividing: ClassVar[str]  # The field that says where the trunk ends.
    tensorless: ClassVar[tuple[str, ...]]  # The fields that no array's shape depends on.

    def fine_tuning(self) -> Mapping[str, object]:
        """Recipe keys that suit it with pretrained weights, unless the user gives others."""

    def check(self, smallest_image: int) -> None:
        """Raises InputError if the keys describe no network, or none for such images."""

    def shapes(self) -> Variables:
        """The variables as `jax.ShapeDtypeStruct`s."""


def only_parts(variables: Mapping[str, Tree], parts: Sequence[str]) -> Variables:
    def kept(arrays: Mapping[str, Tree]) -> dict[str, Tree]:
        return {part: arrays[part] for part in parts if part in arrays}

    return Variables(params=kept(variables["params"]), batch_stats=kept(variables["batch_stats"]))
