"""What a checkpoint holds besides arrays."""

import dataclasses
from typing import Any, NotRequired, TypedDict

import msgspec

Json = dict[str, Any]
BASE_ENTRY = "cil_jax/base"  # The base fit's result, for `run.base_from`.
PROGRESS = "cil_jax/progress"  # The step and the snapshot of an unfinished stage.


class Timing(TypedDict):
    seconds: float
    input_wait_seconds: NotRequired[float]
    borrowed: NotRequired[bool]


@dataclasses.dataclass
class BaseFit:
    signature: Json
    seconds: float


@dataclasses.dataclass
class Record:
    """`task` and `stage` are the next to run. The rest goes into `results.json`."""

    task: int = 0
    stage: str = ""
    steps: list[Json] = dataclasses.field(default_factory=list)
    timings: dict[str, Timing] = dataclasses.field(default_factory=dict)
    broken_files: dict[str, str] = dataclasses.field(default_factory=dict)
    base: BaseFit | None = None
    data: Json = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    variant_parameters: dict[str, int] = dataclasses.field(default_factory=dict)
    test_split: Json = dataclasses.field(default_factory=dict)
    environment: Json = dataclasses.field(default_factory=dict)
    static_shapes: bool = False  # As the unfinished task began, since its snapshots follow them.

    def as_json(self) -> Json:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Json) -> "Record":
        return msgspec.convert(stored, cls)
