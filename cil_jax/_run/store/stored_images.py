"""The entries of a finished run that hold pixels."""

from collections.abc import Iterator, Mapping

from cil_jax._data.sources.catalog import TEST
from cil_jax._math.trees import Tree
from cil_jax._run.store.run_folder import FinishedRun
from cil_jax._run.task_data import KEPT


def is_block(entry: Tree) -> bool:
    return isinstance(entry, Mapping) and {"pixels", "labels", "tasks", "ids"} <= entry.keys()


def blocks(run: FinishedRun) -> Iterator[tuple[str, Tree]]:
    """The entries that hold pixels, each named SHELF/TASK."""
    for name in run.state:
        if name.rpartition("/")[2].isdecimal() and is_block(entry := run.state[name]):
            yield name, entry


def count_pixels(run: FinishedRun) -> int:
    """The pictures whose pixels it holds."""
    return len({image for _, block in blocks(run) for image in block["ids"].tolist()})


def keeps_test_images(run: FinishedRun) -> bool:
    return any(name.startswith(KEPT[TEST]) for name in run.state)
