"""The limits that a model must keep to before it is released."""

import dataclasses
from collections.abc import Mapping

from cil_jax._errors import InputError
from cil_jax._inference.decision import finite

_MOST_NAMED = 12


@dataclasses.dataclass(frozen=True)
class Gates:
    """One that is None isn't checked."""

    max_drop: float | None = None
    min_accuracy: float | None = None
    min_class_accuracy: float | None = None

    def __post_init__(self) -> None:
        for name, limit in self.given.items():
            if not 0 <= finite(name, limit) <= 100 and name != "max_drop":
                raise InputError(f"--{name} can't be {limit!r}. Give a percentage from 0 to 100.")

    @property
    def given(self) -> dict[str, float]:
        return {name: x for name, x in dataclasses.asdict(self).items() if x is not None}

    def is_too_low(self, class_accuracy: float | None) -> bool:
        return class_accuracy is not None and class_accuracy < (self.min_class_accuracy or 0)

    def failures(
        self, per_class: Mapping[str, float | None], accuracy: float = 100, drop: float = 0
    ) -> list[str]:
        """A sentence for each gate that fails."""
        found = []
        if self.max_drop is not None and drop > self.max_drop:
            found.append(
                f"The old classes lost {drop:.2f} points, past --max_drop={self.max_drop:g}."
            )
        if self.min_accuracy is not None and accuracy < self.min_accuracy:
            found.append(
                f"The accuracy is {accuracy:.2f}, under --min_accuracy={self.min_accuracy:g}."
            )
        if low := sorted((x, name) for name, x in per_class.items() if self.is_too_low(x)):
            named = ", ".join(f"{name!r} at {x:.1f}" for x, name in low[:_MOST_NAMED])
            rest = f" and {len(low) - _MOST_NAMED} more" if low[_MOST_NAMED:] else ""
            found.append(
                f"{len(low)} class(es) are under --min_class_accuracy="
                f"{self.min_class_accuracy:g}: {named}{rest}."
            )
        return found
