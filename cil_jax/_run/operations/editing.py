"""`edit`: a new run with classes or photos corrected. Its parent stays untouched."""

import copy
import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from cil_jax._config.schema import options_of
from cil_jax._data import memory
from cil_jax._engine.method import PHOTOS, Change, Method
from cil_jax._engine.task import Updates
from cil_jax._errors import InputError, some_of
from cil_jax._math.trees import Tree
from cil_jax._run import base_reuse, evaluation, runner
from cil_jax._run.operations import deriving
from cil_jax._run.operations.edit_request import Corrections
from cil_jax._run.operations.edited_images import Moves, moves_for
from cil_jax._run.store import learned_images, stored_images
from cil_jax._run.store.learned_images import FORGOTTEN
from cil_jax._run.store.record import BASE_ENTRY, Json, Record
from cil_jax._run.store.run_folder import FinishedRun, Manifest
from cil_jax._run.task_data import KEPT, TaskData
from cil_jax._run.task_sequence import EVALUATE
from cil_jax._storage import fileio

_log = logging.getLogger(__name__)


class _Edited(NamedTuple):
    manifest: Manifest
    record: Record
    state: Updates


def _regrouped(manifest: Manifest, corrections: Corrections) -> dict[str, list[int]]:
    """The labels of each class that remains, or is retired.

    The classes are in the order of their first labels. A merged one stands where its target did.
    """
    every = dict(zip(manifest.shown, manifest.groups)) | manifest.retired
    before = dict(sorted(every.items(), key=lambda pair: pair[1][0]))
    merged = {old for old, new in corrections.rename.items() if new in before}
    after: dict[str, list[int]] = {}
    for name in sorted(before, key=merged.__contains__):
        if name not in corrections.remove:
            after.setdefault(corrections.rename.get(name, name), []).extend(before[name])
    return after


def _rows_of(entry: Mapping[str, np.ndarray], kept: np.ndarray) -> dict[str, np.ndarray]:
    """Arrays that have no row for each photo stay whole."""
    return {key: x[kept] if np.shape(x)[:1] == kept.shape else x for key, x in entry.items()}


def _relearned(
    parent: FinishedRun,
    method: Method,
    groups: Mapping[str, list[int]],
    retired: Collection[str],
    moves: Moves,
) -> _Edited:
    """Corrects the photos' labels, and leaves the last task to be learned from them again."""
    old = parent.manifest
    photos = parent.state[PHOTOS]
    labels = moves.labels_by_digest(photos["digests"], photos["labels"])
    if emptied := [name for name, group in groups.items() if not np.isin(group, labels).any()]:
        if groups.keys() <= {*emptied, *retired}:
            raise InputError("That would leave no photo, and so no class. Keep at least one.")
        _log.warning("These classes have no photo left, and are removed: %s", some_of(emptied))
    groups = {name: group for name, group in groups.items() if name not in emptied}
    renumbered = np.full(len(old.classes) + 1, FORGOTTEN, np.int32)  # FORGOTTEN reads the last.
    for label, group in enumerate(groups.values()):
        renumbered[group] = label
    labels = renumbered[labels]
    firsts = {group[0] for group in groups.values()}
    tasks = [[int(renumbered[i]) for i in task if i in firsts] for task in old.tasks]
    tasks = [task for task in tasks if task]
    change = Change(
        command="edit",
        keys=(),
        options=options_of(method, old.config),
        has_images=False,
        shrinks_memory=False,
    )
    state = deriving.state_without(
        parent, [*method.stale(change), *learned_images.entry_names(parent.state)]
    )
    state[PHOTOS] = _rows_of(photos | {"labels": labels}, labels != FORGOTTEN)
    state |= moves.remaining(renumbered, weights_remember=False).as_entries(len(tasks))
    steps = [evaluation.unmeasured(method, tasks[:count]) for count in range(1, len(tasks))]
    shown = [[label] for label, name in enumerate(groups) if name not in retired]
    outputs = shown if len(shown) < len(groups) else []
    manifest = dataclasses.replace(old, classes=list(groups), tasks=tasks, outputs=outputs)
    return _Edited(manifest, Record(task=len(tasks) - 1, steps=steps), state)


def _corrected_blocks(
    parent: FinishedRun, shown: list[int], retired: list[int], moves: Moves
) -> dict[str, Tree]:
    """A photo that changes its class joins the block of that class's latest task.

    A retired label keeps its exemplars, so that later tasks don't forget it, but is tested no more.
    """
    tasks = parent.manifest.tasks
    latest_task = {label: index for index, labels in enumerate(tasks) for label in labels}
    parts: dict[str, list[Tree]] = {}
    # Photos that stay come first, since a block is in order of merit.
    for arriving in (False, True):
        for name, block in stored_images.blocks(parent):
            labels = moves.labels_by_id(block["ids"], block["labels"])
            moved = labels != block["labels"]
            homes = np.where(moved, [latest_task.get(i, 0) for i in labels], block["tasks"])
            corrected = block | {"labels": labels, "tasks": homes.astype(block["tasks"].dtype)}
            wanted = shown if name.startswith(tuple(KEPT.values())) else shown + retired
            taken = np.isin(labels, wanted) & (moved == arriving)
            for home in np.unique(homes[taken]):
                entry = f"{name.rpartition('/')[0]}/{home}"
                parts.setdefault(entry, []).append(_rows_of(corrected, taken & (homes == home)))
    blocks = {
        entry: {key: np.concatenate([part[key] for part in joined]) for key in joined[0]}
        for entry, joined in parts.items()
    }
    return _within_quotas(parent, blocks, moves.labels[moves.labels != moves.images.labels])


def _within_quotas(
    parent: FinishedRun, blocks: Mapping[str, Tree], grown: np.ndarray
) -> dict[str, Tree]:
    """Cuts the classes that have `grown` down to what `memory.*` allows on each shelf."""
    limits = parent.manifest.settings.memory
    cut = {}
    for shelf in sorted({name.rpartition("/")[0] for name in blocks}):
        names = [f"{shelf}/{task}" for task in range(len(parent.manifest.tasks))]
        names = [name for name in names if name in blocks]
        labels = np.concatenate([blocks[name]["labels"] for name in names])
        places = np.repeat(range(len(names)), [len(blocks[name]["labels"]) for name in names])
        is_held_out = shelf in KEPT.values()
        each = limits.held_out if is_held_out else limits.quota(len(parent.manifest.classes))
        stays = memory.within_quota(labels, places, each) | ~np.isin(labels, grown)
        for place, name in enumerate(names):
            if (rows := stays[places == place]).any():
                cut[name] = _rows_of(blocks[name], rows)
    return cut


def _remapped(
    parent: FinishedRun, groups: Mapping[str, list[int]], retired: Collection[str], moves: Moves
) -> _Edited:
    """Keeps the weights and their labels, and changes what is shown and what is stored."""
    old = parent.manifest
    name_of = {label: name for name, group in groups.items() for label in group}
    replaced = [BASE_ENTRY, *learned_images.entry_names(parent.state)]
    state = deriving.state_without(parent, replaced)
    before = {name: state.pop(name) for name, _ in stored_images.blocks(parent)}
    hidden = [label for label, name in name_of.items() if name in retired]
    after = _corrected_blocks(parent, sorted(name_of.keys() - hidden), hidden, moves)
    held, kept = ({i for b in each.values() for i in b["ids"].tolist()} for each in (before, after))
    same = np.array([i if i in name_of else FORGOTTEN for i in range(len(old.classes) + 1)])
    images = moves.remaining(same, weights_remember=True)
    images = images[images.trained | ~np.isin(images.labels, hidden)]
    gone = set(moves.images.ids.tolist()) - set(images.ids.tolist())
    dropped = list(held - kept | gone)
    for name, entry in state.items():  # Such as the features of a stored photo.
        if isinstance(entry, dict) and "ids" in entry:
            state[name] = _rows_of(entry, ~np.isin(entry["ids"], dropped))
    classes = [name_of.get(label, "") for label in range(len(old.classes))]
    outputs = [group for name, group in groups.items() if name not in retired]
    manifest = dataclasses.replace(old, classes=classes, outputs=outputs)
    record = copy.deepcopy(parent.record)
    last = len(old.tasks) - 1
    record = dataclasses.replace(
        record, task=last, stage=EVALUATE, steps=record.steps[:last], base=None, broken_files={}
    )
    return _Edited(manifest, record, state | after | images.as_entries(len(old.tasks)))


def _serving(parent: FinishedRun, edited: Manifest, chosen: Json) -> Json:
    serving = parent.manifest.serving | chosen
    if "balance" in serving and edited.tasks != parent.manifest.tasks and "balance" not in chosen:
        _log.warning("The saved balance was for other classes, and is dropped")
        return deriving.without_balance(serving)
    if "balance" in serving and (serving["balance"] or serving["new_since"] != 1):
        edited.first_new_label(serving["new_since"])
    return serving


def edit(
    parent: FinishedRun,
    method: Method,
    workdir: fileio.PathLike,
    corrections: Corrections,
    serving: Json,
) -> Json:
    """Returns the new run's results. `serving` has the settings to save with it."""
    if not (corrections or serving):
        raise InputError(
            "There is nothing to edit. Give --remove, --retire, --rename, --forget, --relabel, "
            "--balance or --threshold."
        )
    path = deriving.apart_from(parent, workdir)
    groups = _regrouped(parent.manifest, corrections)
    moves = moves_for(parent, method, corrections)
    retired = {*parent.manifest.retired, *corrections.retire}
    if method.relearns:
        edited = _relearned(parent, method, groups, retired, moves)
    else:
        edited = _remapped(parent, groups, retired, moves)
    remaining = [
        [entry["labels"], entry.get("digests", entry.get("ids"))]
        for name, entry in sorted(edited.state.items())
        if name == PHOTOS or stored_images.is_block(entry)
    ]
    # Without fingerprints the digest stays as it was, so a stored edit is found when repeated.
    if learned_images.entry_names(parent.state):
        remaining.append([moves.labels])
    manifest = dataclasses.replace(
        edited.manifest,
        command="edit",
        config=deriving.inherit_config(parent, {})[0],
        data={},
        contents={},
        first_readable=len(edited.manifest.tasks),
        serving=_serving(parent, edited.manifest, serving),
        photos=base_reuse.digest(remaining),
        **deriving.lineage(parent),
    )
    results = runner.execute(
        path, manifest, TaskData(manifest, None), lambda: (edited.record, edited.state)
    )
    _say_what_remains(parent, method, corrections)
    return results


def _say_what_remains(parent: FinishedRun, method: Method, corrections: Corrections) -> None:
    if corrections.forget:
        _log.warning(
            "The parent, '%s', still has the forgotten photos, as may the runs before it. Delete "
            "those runs to be rid of them.",
            parent.path,
        )
    if (corrections.forget or corrections.relabel) and not method.relearns:
        _log.warning(
            "Only the stored copies were changed: the weights have still seen these photos, under "
            "their old labels. To undo that, train again."
        )
