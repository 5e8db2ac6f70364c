"""Makes one data set of tables, and tells whether a folder's tables or its folders name classes."""

import collections
import logging
import posixpath
import unicodedata
from collections.abc import Mapping, Sequence

from etils import epath

from cil_jax._data.sources.catalog import TRAIN, class_name
from cil_jax._data.sources.labels import table_reader
from cil_jax._data.sources.labels.image_tables import Labelled, NamesNoPicture, Table, read_table
from cil_jax._data.sources.labels.path_index import Locator
from cil_jax._data.sources.split_names import splits_of
from cil_jax._errors import InputError, some_of

Tables = Mapping[str, Table]  # By their paths from the root.
_log = logging.getLogger(__name__)


def _require_one_spelling(root: epath.Path, rows: Sequence[Labelled]) -> None:
    spellings = collections.defaultdict[str, dict[str, str]](dict)
    for row in rows:
        plain = " ".join(unicodedata.normalize("NFKC", row.label).casefold().split())
        spellings[plain].setdefault(row.label, row.place)
    for label, places in spellings.items():
        if len(places) > 1 and len(label) > 1:  # In handwriting, "A" and "a" are two classes.
            described = " and ".join(f"{name!r} ({place})" for name, place in places.items())
            raise InputError(
                f"In '{root}', the labels {described} differ only in letter case or spacing. Spell "
                "them alike, or rename one if they are two classes."
            )


def _once_each(root: epath.Path, rows: Sequence[Labelled]) -> list[Labelled]:
    kept: dict[str, Labelled] = {}
    for row in rows:
        first = kept.setdefault(row.name, row)
        if first.label != row.label or len({first.split, row.split} - {None}) > 1:
            what = "splits" if first.label == row.label else "labels"
            raise InputError(
                f"In '{root}', {row.name!r} has two {what}: see {first.place} and {row.place}. "
                "Keep one of them, or give just one table as the data."
            )
        if row.split is not None:
            kept[row.name] = row
    return [kept[name] for name in sorted(kept)]


def _splits_of_top_folders(rows: Sequence[Labelled]) -> list[int | None]:
    tops = [row.name.rpartition("/")[0].partition("/")[0] for row in rows]
    labels = collections.defaultdict(set)
    for top, row in zip(tops, rows):
        labels[top].add(row.label)
    return list(map(splits_of(labels).__getitem__, tops))


def _named_by_folders(rows: list[Labelled]) -> list[Labelled]:
    """A list's numbers take their folders' names, if each has a folder of its own.

    The classes are then those of the folders themselves, and sort as the field sorts them.
    """
    training = (row for row in rows if not row.split)
    pairs = {(row.label, posixpath.basename(posixpath.dirname(row.name))) for row in training}
    names = {label: class_name(folder) for label, folder in pairs if label.isdecimal() and folder}
    is_one_to_one = len(pairs) == len(names) == len(set(names.values())) > 1
    if is_one_to_one and all(row.label in names for row in rows):
        return [row._replace(label=names[row.label]) for row in rows]
    return rows


def labelled_files(root: epath.Path, tables: Tables) -> list[tuple[str, str, int]]:
    """Each picture's name, class and split, in the order of the names."""
    if missing := [path for table in tables.values() for path in table.missing]:
        raise InputError(
            f"In '{root}', {len(missing)} picture(s) of the table don't exist: "
            f"{some_of(missing, 3)}. Restore them, or remove their rows."
        )
    rows = []
    named = splits_of({name: {row.label for row in table.rows} for name, table in tables.items()})
    for name, table in tables.items():
        split = named[name] if len(tables) > 1 else None
        rows += [row._replace(split=split) if row.split is None else row for row in table.rows]
    if not rows:
        raise InputError(f"In '{root}', {some_of(tables)} gives no picture a label. Fill them in.")
    _require_one_spelling(root, rows)
    rows = _once_each(root, rows)
    if all(table.is_list for table in tables.values()):
        rows = _named_by_folders(rows)
    splits = [row.split for row in rows]
    if set(splits) == {None}:
        by_folder = _splits_of_top_folders(rows)
        splits = by_folder if None not in by_folder and TRAIN in by_folder else splits
    return [(row.name, row.label, split or TRAIN) for row, split in zip(rows, splits)]


def _tables_rule(root: epath.Path, tables: Tables, by_folder: Mapping[str, str]) -> bool:
    """Whether the tables give the classes. Refuses a choice that only the user can make."""
    rows = [row for table in tables.values() for row in table.rows if row.name in by_folder]
    disputed = [row for row in rows if row.label != by_folder[row.name]]
    if not disputed:
        return False
    folders = set(by_folder.values())
    pairs = {(by_folder[row.name], row.label) for row in rows}
    holds_labels = all(table.is_plainly_labels for table in tables.values())
    if len(folders) == 1:  # It may be a mere container, such as june/.
        if holds_labels and len(disputed) == len(rows) and 2 * len(rows) > len(by_folder):
            return True
    else:
        one_to_one = all(len(set(side)) == len(pairs) for side in zip(*pairs))
        renames = one_to_one and not any(row.label in folders for row in disputed)
        if renames or not holds_labels:
            _log.warning(
                "The classes of '%s' are its folders, and not what %s says. To use a table, give "
                "it as the data",
                root,
                some_of(tables, 3),
            )
            return False
    row = disputed[0]
    raise InputError(
        f"In '{root}', {row.place} labels {row.name!r} as {row.label!r}, against its folder. "
        "Give the table as the data, or move it out to use the folders."
    )


def ruling_tables(locator: Locator, names: Sequence[str], by_folder: Mapping[str, str]) -> Tables:
    """The tables that label a folder's pictures; none if its class folders do.

    Args:
        locator: Of the folder.
        names: Its files that may be tables.
        by_folder: The class of each picture that lies in what may be a class folder.
    """
    tables = {}
    unrelated = []
    for name in names:
        try:
            tables[name] = read_table(locator, name)
        except NamesNoPicture as error:
            unrelated += [error] if name.lower().endswith(table_reader.SUFFIXES) else []
        except InputError as error:
            if not by_folder:
                raise
            if len(folders := set(by_folder.values())) == 1:  # Such as a tool's `upload`.
                raise InputError(
                    f"{error} If all the pictures are of the one class {some_of(folders)}, move "
                    "the table out instead."
                ) from error
            # It may correct the folders, whose labels would then be wrong.
            raise InputError(f"{error} To use the class folders, move the table out.") from error
    if by_folder:
        return tables if _tables_rule(locator.root, tables, by_folder) else {}
    if unrelated and not tables:
        raise unrelated[0]
    return tables
