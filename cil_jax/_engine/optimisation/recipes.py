"""Recipes: how long a fit runs, and its rate and resolution at each step."""

import dataclasses
import math

_SMALLEST_BATCH = 16
_ROUNDING = 1e-9  # So that a share such as 1/3 falls on the epoch that it names.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How long and how fast to fit. The fields are the keys of a config's `base` section.

    Attributes:
        epochs: Passes over the data.
        batch_size: Examples in a step, over all devices.
        learning_rate: The highest rate.
        schedule: "constant", "step", "cosine" or "quarter_cosine" (both by the epoch),
            "smooth_cosine" or "linear".
        drops: When "step" lowers the rate, as shares of the epochs.
        drop_factor: What each drop multiplies the rate by.
        weight_decay: Added to the gradient by SGD, and decoupled from it by AdamW and Muon.
        min_steps: On small data, the batch is halved and then epochs are added, to reach this.
        max_steps: If set, the epochs are cut to about this many steps.
        optimiser: "sgd" or "nesterov", both with momentum 0.9, "adamw" or "muon".
        warmup: The share of the steps over which the rate rises from 0.
        decay_norms_and_biases: Whether arrays with under two axes decay too.
        label_smoothing: For a loss to pass to `cross_entropy`. The loop doesn't apply it.
        sizes: Image sizes to train at in turn, before `data.image_size`.
        grow_at: When each of `sizes` ends, as shares of the epochs.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    schedule: str = "constant"
    drops: tuple[float, ...] = ()
    drop_factor: float = 0.1
    weight_decay: float = 0.0
    min_steps: int = 25
    max_steps: int = 0
    optimiser: str = "sgd"
    warmup: float = 0.0
    decay_norms_and_biases: bool = True
    label_smoothing: float = 0.0
    sizes: tuple[int, ...] = ()
    grow_at: tuple[float, ...] = ()

    def scaled_to(self, examples: int) -> "Recipe":
        """The recipe that a Fit on so many examples follows, under `min_steps` and `max_steps`."""
        batch = self.batch_size
        while batch // 2 >= _SMALLEST_BATCH and (
            batch >= 2 * examples or self.epochs * math.ceil(examples / batch) < self.min_steps
        ):
            batch //= 2
        per_epoch = math.ceil(examples / batch)
        epochs = max(self.epochs, math.ceil(self.min_steps / per_epoch))
        if self.max_steps:
            epochs = min(epochs, max(1, self.max_steps // per_epoch))
        return dataclasses.replace(self, batch_size=batch, epochs=epochs)


def rate_at(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    total = recipe.epochs * steps_per_epoch
    warmup = round(recipe.warmup * total)
    rising = min(1, (step + 1) / warmup) if warmup else 1
    if recipe.schedule == "linear":
        falling = (total - step) / max(total - warmup, 1)
        return recipe.learning_rate * min(rising, falling)
    by_step = recipe.schedule == "smooth_cosine"
    epoch = step / steps_per_epoch if by_step else step // steps_per_epoch
    done = epoch / recipe.epochs
    highest = recipe.learning_rate * rising
    if recipe.schedule == "constant":
        return highest
    if recipe.schedule == "quarter_cosine":
        return highest * math.cos(0.495 * math.pi * epoch / max(recipe.epochs - 1, 1))
    if recipe.schedule == "step":
        drops = sum(done >= drop - _ROUNDING for drop in recipe.drops)
        return highest * recipe.drop_factor**drops
    return highest * (1 + math.cos(math.pi * done)) / 2


def small_sizes(recipe: Recipe, steps_per_epoch: int) -> tuple[tuple[int, int], ...]:
    """Each of the recipe's `sizes`, with the step at which it ends: always an epoch's first."""
    epochs = (math.ceil(share * recipe.epochs - _ROUNDING) for share in recipe.grow_at)
    # The last epoch is at the full size, however few there are, for BatchNorm's statistics.
    ends = (min(epoch, recipe.epochs - 1) * steps_per_epoch for epoch in epochs)
    return tuple(zip(recipe.sizes, ends))
