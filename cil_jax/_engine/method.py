"""A method: its stages, its keys, and what the commands may do with its runs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from cil_jax._data.examples import Examples
from cil_jax._data.memory import EXEMPLARS
from cil_jax._engine.stages import Fit, Stage
from cil_jax._engine.task import State, Task, Updates
from cil_jax._errors import InputError
from cil_jax._math.trees import Tree
from cil_jax._models.interface import Branching, Variables

PHOTOS = "photos"
FAMILIARITY = "familiarity"
Adopt = Callable[[Branching, Variables, Mapping[str, np.ndarray]], Updates]


@dataclasses.dataclass(frozen=True)
class _NoOptions:
    pass


def _backbone_features(network: Branching, model: Tree, images: Array) -> Array:
    variables = model.get("backbone", model)
    if "params" not in variables:
        raise InputError("This method's model has no 'backbone'. Give its Method a `features`.")
    return network.features(variables, images)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """How a new run differs from the finished one that it starts from.

    Attributes:
        command: "add", "refit", or for a method that relearns, "edit".
        keys: The dotted config keys whose values differ.
        options: The new run's.
        has_images: Whether the finished tasks' training images can still be read.
        shrinks_memory: Whether `memory.total` is set, so that early tasks' exemplars were cut.
    """

    command: str
    keys: tuple[str, ...]
    options: Any
    has_images: bool
    shrinks_memory: bool

    def touches(self, *prefixes: str) -> list[str]:
        """The changed keys that start with any of these."""
        return [key for key in self.keys if key.startswith(prefixes)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A class-incremental method, as pure functions. Only the first two fields are needed.

    Attributes:
        stages: `stages(task)` lists functions of `(task, state)` with distinct names. Each
            returns a Fit, an Extract, or its updates directly.
        scores: `scores(network, model, images)` gives logits [batch, seen classes] for each
            variant, and serves evaluation, prediction and export.
        variants: The names in `scores`, default first. Other names are diagnostics.
        model: `model(state)` gives the arrays that `scores` needs.
        features: `features(network, model, images)` gives [batch, features], for `Model.embed` and
            `audit`. By default they are those of the model's "backbone".
        narrowed: `narrowed(model, variant)` leaves out what only other variants need.
        padded: `padded(task, model)` gives the model the shapes of `task.padded_tasks`, so that
            one program evaluates every task. Its logits for classes not yet seen are ignored.
        uses_dev: Whether a stage reads `task.dev`.
        options: A dataclass whose fields, with their defaults, are the method's config keys.
        unused: `unused(options)` names the options that a run with these values never reads.
        check: `check(options, network)` raises InputError if they can't work.
        stale: `stale(change)` gives shell patterns of the entries that no longer hold, or raises
            InputError to refuse the change. Every other entry is kept.
        needs_exemplars: Whether it can't work without any.
        shelves: The memories that count as exemplars in a report; none if it rereads old tasks.
        refit_keeps: The stages whose results `refit` takes over; none if it can't be refitted.
        adopt: `adopt(network, variables, head)` gives the state of an imported classifier.
        distil: `distil(task, state, teacher, images)` is a stage that makes the base of a
            compacted run from a finished run's model, `task.train` and unlabelled `images`.
        relearns: Whether its model is a function of the entry "photos", whose arrays have a row for
            each photo, "labels" and "digests" among them. A run then holds no photo out and keeps
            no pixels, and `edit` corrects that entry and runs the last task's stages again. The
            entry "cross_validation" has each row's "labels", held-out "guesses" and "confidences".
            If "photos" has what `features` gives under "features", `audit` reads them there.
        rates_familiarity: Whether `scores` also gives "familiarity" [batch], which is 0 or more
            for about 95% of pictures like those learned. Otherwise the top logit stands in.
        needs_float32: Whether `model.precision=auto` means float32 on accelerators too, because
            what the method fits would magnify the rounding of bfloat16. Serving is in float32.
        trains_backbone: If false, a pretrained model's own rates for fine-tuning don't replace the
            config's, which are for other arrays. It may be a function of the options.
        reads_only_features: Whether `scores` and every Extract see an image only through
            `network.features` of the entry `model`'s "backbone". `run.feature_cache` then serves
            them. It may be a function of the options.
    """

    stages: Callable[[Task], Sequence[Stage]]
    scores: Callable[[Branching, Tree, Array], Mapping[str, Array]]
    variants: tuple[str, ...] = ("cnn",)
    model: Callable[[State], Tree] = lambda state: state["model"]
    features: Callable[[Branching, Tree, Array], Array] = _backbone_features
    narrowed: Callable[[Tree, str], Tree] = lambda model, variant: model
    padded: Callable[[Task, Tree], Tree] = lambda task, model: model
    uses_dev: bool = False
    options: type = _NoOptions
    unused: Callable[[Any], Sequence[str]] = lambda options: ()
    check: Callable[[Any, Branching], None] = lambda options, network: None
    stale: Callable[[Change], Sequence[str]] = lambda change: ()
    needs_exemplars: bool = False
    shelves: tuple[str, ...] = (EXEMPLARS,)
    refit_keeps: tuple[str, ...] = ()
    adopt: Adopt | None = None
    distil: Callable[[Task, State, Tree, Examples], Fit] | None = None
    relearns: bool = False
    rates_familiarity: bool = False
    needs_float32: bool = False
    trains_backbone: bool | Callable[[Any], bool] = True
    reads_only_features: bool | Callable[[Any], bool] = False
