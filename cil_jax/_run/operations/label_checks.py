"""Refuses to start on labels that contradict each other, or that are probably no classes."""

import logging
import posixpath
from collections.abc import Collection, Sequence

import numpy as np

from cil_jax._data.identity import duplicates
from cil_jax._data.sources.catalog import TRAIN, Catalog, spelled_alike
from cil_jax._data.sources.folders import FileReader
from cil_jax._engine.method import Method
from cil_jax._errors import InputError, some_of

_log = logging.getLogger(__name__)


def _in_several_classes(photos: Sequence[Sequence[str]]) -> str:
    listed = some_of(" = ".join(names) for names in photos)
    return f"{len(photos)} photo(s) are in several classes: {listed}"


def require_one_class_each(photos: Sequence[Sequence[str]]) -> None:
    """`photos` has the names of each photo whose copies have different labels."""
    if photos:
        raise InputError(
            f"{_in_several_classes(photos)}. Nothing was written. Keep each in one class."
        )


def require_clear_classes(catalog: Catalog, known: Collection[str] = ()) -> None:
    """Of the classes that a run doesn't have yet."""
    new = [name for name in catalog.classes if name not in known]
    if pairs := spelled_alike(new):
        raise InputError(
            f"In '{catalog.path}', the classes {pairs[0][0]!r} and {pairs[0][1]!r} differ only in "
            "case or spacing. Join them, or rename one if they are two classes."
        )
    if len(catalog.classes) > 1 or not new or not isinstance(catalog.read, FileReader):
        return
    rows = np.flatnonzero(catalog.splits == TRAIN).tolist()
    folders = {posixpath.dirname(catalog.names[row]).lstrip("/") for row in rows}
    shared = posixpath.commonpath(list(folders))
    if shared not in folders and new[0] in shared.split("/"):
        inner = sorted({posixpath.relpath(folder, shared).split("/")[0] for folder in folders})
        raise InputError(
            f"'{catalog.path}' has only the class {new[0]!r}, whose pictures all lie in other "
            f"folders. If {some_of(inner, 4)} are the classes, give '{catalog.path}/{shared}'. If "
            "it is one class, put its pictures directly in its folder."
        )


def require_trainable(catalog: Catalog, method: Method) -> None:
    """A set with its own splits may be a benchmark, which must be learned as it is published."""
    require_clear_classes(catalog)
    rows = np.flatnonzero(catalog.splits == TRAIN).tolist()
    if not method.relearns and len(rows) > duplicates.MOST_COMPARED:
        return
    photos = duplicates.under_two_labels(catalog, rows)
    if len(rows) == len(catalog.names):
        require_one_class_each(photos)
    elif photos:
        _log.warning("%s", _in_several_classes(photos))
