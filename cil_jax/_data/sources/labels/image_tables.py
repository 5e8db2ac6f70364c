"""Reads a table of pictures and their labels."""

import logging
import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from cil_jax._data.sources.catalog import class_name
from cil_jax._data.sources.labels import exports, table_reader
from cil_jax._data.sources.labels.path_index import Locator
from cil_jax._data.sources.labels.table_reader import Row
from cil_jax._data.sources.listing import PICTURE_NAME
from cil_jax._data.sources.split_names import SPLITS, in_split_of
from cil_jax._errors import InputError, some_of

_PATH_HEADING = re.compile(r"((image|img|file|photo|picture)s?)*(path|name|id)?s?")
_LABEL_HEADING = re.compile(
    r"(class(es)?|labels?|category|species|breed|target|choices?)(names?|id|index)?"
)
# Label Studio adds these, and heads the labels as the project's own interface does.
_BOOKKEEPING = {"annotationid", "annotator", "createdat", "updatedat", "leadtime", "id"}
_MARKS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_SEVERAL = re.compile(r"""\{".*\}|\[["'\d].*\]""", re.S)  # A JSON object or list in one cell.
_SPACES = " "
_SAMPLE_RECORDS = 1000
_SAMPLE = 1 << 16  # Characters from which the separator and the column of paths are told.
_log = logging.getLogger(__name__)


class NamesNoPicture(InputError):
    """The table is about something else."""


class Labelled(NamedTuple):
    name: str  # As the locator has it.
    label: str
    split: int | None
    place: str  # For messages.


class Table(NamedTuple):
    rows: list[Labelled]
    missing: list[str]  # The places and paths of files that aren't there.
    is_plainly_labels: bool  # It has no headings, or one of them says so.
    is_list: bool  # Its lines are "path label".


def _headings(rows: list[Row], first: int) -> list[str]:
    """Of the last row with several cells above the first picture. Titles may be above that."""
    above = [row for row in rows[:first] if len(row.cells) > 1]
    headed = [row for row in above if any(map(_LABEL_HEADING.fullmatch, _plain(row.cells)))]
    return (headed or above)[-1].cells if above else []


def _plain(headings: list[str]) -> list[str]:
    return [re.sub(r"[\s_.#-]", "", heading).casefold() for heading in headings]


class _Paths(NamedTuple):
    """A column that names pictures. Of several, the one with the highest rank is meant."""

    rank: tuple[bool, int]
    separator: str
    column: int
    first_line: int
    headings: list[str]
    files: list[list[str]]


class _Reader:
    def __init__(self, locator: Locator, name: str) -> None:
        self.locator = locator
        self.name = name
        self._path = locator.root / name
        suffix = self._path.suffix.lower()
        is_export = suffix in exports.SUFFIXES
        self._records = exports.read_rows(self._path) if is_export else None
        self._text = "" if is_export else table_reader.read_text(self._path)
        self._separators = "," if is_export else table_reader.SEPARATORS
        self._separators += _SPACES if suffix == ".txt" else ""
        self._line = "record" if is_export else "line"

    def refuse(self, reason: str, kind: type[InputError] = InputError) -> NoReturn:
        raise kind(f"'{self._path}' {reason}")

    def _rows(self, separator: str, is_sample: bool = False) -> list[Row]:
        if self._records is not None:
            return self._records[: _SAMPLE_RECORDS if is_sample else None]
        text = self._text[: _SAMPLE if is_sample else None]
        if separator == _SPACES:
            return table_reader.spaced_rows(self._path, text)
        return table_reader.readings(self._path, text, separator)[0]

    def _candidates(self, find: Callable[[str, str], list[str]]) -> list[_Paths]:
        folder = posixpath.dirname(self.name)
        candidates = []
        for separator in self._separators:
            rows = [row for row in self._rows(separator, is_sample=True) if len(row.cells) > 1]
            for column in range(max((len(row.cells) for row in rows), default=0)):
                cells = [row.cell(column) for row in rows]
                files = [find(cell, folder) if cell else [] for cell in cells]
                if not any(files):
                    continue
                first = next(i for i, c in enumerate(cells) if files[i] or PICTURE_NAME.search(c))
                headings = self._records[0].cells if self._records else _headings(rows, first)
                heading = "".join(_plain(headings[column : column + 1]))
                is_headed = bool(heading and _PATH_HEADING.fullmatch(heading))
                if not is_headed and all(c.isdecimal() for c, found in zip(cells, files) if found):
                    continue  # Any number may happen to be a picture's name.
                rank = is_headed, len({tuple(found) for found in files if found})
                candidates.append(
                    _Paths(rank, separator, column, rows[first].line, headings, files)
                )
        return sorted(candidates, key=lambda paths: paths.rank, reverse=True)

    def _paths(self) -> _Paths:
        found = self._candidates(self.locator.exactly) or self._candidates(self.locator.loosely)
        if not found:
            self.refuse(
                "has no row with the path of a picture that exists, and a label. Write rows such "
                "as 'images/1.jpg,cat', with paths that start from the table's folder.",
                NamesNoPicture,
            )
        best = found[0]
        rivals = (other for other in found if other.separator == best.separator)
        if any(other.rank == best.rank and other.files != best.files for other in rivals):
            self.refuse("has several columns of pictures. Head only the one to read 'path'.")
        return best

    def _split_column(self, rows: list[Row], headings: list[str], others: list[int]) -> int | None:
        for column in others:
            heading = "".join(headings[column : column + 1])
            values = {row.cell(column).lower() for row in rows}
            # "train" alone, and in the only column, may be a class.
            are_splits = values <= SPLITS.keys() and len(values) + len(others) > 2
            if heading == "split" or (are_splits and not _LABEL_HEADING.match(heading)):
                return column
        return None

    def _label_column(self, paths: _Paths, others: list[int]) -> int:
        headings = _plain(paths.headings)
        headed = [column for column in others if any(headings[column : column + 1])]
        likely = [column for column in headed if _LABEL_HEADING.fullmatch(headings[column])]
        for columns in (
            [column for column in likely if headings[column] == "label"],
            [column for column in likely if not headings[column].endswith(("id", "index"))],
            likely,
            headed if headings else others,
            [c for c in headed if "annotationid" in headings and headings[c] not in _BOOKKEEPING],
        ):
            if len(columns) == 1:
                return columns[0]
        has = f"the columns {some_of(paths.headings)}" if headings else "no headings"
        self.refuse(
            f"has {has}, and it is unclear which one holds the labels. Head that one 'label', and "
            f"put in quotes any value that holds a {paths.separator!r}."
        )

    def _marked_class(self, row: Row, headings: list[str], columns: list[int]) -> str:
        marked = [headings[column] for column in columns if _MARKS[row.cell(column).lower()]]
        if len(marked) > 1:
            self.refuse(
                f"gives the picture on {self._line} {row.line} the classes {some_of(marked)}. "
                "Keep one class for each picture."
            )
        return "" if marked == ["Unlabeled"] else "".join(marked)  # That is Roboflow's own.

    def _labels(self, rows: list[Row], paths: _Paths, others: list[int]) -> tuple[list[str], bool]:
        """Each row's label, and whether the table plainly holds labels."""
        headings = _plain(paths.headings)
        marks = []  # Columns of 0 and 1, each of which is a class.
        if headings and not any(_LABEL_HEADING.fullmatch(headings[c]) for c in others):
            marks = [c for c in others if all(row.cell(c).lower() in _MARKS for row in rows)]
        if len(marks) > 1 and marks == others:
            return [self._marked_class(row, paths.headings, marks) for row in rows], True
        if len(marks) > 1 and "annotationid" not in headings:
            rest = [paths.headings[column] for column in others if column not in marks]
            self.refuse(
                f"has columns of 0 and 1, and also {some_of(rest)}, which hold other values. If "
                "each column is a class, remove or mend those. Otherwise head the labels 'label'."
            )
        column = self._label_column(paths, others)
        is_plain = (
            not headings
            or _LABEL_HEADING.fullmatch(headings[column]) is not None
            or "annotationid" in headings
        )
        return [row.cell(column) for row in rows], is_plain

    def _data_rows(self, paths: _Paths) -> list[Row]:
        if self._records:
            return self._records[1:]
        rows = self._rows(paths.separator)
        # Tables that were joined repeat their headings.
        rows = [row for row in rows if row.cells != paths.headings]
        rows = [
            row
            for row in rows
            if row.line >= paths.first_line or PICTURE_NAME.search(row.cell(paths.column))
        ]
        for line, cells in rows:
            swallowed = (cell.partition("\n")[2] for cell in cells if "\n" in cell)
            parts = (part for rest in swallowed for part in re.split("[\n,;\t|]", rest))
            if any(map(PICTURE_NAME.search, parts)):
                self.refuse(f"has a quote on line {line} that isn't closed there. Close it.")
            if paths.headings and len(cells) > len(paths.headings):
                self.refuse(
                    f"has more values on line {line} than it has headings. Put in quotes any "
                    f"value that holds a {paths.separator!r}."
                )
        return rows

    def _file(self, row: Row, column: int) -> str | None:
        cell = row.cell(column)
        found = self.locator.loosely(cell, posixpath.dirname(self.name)) if cell else []
        if len(found) > 1:
            found = in_split_of(self.name, found) or found
        if len(found) > 1:
            self.refuse(
                f"names {cell!r} on {self._line} {row.line}, which may be {some_of(found, 3)}. "
                "Write each picture's whole path."
            )
        return found[0] if found else None

    def _split(self, row: Row, column: int) -> int:
        if (word := row.cell(column)).lower() not in SPLITS:
            self.refuse(
                f"has the split {word!r} on {self._line} {row.line}. Write train, val or test."
            )
        return SPLITS[word.lower()]

    def read(self) -> Table:
        paths = self._paths()
        rows = self._data_rows(paths)
        headings = _plain(paths.headings)
        width = len(headings) or max((len(row.cells) for row in rows), default=0)
        others = [column for column in range(width) if column != paths.column]
        splits = self._split_column(rows, headings, others)
        labels, is_plain = self._labels(rows, paths, [c for c in others if c != splits])
        table = Table([], [], is_plain, paths.separator == _SPACES)
        unlabelled = []
        for row, label in zip(rows, map(class_name, labels)):
            line = f"{self._line} {row.line}"
            place = f"{line} of {self.name}"
            if "\n" in label:
                self.refuse(f"has a label on {line} that runs over several. Mend it.")
            if _SEVERAL.fullmatch(label):
                self.refuse(f"has the labels {label[:80]} on {line}. Keep one for each picture.")
            if not label:
                unlabelled.append(row.line)
            elif name := self._file(row, paths.column):
                split = None if splits is None else self._split(row, splits)
                table.rows.append(Labelled(name, label, split, place))
            else:
                table.missing.append(f"{row.cell(paths.column)} ({place})")
        if unlabelled:
            _log.warning(
                "Leaving out %d row(s) of '%s' that have no label, on the %ss %s",
                len(unlabelled),
                self._path,
                self._line,
                some_of(unlabelled),
            )
        return table


def read_table(locator: Locator, name: str) -> Table:
    """`name` is the table's path from the locator's root."""
    return _Reader(locator, name).read()
