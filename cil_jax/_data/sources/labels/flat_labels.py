"""Labels a validation folder that has no class folders, as ImageNet's has none."""

import collections
import importlib.util
import logging
import posixpath
import re
from collections.abc import Sequence

from etils import epath

from cil_jax._data.sources import listing
from cil_jax._data.sources.catalog import class_name
from cil_jax._data.sources.labels import table_reader
from cil_jax._data.sources.labels.path_index import folded, stem
from cil_jax._data.sources.labels.table_reader import Row
from cil_jax._errors import InputError, some_of

Labels = dict[str, str]  # Each image's class.
_BESIDE = re.compile(r".*(val|dev|synset_labels).*\.(txt|csv|tsv)", re.I)
_BOXES = re.compile(r"(\S+)( +\d+){4}( +\S+( +\d+){4})*")  # A class and a box, once or more.
_IMAGENET_NAME = re.compile(r"ilsvrc2012_val_(\d{8})")
_PATH_COLUMNS = 3  # Row numbers, or the class, may come before the file's name.
_log = logging.getLogger(__name__)


def _natural(name: str) -> list[str | int]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def _in_file_order(path: epath.Path, images: Sequence[str], classes: Sequence[str]) -> Labels:
    labels = dict(zip(sorted(images), classes))
    otherwise = dict(zip(sorted(images, key=_natural), classes))
    if disputed := [image for image in images if labels[image] != otherwise[image]]:
        raise InputError(
            f"'{path}' has a class for each image, but the order of the files is ambiguous: "
            f"programs sort names such as {some_of(disputed, 2)} differently. Write 'FILE,CLASS' "
            "on each line."
        )
    return labels


def _rows_by_image(rows: list[Row], column: int, images: Sequence[str]) -> dict[str, list[Row]]:
    by_name = collections.defaultdict(list)
    by_stem = collections.defaultdict(list)
    for row in rows:
        if len(row.cells) > 1:
            by_name[posixpath.basename(folded(row.cell(column)))].append(row)
            by_stem[stem(row.cell(column))].append(row)
    found = {i: by_name.get(posixpath.basename(folded(i))) or by_stem.get(stem(i)) for i in images}
    return {image: rows for image, rows in found.items() if rows}


class _Classes:
    def __init__(self, names: Sequence[str]) -> None:
        spellings = collections.Counter(name.casefold() for name in names)
        self._named = {name.casefold(): name for name in names if spellings[name.casefold()] == 1}
        self._named |= {name: name for name in names}
        self._numbered = {str(index): name for index, name in enumerate(names)}

    def named(self, text: str) -> str | None:
        text = class_name(text)
        boxes = _BOXES.fullmatch(text)
        spellings = text, text.casefold(), boxes[1] if boxes else text
        return next((self._named[one] for one in spellings if one in self._named), None)

    def numbered(self, text: str) -> str | None:
        boxes = _BOXES.fullmatch(text)
        return self._numbered.get(boxes[1] if boxes else text)


def _by_file_name(path: epath.Path, text: str, images: Sequence[str], classes: _Classes) -> Labels:
    readings = table_reader.readings(path, text, table_reader.SEPARATORS)
    trials = (
        (_rows_by_image(rows, column, images), column)
        for rows in [*readings, table_reader.spaced_rows(path, text)]
        for column in range(_PATH_COLUMNS)
    )
    rows, column = max(trials, key=lambda trial: len(trial[0]))
    if absent := [image for image in images if image not in rows]:
        raise InputError(f"'{path}' has no row for {some_of(absent, 3)}.")
    every_row = [row for same in rows.values() for row in same]
    width = max(len(row.cells) for row in every_row)
    others = [*range(column + 1, width), *range(column)]
    # Any column may hold the names, but a number may be anything unless it is next to the path.
    choices = [*((classes.named, other) for other in others), (classes.numbered, others[0])]
    for class_of, other in choices:
        if all(class_of(row.cell(other)) for row in every_row):
            found = {i: {str(class_of(row.cell(other))) for row in rows[i]} for i in images}
            if twice := [image for image in images if len(found[image]) > 1]:
                raise InputError(f"'{path}' gives {some_of(twice, 3)} several classes.")
            return {image: found[image].pop() for image in images}
    class_of, other = max(choices, key=lambda c: sum(bool(c[0](r.cell(c[1]))) for r in every_row))
    row = next(row for row in every_row if not class_of(row.cell(other)))
    raise InputError(
        f"'{path}' has {row.cell(other)!r} on line {row.line}, which is no training class."
    )


def read_flat_labels(path: epath.Path, images: Sequence[str], classes: Sequence[str]) -> Labels:
    """From rows of a file and its class, or from one class on each line."""
    text = table_reader.read_text(path)
    known = _Classes(classes)
    named = [known.named(line) for line in table_reader.lines_of(text)]
    if len(named) == len(images) and all(named):
        return _in_file_order(path, images, list(filter(None, named)))
    return _by_file_name(path, text, images, known)


def _imagenets_own(images: Sequence[str], classes: Sequence[str]) -> Labels:
    """ImageNet's download names no validation image's class. TFDS ships a list that does."""
    numbers = [_IMAGENET_NAME.fullmatch(stem(image)) for image in images]
    package = importlib.util.find_spec("tensorflow_datasets")  # Importing it takes seconds.
    if not all(numbers) or package is None or package.origin is None:
        return {}
    path = epath.Path(package.origin).parent / "datasets/imagenet2012/validation_labels.txt"
    listed = dict(enumerate(table_reader.lines_of(table_reader.read_text(path)), 1))
    found = {image: listed.get(int(n[1]), "") for image, n in zip(images, numbers) if n}
    known = set(classes)
    labels = {image: name for image, name in found.items() if name in known}
    if labels:
        _log.info(
            "Labelled ImageNet's validation images from TFDS's list; %d are of other classes",
            len(images) - len(labels),
        )
    return labels


def label_files(root: epath.Path, split: str, others: Sequence[str]) -> list[epath.Path]:
    """Those of the `others`, the root's files that are no pictures, that may label `split`."""
    found = []
    for name in others:
        folder, file = posixpath.split(name)
        is_table_inside = folder == split and file.lower().endswith(table_reader.SUFFIXES)
        if is_table_inside or (folder in ("", split) and _BESIDE.fullmatch(file)):
            found.append(root / name)
    if root.name == "CLS-LOC":  # Kaggle's archive keeps its label file three levels up.
        top = root.parent.parent.parent
        found += [top / e.name for e in listing.entries(str(top)) if _BESIDE.fullmatch(e.name)]
    return sorted(found)


def labels_of_flat_folder(
    folder: epath.Path, files: Sequence[epath.Path], images: Sequence[str], classes: Sequence[str]
) -> Labels:
    """Refuses `files` that fit and disagree."""
    fitting = {}
    faults = []
    for path in files:
        try:
            fitting[path.name] = read_flat_labels(path, images, classes)
        except InputError as error:
            faults.append(f" {error}")
    labels = next(iter(fitting.values()), None) or _imagenets_own(images, classes)
    if any(other != labels for other in fitting.values()):
        raise InputError(f"{some_of(fitting)} label '{folder}' differently. Keep one of them.")
    if not labels:
        raise InputError(
            f"'{folder}' has no class folders, so it needs a label file.{''.join(faults[:3])} Put "
            "beside it a val.csv whose rows are 'FILE,CLASS', with the classes of the training "
            "folders."
        )
    return labels
