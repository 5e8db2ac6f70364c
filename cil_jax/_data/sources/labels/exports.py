"""Turns the JSON, JSON Lines and Parquet files that tools export into the rows of a table."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from cil_jax._data.sources.labels import table_reader
from cil_jax._data.sources.labels.table_reader import Row
from cil_jax._errors import InputError
from cil_jax._storage import bounded_reading

SUFFIXES = (".json", ".jsonl", ".parquet")
_MAX_FIELDS = 10_000
_Record = dict[str, Any]
_Numbered = Iterator[tuple[int, _Record]]  # Counted from 1. A number may have several records.


def _label_studio(tasks: list[_Record]) -> _Numbered:
    """A record for each choice, so that those that disagree are refused as two labels."""
    for number, task in enumerate(tasks, 1):
        kept = (one for one in task["annotations"] if not one.get("was_cancelled"))
        values = (result.get("value", {}) for one in kept for result in one["result"])
        data = {name: value for name, value in task["data"].items() if name != "label"}
        for choice in [one for value in values for one in value.get("choices", [])] or [""]:
            yield number, data | {"label": choice}


def _coco(content: _Record) -> _Numbered:
    paths = {image["id"]: image["file_name"] for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    for number, one in enumerate(content["annotations"], 1):
        yield number, {"path": paths[one["image_id"]], "label": names[one["category_id"]]}


def _from_json(content: Any) -> _Numbered:
    if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
        yield from _coco(content)
    elif isinstance(content, list) and all(isinstance(one, dict) for one in content):
        is_nested = all({"data", "annotations"} <= one.keys() for one in content)
        yield from _label_studio(content) if is_nested else enumerate(content, 1)


def _from_lines(path: epath.Path) -> _Numbered:
    for number, line in enumerate(table_reader.read_text(path).split("\n"), 1):
        if line := table_reader.trimmed(line):
            try:
                yield number, {**bounded_reading.parse_json(line)}
            except (ValueError, TypeError) as error:
                raise InputError(f"'{path}' has no JSON object on line {number}.") from error


def _from_parquet(path: epath.Path) -> _Numbered:
    import pyarrow.parquet

    content = bounded_reading.read_bytes(path, table_reader.TABLE.bytes)
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        table_reader.require_lines(path, file.metadata.num_rows, table_reader.TABLE)
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        if sum(group.total_byte_size for group in groups) > table_reader.TABLE.bytes:
            raise InputError(
                f"'{path}' unpacks to more than {table_reader.TABLE.bytes / 1e6:g} MB, the limit "
                "for a table. Keep only its columns of paths, labels and splits."
            )
        yield from enumerate((row for part in file.iter_batches() for row in part.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"'{path}' is not a whole Parquet file ({error}). Restore it.") from error


def _records(path: epath.Path) -> _Numbered:
    if path.suffix.lower() == ".jsonl":
        return _from_lines(path)
    if path.suffix.lower() == ".parquet":
        return _from_parquet(path)
    return _from_json(bounded_reading.read_json(path))


def _cell(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    text.encode()  # JSON can hold half of a character, which no file can store.
    return "" if value is None else table_reader.trimmed(text)


def read_rows(path: epath.Path) -> list[Row]:
    """The headings as row 0, and each record. A JSON file about something else has none."""
    headings: dict[str, None] = {}
    rows = []
    try:
        for number, record in _records(path):
            headings |= dict.fromkeys(record)
            if len(headings) > _MAX_FIELDS:
                raise InputError(f"'{path}' has more than {_MAX_FIELDS:,} fields. Keep fewer.")
            rows.append(Row(number, [_cell(record.get(name)) for name in headings]))
        return [Row(0, list(map(_cell, headings))), *rows] if rows else []
    except (KeyError, TypeError, AttributeError, UnicodeError) as error:
        raise InputError(
            f"'{path}' is not as its tool writes it ({type(error).__name__}: {error}). Export it "
            "again, or as CSV."
        ) from error
