"""What `edit` is asked to do, checked against a run's classes before anything is written."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence

from cil_jax._data.sources.catalog import class_name, look_alikes
from cil_jax._errors import InputError, did_you_mean, some_of
from cil_jax._storage.fileio import PathLike

Pairs = Mapping[str, str] | Iterable[tuple[PathLike, str]]


@dataclasses.dataclass(frozen=True)
class Corrections:
    """Every class is named as the parent names it."""

    remove: list[str]
    retire: list[str]
    rename: dict[str, str]
    forget: list[str]  # Paths.
    relabel: dict[str, str]  # A path's class.

    def __bool__(self) -> bool:
        return bool(self.remove or self.retire or self.rename or self.forget or self.relabel)


def _known(typed: str, classes: Sequence[str]) -> str:
    name = class_name(typed)
    if name not in classes:
        alike = [known for known in classes if known.casefold() == name.strip().casefold()]
        hint = f"Did you mean {alike[0]!r}?" if alike else did_you_mean(name, classes)
        raise InputError(f"The run has no class {typed!r}. {hint}")
    return name


def listed(values: PathLike | Iterable[PathLike]) -> list[str]:
    """One name or path, or several, as a list without repeats."""
    single = isinstance(values, str | os.PathLike)
    return list(dict.fromkeys(map(os.fspath, [values] if single else values)))  # type: ignore[arg-type]


def _one_each(pairs: Pairs, verb: str) -> dict[str, str]:
    targets: dict[str, str] = {}
    for given, target in pairs.items() if isinstance(pairs, Mapping) else pairs:
        source = os.fspath(given)
        if targets.setdefault(source, class_name(target)) != class_name(target):
            raise InputError(
                f"{source!r} can't be {verb} both {targets[source]!r} and {target!r}. Choose one."
            )
    return targets


def _check_renaming(
    rename: Mapping[str, str], remove: Sequence[str], retired: Sequence[str]
) -> None:
    for old, new in rename.items():
        if not new.strip() or new == old:
            raise InputError(f"{old!r} can't be renamed {new!r}. Give it another name.")
        if both := {old, new} & set(remove):
            raise InputError(
                f"{some_of(sorted(both))} can't be both removed and part of renaming {old!r} to "
                f"{new!r}. Choose one, or edit twice."
            )
        if both := {old, new} & set(retired):
            raise InputError(
                f"{some_of(sorted(both))} can't be both retired and part of renaming {old!r} to "
                f"{new!r}. Choose another name, or remove the retired class first."
            )
        if new in rename:
            raise InputError(
                f"{old!r} is renamed {new!r}, which is itself renamed {rename[new]!r}. Give each "
                "class its final name, or edit twice."
            )


def _require_distinct(classes: Sequence[str], rename: Mapping[str, str]) -> None:
    after = list(dict.fromkeys(rename.get(name, name) for name in classes))
    for new in (name for name in after if name not in classes):
        if alike := look_alikes([new], [name for name in after if name != new]):
            raise InputError(
                f"{new!r} and {alike[0][1]!r} would be two classes that differ only in case or "
                f"spacing. To merge them, write {alike[0][1]!r}; otherwise choose another name."
            )


def checked(
    classes: Sequence[str],
    retired: Sequence[str],
    remove: str | Iterable[str],
    retire: str | Iterable[str],
    rename: Pairs,
    forget: PathLike | Iterable[PathLike],
    relabel: Pairs,
) -> Corrections:
    """`classes` are those that the run shows, and `retired` those that it has already retired."""
    every = [*classes, *retired]
    removed = list(dict.fromkeys(_known(name, every) for name in listed(remove)))
    retiring = list(dict.fromkeys(_known(name, every) for name in listed(retire)))
    if both := [name for name in retiring if name in removed]:
        raise InputError(f"{some_of(both)} can't be both removed and retired. Choose one.")
    if set(classes) <= {*removed, *retiring}:
        raise InputError(f"Dropping {some_of(classes)} would leave no class. Keep at least one.")
    renamed = {_known(old, every): new for old, new in _one_each(rename, "renamed").items()}
    _check_renaming(renamed, removed, [*retired, *retiring])
    _require_distinct([name for name in every if name not in removed], renamed)
    # A photo may be sent to a class under its old name or its new one.
    former = {new: old for old, new in renamed.items() if new not in classes}
    relabelled = {}
    for path, name in _one_each(relabel, "relabelled").items():
        relabelled[path] = _known(former.get(name, name), classes)
        if relabelled[path] in removed:
            raise InputError(f"{path!r} can't join {name!r}, which is being removed. Choose one.")
    return Corrections(removed, retiring, renamed, listed(forget), relabelled)


def split_at_equals(text: str, flag: str, classes: Sequence[str]) -> tuple[str, str]:
    """OLD=NEW or PATH=CLASS, either side of which may itself hold an equals sign."""
    readings = [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == "="]
    if not readings:
        form = "OLD=NEW" if flag == "rename" else "PATH=CLASS"
        raise InputError(f"--{flag}={text} has no second '='. Write --{flag}={form}.")
    class_side = 0 if flag == "rename" else 1
    fitting = [sides for sides in readings if class_name(sides[class_side]) in classes]
    if len(fitting) > 1:
        raise InputError(f"--{flag}={text} can be read in two ways. Use cil_jax.edit instead.")
    return (fitting or readings)[-class_side]
