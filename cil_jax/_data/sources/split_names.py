"""What people call their splits, and how that is told from a class such as `test_tube`."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Set

from cil_jax._data.sources.catalog import DEV, TEST, TRAIN

SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), DEV),
    **dict.fromkeys(("test", "testing"), TEST),
}
# Words that say nothing of what the pictures show.
_GENERAL = re.compile(
    r"(jpeg)?(image|img|photo|picture|pic|file|label|annotation|list|split|set)s?"
    r"|(meta)?data(set)?|[ct]sv"
)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.casefold())


def _split_in(name: str) -> int | None:
    named = {SPLITS[word] for word in _words(name) if word in SPLITS}
    return named.pop() if len(named) == 1 else None


def _subject(name: str) -> tuple[str, ...]:
    """What a name says besides its split: "bullet" of `bullet_train`, nothing of `train_set`."""
    return tuple(w for w in _words(name) if w not in SPLITS and not _GENERAL.fullmatch(w))


def _naming_part(path: str) -> str:
    """The path's first part that is plainly a split's name, or else its first that may be one."""
    parts = [part for part in path.split("/") if _split_in(part) is not None]
    return min(parts, key=lambda part: bool(_subject(part)), default="")


def split_named_by(path: str) -> int | None:
    """The split of a file or folder that is known not to be named for a class."""
    return _split_in(_naming_part(path))


def are_splits(names: Collection[str]) -> bool:
    """Whether these are splits by their names alone, as `seg_train` and `seg_test` are."""
    splits = set(map(_split_in, names))
    subjects = set(map(_subject, names))
    return None not in splits and (subjects <= {()} or len(subjects) == 1 < len(splits))


def in_split_of(table: str, pictures: Collection[str]) -> list[str]:
    """Of pictures that share a name, those in the split that the table is named for."""
    split = split_named_by(table)
    parts = {name: _naming_part(posixpath.dirname(name)) for name in pictures}
    alike = are_splits(set(filter(None, parts.values())))
    return [
        name
        for name, part in parts.items()
        if part and _split_in(part) == split and (alike or not _subject(part))
    ]


def splits_of(labels: Mapping[str, Set[str]]) -> dict[str, int | None]:
    """The split that each table's or folder's path names, given the labels in each.

    A name that may be a class's counts only if its labels occur elsewhere too, as a split's do.
    """
    places = Counter(label for own in labels.values() for label in own)
    splits = {}
    for path, own in labels.items():
        classes = {tuple(_words(label)) for label in own} if len(own) == 1 else set()
        parts = re.sub(r"\.[ct]sv$", "", path, flags=re.I).split("/")
        part = _naming_part("/".join(p for p in parts if tuple(_words(p)) not in classes))
        is_shared = any(places[label] > 1 for label in own)
        splits[path] = _split_in(part) if is_shared or not _subject(part) else None
    return splits
