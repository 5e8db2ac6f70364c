"""Reads the lists of CUB-200-2011, whose lines are a number and a value."""

from etils import epath

from cil_jax._data.sources.catalog import TEST, TRAIN, class_name
from cil_jax._data.sources.labels import table_reader
from cil_jax._errors import InputError

IMAGES = "images"
_PATHS = "images.txt"
_LABELS = "image_class_labels.txt"
_SPLITS = "train_test_split.txt"
_CLASSES = "classes.txt"


def root_of(folder: epath.Path) -> epath.Path | None:
    """The folder of the lists, given it or its `images`, where the test images lie unmarked."""
    for root in (folder, folder.parent) if folder.name == IMAGES else (folder,):
        if all((root / name).exists() for name in (_PATHS, _SPLITS)):
            return root
    return None


def _read_list(path: epath.Path) -> dict[str, str]:
    values = {}
    for line in filter(None, map(table_reader.trimmed, table_reader.read_text(path).split("\n"))):
        number, *value = line.split(maxsplit=1)
        if not value or number in values:
            raise InputError(
                f"'{path}' has the line {line[:80]!r}, which is not a new number and a value. "
                "Restore the file."
            )
        values[number] = value[0]
    return values


def labelled_files(root: epath.Path) -> list[tuple[str, str, int]]:
    """Each image's name, class and split."""
    lists = {name: _read_list(root / name) for name in (_PATHS, _LABELS, _SPLITS, _CLASSES)}

    def value_in(name: str, number: str) -> str:
        if number not in lists[name]:
            raise InputError(f"'{root / name}' has no line for {number!r}. Restore the file.")
        return lists[name][number]

    if not lists[_PATHS] or not set(lists[_SPLITS].values()) <= {"0", "1"}:
        raise InputError(
            f"In '{root}', {_PATHS} must list the images, and {_SPLITS} must mark each with 1 for "
            "training or 0 for testing. Restore them."
        )
    return sorted(
        (
            f"{IMAGES}/{path}",
            class_name(value_in(_CLASSES, value_in(_LABELS, number))),
            TRAIN if value_in(_SPLITS, number) == "1" else TEST,
        )
        for number, path in lists[_PATHS].items()
    )
