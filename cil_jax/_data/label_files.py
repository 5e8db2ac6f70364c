"""Reads the text files that name classes, however an editor or a spreadsheet saved them."""

import codecs
import csv
import itertools
import json
import re
from collections import Counter

from etils import epath

from cil_jax._data.catalog import class_name
from cil_jax._errors import InputError, some_of

_VALIDATION_LABELS = re.compile(r".*(val|synset_labels).*\.(txt|csv)", re.I)
_SEPARATORS = ",;\t"
_QUOTED = re.compile(r'".*"')
_HEADING = re.compile(r"(class(es)?|labels?|categor(y|ies)|names?)([ _]names?)?", re.I)
_ONE_A_LINE = "Write one name on each line of a .txt file, in label order."


def read_lines(path: epath.Path) -> list[str]:
    """The file's non-blank lines, trimmed."""
    try:
        content = path.read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read '{path}' ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not UTF-8 text. Save it as UTF-8.") from error
    lines = (line.strip().strip("\ufeff\x1a") for line in re.split(r"[\r\n]", text))
    return [class_name(line) for line in lines if line]


def read_class_names(path: epath.Path, expected: int) -> list[str]:
    """Names in label order: one on each line, a table of labels and names, or JSON."""
    lines = read_lines(path)
    if path.suffix.lower() == ".json":
        try:
            return _names_in(json.loads("\n".join(lines)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"'{path}' is not a JSON list of names, nor a table between names and the "
                "labels 0, 1, 2... Write one name on each line of a .txt file."
            ) from error
    try:
        tables = [_rows(lines, separator) for separator in _SEPARATORS]
    except csv.Error as error:
        raise InputError(f"'{path}' is not a list of names ({error}). {_ONE_A_LINE}") from error
    for rows in tables:
        if names := _numbered_names(rows[-expected:], rows[:-expected]):
            return names
    is_table = path.suffix.lower() in (".csv", ".tsv")
    one_column = [rows for rows in tables if all(len(row) == 1 for row in rows)]
    numbered = any(all(len(row) > 1 and row[0].isdecimal() for row in rows) for rows in tables)
    if lines and (numbered or (is_table and tables[0] not in one_column)):
        raise InputError(
            f"'{path}' has several columns, which are not the labels 0 to {expected - 1} and their "
            f"names. {_ONE_A_LINE}"
        )
    if is_table or any(_QUOTED.fullmatch(line) for line in lines):
        # A spreadsheet may end each row with separators, which leaves the shortest cells.
        lines = min(([row[0] for row in rows] for rows in one_column), key=_length, default=lines)
    has_heading = len(lines) == expected + 1 and _HEADING.fullmatch(lines[0])
    return lines[1:] if has_heading else lines


def _length(names: list[str]) -> int:
    return sum(map(len, names))


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    """Less the empty cells and rows."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return list(filter(None, ([cell.strip() for cell in row if cell.strip()] for row in rows)))


def _numbered_names(rows: list[list[str]], above: list[list[str]]) -> list[str]:
    """The names of a table whose other column counts from 0 or 1; none if it is no such table."""
    if (
        not rows
        or any(len(row) != 2 for row in rows)
        or any(c.isdecimal() for row in above for c in row)
    ):
        return []
    for first in (0, 1):  # Names may be numbers too, so a column that counts from 0 comes first.
        readings = set()
        for numbers, names in itertools.permutations(zip(*rows)):
            name_of = {int(n): name for n, name in zip(numbers, names) if n.isdecimal()}
            if sorted(name_of) == list(range(first, first + len(rows))):
                readings.add(tuple(name_of[label] for label in sorted(name_of)))
        if readings:
            return list(readings.pop()) if len(readings) == 1 else []
    return []


def _names_in(content: list[str] | dict[str, str | int]) -> list[str]:
    if isinstance(content, list):
        return [class_name(name) for name in content]
    by_name = all(isinstance(value, int) for value in content.values())
    table = {int(v) if by_name else int(k): k if by_name else v for k, v in content.items()}
    return [class_name(table[label]) for label in range(len(content))]  # type: ignore[arg-type]


def repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _stem(name: str) -> str:
    return re.sub(r"\.jpe?g$|\.png$", "", name.rpartition("/")[2], flags=re.I)


def _match(lines: list[str], images: list[str], classes: list[str]) -> dict[str, str] | None:
    known = set(classes)
    if len(lines) == len(images) and known.issuperset(lines):
        return dict(zip(sorted(images), lines))
    rows = [re.split(r"[\s;]+", " ".join(row).strip()) for row in csv.reader(lines)]
    table = {_stem(row[0]): row[1] for row in rows if len(row) > 1}
    if not all(_stem(image) in table for image in images):
        return None
    labels = {image: table[_stem(image)] for image in images}
    if known.issuperset(labels.values()):
        return labels
    by_index = {str(index): name for index, name in enumerate(classes)}
    if by_index.keys() >= set(labels.values()):
        return {image: by_index[label] for image, label in labels.items()}
    return None


def labels_of_flat_folder(
    root: epath.Path, images: list[str], classes: list[str]
) -> dict[str, str]:
    """The class of each image in a flat validation folder, from a label file in or above it."""
    folder = root / images[0].partition("/")[0]
    places = [folder, root]
    if root.name == "CLS-LOC":  # Kaggle's archive keeps its label file three levels up.
        places.append(root.parent.parent.parent)
    found = [f for p in places for f in sorted(p.iterdir()) if _VALIDATION_LABELS.fullmatch(f.name)]
    for path in found:
        if labels := _match(read_lines(path), images, classes):
            return labels
    tried = f" {some_of(path.name for path in found)} didn't label them all." if found else ""
    raise InputError(
        f"'{folder}' has no class folders, so it needs a label file.{tried} Put beside it "
        "LOC_val_solution.csv, or a val.txt whose lines are 'FILE CLASS', or one class name for "
        "each image in file order. The devkit's ILSVRC2012_validation_ground_truth.txt won't do: "
        "its numbers are not in the order of the sorted WordNet ids."
    )
