"""The one reader of users' text files and tables, however an editor or a spreadsheet saved them."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from typing import NamedTuple

from etils import epath

from cil_jax._data.sources.catalog import class_name
from cil_jax._data.sources.listing import PICTURE_NAME
from cil_jax._errors import InputError
from cil_jax._storage.bounded_reading import MEGABYTE, read_bytes

SUFFIXES = (".csv", ".tsv")
SEPARATORS = ",;\t|"
_PADDING = re.compile(r"\A[\s\ufeff\u200b\x1a]+|(?<![\s\ufeff\u200b\x1a])[\s\ufeff\u200b\x1a]+\Z")


class Limit(NamedTuple):
    bytes: int
    lines: int


TABLE = Limit(300 * MEGABYTE, 5_000_000)  # A list of ImageNet has 1.3 million lines.
CLASS_NAMES = Limit(10 * MEGABYTE, 200_000)


class Row(NamedTuple):
    line: int  # Counted from 1, as an editor does.
    cells: list[str]  # Trimmed. The last is not empty.

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def trimmed(text: str) -> str:
    """Without the spaces, and the invisible marks, that editors leave around a value."""
    return _PADDING.sub("", text)


def require_lines(path: epath.Path, lines: int, limit: Limit) -> None:
    if lines > limit.lines:
        raise InputError(
            f"'{path}' has more than {limit.lines:,} lines, the limit for this kind of file. Check "
            "that it is the right file."
        )


def read_text(path: epath.Path, limit: Limit = TABLE) -> str:
    """UTF-8, or the UTF-16 that a byte-order mark declares. Lines end in a line feed."""
    try:
        content = read_bytes(path, limit.bytes)
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Can't read '{path}' ({cause}). Check the path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"'{path}' is not UTF-8 text, from line {line} on. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"'{path}' is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    require_lines(path, max(text.count("\n"), text.count("\r")), limit)
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def spaced_rows(path: epath.Path, text: str) -> list[Row]:
    """Reads "FILE CLASS" lines, where both may hold spaces. Numbers after a file stay apart."""
    rows = []
    for line, words in readings(path, text, " ")[0]:
        end = next((i for i, word in enumerate(words) if PICTURE_NAME.search(word)), 0) + 1
        rest = words[end:] if all(map(str.isdecimal, words[end:])) else [" ".join(words[end:])]
        rows.append(Row(line, [" ".join(words[:end]), *rest]))
    return rows
