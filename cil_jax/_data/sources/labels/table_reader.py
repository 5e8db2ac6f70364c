"""The one reader of users' text files and tables, however an editor or a spreadsheet saved them."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from typing import NamedTuple

from etils import epath

from cil_jax._data.images.decoding import BrokenImage
from cil_jax._data.sources.catalog import class_name
from cil_jax._data.sources.retrying import read_file
from cil_jax._errors import InputError

SUFFIXES = (".csv", ".tsv")
SEPARATORS = ",;\t|"
_PADDING = re.compile(r"\A[\s\ufeff\u200b\x1a]+|(?<![\s\ufeff\u200b\x1a])[\s\ufeff\u200b\x1a]+\Z")


class Row(NamedTuple):
    line: int  # Counted from 1, as an editor does.
    cells: list[str]  # Trimmed. The last is not empty.

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def trimmed(text: str) -> str:
    """Without the spaces, and the invisible marks, that editors leave around a value."""
    return _PADDING.sub("", text)


def read_text(path: epath.Path) -> str:
    """UTF-8, or the UTF-16 that a byte-order mark declares. Lines end in a line feed."""
    try:
        content = read_file(str(path))
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, BrokenImage) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Can't read '{path}' ({cause}). Check the path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"'{path}' is not UTF-8 text, from line {line} on. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"'{path}' is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def lines_of(text: str) -> list[str]:
    """The lines that aren't blank, as class names."""
    return [class_name(line) for line in map(trimmed, text.split("\n")) if line]


def _rows_of(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    line = 1
    for cells in reader:
        cells = list(map(trimmed, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(line, cells))
        line = reader.line_num + 1
    return rows


def readings(path: epath.Path, text: str, separators: Iterable[str]) -> list[list[Row]]:
    """The rows that aren't empty, under each separator. Only their meaning tells which is right."""
    try:
        return [_rows_of(text, separator) for separator in separators]
    except csv.Error as error:
        raise InputError(
            f"'{path}' is not a table ({error}). Look for a quote that is never closed."
        ) from error
