"""Reads the file that names a classifier's classes."""

import itertools
import re
from collections import Counter

from etils import epath

from cil_jax._data.sources.catalog import class_name
from cil_jax._data.sources.labels import table_reader
from cil_jax._errors import InputError, some_of
from cil_jax._storage.bounded_reading import parse_json

_QUOTED = re.compile(r'".*"')
_HEADING = re.compile(r"(class(es)?|labels?|categor(y|ies)|names?)([ _]names?)?", re.I)
_LABEL = re.compile(r"[0-9]{1,18}")
_NO_NAME = re.compile(r"\A\Z|[\0-\x08\n-\x1f\ud800-\udfff]")
_ONE_A_LINE = "Write one name on each line of a .txt file, in label order."


def read_class_names(path: epath.Path, expected: int) -> list[str]:
    """Names in label order: one on each line, a table of labels and names, or JSON."""
    text = table_reader.read_text(path, table_reader.CLASS_NAMES)
    is_json = path.suffix.lower() == ".json"
    names = _from_json(path, text) if is_json else _from_lines(path, text, expected)
    if odd := [name[:40] for name in names if _NO_NAME.search(table_reader.trimmed(name))]:
        raise InputError(
            f"'{path}' has {some_of(odd, 3)} as a name, which is empty or not one line of text. "
            f"{_ONE_A_LINE}"
        )
    return [class_name(table_reader.trimmed(name)) for name in names]


def _from_json(path: epath.Path, text: str) -> list[str]:
    try:
        return _names_in(parse_json(table_reader.trimmed(text)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"'{path}' is not a JSON list of names, nor a table between names and the labels "
            f"0, 1, 2... {_ONE_A_LINE}"
        ) from error


def _from_lines(path: epath.Path, text: str, expected: int) -> list[str]:
    lines = table_reader.lines_of(text)
    readings = [
        [list(filter(None, row.cells)) for row in rows]
        for rows in table_reader.readings(path, text, table_reader.SEPARATORS)
    ]
    for rows in readings:
        if names := _numbered_names(rows[-expected:], rows[:-expected]):
            return names
    is_table = path.suffix.lower() in table_reader.SUFFIXES
    one_column = [rows for rows in readings if all(len(row) == 1 for row in rows)]
    # Of all rows but a first one, which may be headings.
    numbered = any(
        rows and all(len(row) > 1 and _LABEL.fullmatch(row[0]) for row in rows[len(rows) > 1 :])
        for rows in readings
    )
    divided = any(all(len(row) > 1 for row in rows) for rows in readings if len(rows) > 1)
    if lines and (numbered or (is_table and (readings[0] not in one_column or divided))):
        raise InputError(
            f"'{path}' has several columns, which are not the labels 0 to {expected - 1} and their "
            f"names. {_ONE_A_LINE}"
        )
    if is_table or any(_QUOTED.fullmatch(line) for line in lines):
        # A spreadsheet may end each row with separators, which leaves the shortest cells.
        lines = min(([row[0] for row in rows] for rows in one_column), key=_length, default=lines)
    if len(lines) > expected and _HEADING.fullmatch(lines[-expected - 1]):
        return lines[-expected:]
    # With too few names, a table's heading would otherwise make up the number.
    return lines[1:] if is_table and lines and _HEADING.fullmatch(lines[0]) else lines


def _length(names: list[str]) -> int:
    return sum(map(len, names))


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
            name_of = {int(n): name for n, name in zip(numbers, names) if _LABEL.fullmatch(n)}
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
