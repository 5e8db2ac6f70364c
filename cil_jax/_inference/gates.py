"""The limits that a model must keep to before it is released. What can't be judged fails."""

import dataclasses
from collections.abc import Mapping, Sequence

from cil_jax._errors import InputError, some_of
from cil_jax._inference.predictor import finite
from cil_jax._run.store.verdict import Finding, Verdict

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

    def _on_drop(self, drop: float | None) -> str:
        if drop is None:
            return "--max_drop can't be measured: no photo of an old class could be tested."
        if self.max_drop is None or drop <= self.max_drop:
            return ""
        return f"The old classes lost {drop:.2f} points, past --max_drop={self.max_drop:g}."

    def _on_accuracy(self, accuracy: float) -> str:
        if self.min_accuracy is None or accuracy >= self.min_accuracy:
            return ""
        return f"The accuracy is {accuracy:.2f}, under --min_accuracy={self.min_accuracy:g}."

    def _on_classes(self, per_class: Mapping[str, float | None] | None) -> str:
        if per_class is None:
            return (
                "--min_class_accuracy can't be measured without --test: training photos don't "
                "tell how well one class is recognised."
            )
        if not (low := sorted((x, name) for name, x in per_class.items() if self.is_too_low(x))):
            return ""
        named = ", ".join(f"{name!r} at {x:.1f}" for x, name in low[:_MOST_NAMED])
        rest = f" and {len(low) - _MOST_NAMED} more" if low[_MOST_NAMED:] else ""
        return (
            f"{len(low)} class(es) are under --min_class_accuracy={self.min_class_accuracy:g}: "
            f"{named}{rest}."
        )

    def judge(
        self,
        per_class: Mapping[str, float | None] | None,
        untested: Sequence[str],
        accuracy: float = 100,
        drop: float | None = None,
    ) -> Verdict:
        """`per_class` is None without test images. Any class among `untested` fails every gate."""
        causes = {
            "max_drop": self._on_drop(drop),
            "min_accuracy": self._on_accuracy(accuracy),
            "min_class_accuracy": self._on_classes(per_class),
        }
        missing = (
            f"{len(untested)} class(es) went untested: {some_of(untested, _MOST_NAMED)}. Each "
            "needs a readable test photo that is no copy of a training photo."
        )
        low = [name for name, x in (per_class or {}).items() if self.is_too_low(x)]
        return {
            name: Finding(
                failures=[text for text in (causes[name], missing if untested else "") if text],
                on_test_images=per_class is not None,
                classes=[*low, *untested],
            )
            for name in self.given
        }

    def unjudged(self) -> Verdict:
        """What stands from the start of an addition until its report is written."""
        cause = "The `add` stopped before its gates were judged. Run the same command again."
        return {name: Finding(failures=[cause], on_test_images=False) for name in self.given}
