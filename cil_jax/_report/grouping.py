"""Reads runs' results, and sorts them into protocols and groups that may be averaged."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any, TypeVar

from etils import epath

from cil_jax._config.defaults import affecting_results, with_defaults
from cil_jax._errors import InputError, some_of
from cil_jax._report.published import view_size
from cil_jax._run.store import results, run_folder, stored_json
from cil_jax._storage import fileio

Results = dict[str, Any]
Item = TypeVar("Item")
_MOST_KEYS_IN_A_NAME = 3
_ORDER_KEYS = ("protocol.order_seed", "protocol.order")
_AVERAGED_OVER = re.compile(r",(protocol\.order_)?seed=-?\d+")  # In the name of a sweep's run.
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Group:
    """Runs that differ only in their seed, or only in that and their class order."""

    name: str
    samples: list[list[Results]]  # What the deviation is over: single runs, or each order's.

    @property
    def runs(self) -> list[Results]:
        return [run for sample in self.samples for run in sample]


@dataclasses.dataclass
class Protocol:
    """Runs on the same images, task sizes and test split. Only these share a table."""

    title: str
    groups: list[Group]

    @property
    def first(self) -> Results:
        return self.groups[0].runs[0]


def default_variant(run: Results) -> Results:
    return next(iter(run["variants"].values()))


def _lineage(path: epath.Path) -> Results:
    """Older results have no ids, and results may have been copied without the rest of a run."""
    found: Results = {"command": ""}
    with suppress(InputError):
        manifest = run_folder.read_manifest(path)
        found |= {"command": manifest.command, "parent": manifest.parent_run}
        found["id"] = run_folder.open_finished(path).identity()
    return found


def _read(given: str) -> Results:
    path = fileio.resolve(given)
    path = path.parent if path.name == "results.json" else path
    if not (path / "results.json").exists():  # Still in its base task.
        manifest = run_folder.read_manifest(path)
        return {"path": path, "method": manifest.settings.method, "variants": {}}
    content = fileio.read_versioned(path / "results.json", results.FORMAT)
    stored_json.require_results(path / "results.json", content)
    return _lineage(path) | content | {"path": path, "config": with_defaults(content["config"])}


def read_all(paths: Sequence[str]) -> list[Results]:
    """Each run once, however often it was named. A wildcard may catch logs; they are left out."""
    strays = [p for p in paths if not p.endswith(".json") and fileio.resolve(p).is_file()]
    if len(strays) == len(paths):
        raise InputError(f"These are files: {some_of(strays)}. Give the folders of runs.")
    if strays:
        _log.warning("Leaving out files that are not runs: %s", some_of(strays))
    runs = (_read(path) for path in paths if path not in strays)
    return _with_files(list({os.path.realpath(run["path"]): run for run in runs}.values()))


def _with_files(runs: list[Results]) -> list[Results]:
    """Tells method files apart by their code. Format 1 has only a digest of their bytes."""
    versions = [run.get("versions", {}) for run in runs]
    code = {one["method"]: one["method_code"] for one in versions if "method_code" in one}
    files = [one.get("method") for one in versions]
    return [run | {"file": code.get(file, file)} for run, file in zip(runs, files)]


def _settings(run: Results) -> dict[str, Any]:
    keys = affecting_results(run["config"])
    if file := run.get("file"):
        keys["file"] = file
    return {key: value for key, value in keys.items() if key not in ("seed", *_ORDER_KEYS)}


def _split_by(items: Sequence[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    parts: dict[str, list[Item]] = {}
    for item in items:
        parts.setdefault(json.dumps(key(item), sort_keys=True), []).append(item)
    return list(parts.values())


def _one_for_each_seed(runs: Sequence[Results]) -> list[list[Results]]:
    """A copy or a repeat is no further evidence, and would shrink the deviation."""
    by_seed = _split_by(runs, lambda run: run["config"]["seed"])
    for first, *repeats in by_seed:
        for run in repeats:
            _log.warning("Leaving out '%s', which repeats '%s'", run["path"], first["path"])
    return [same[:1] for same in by_seed]


def _telling_settings(run: Results, rivals: Sequence[Results]) -> list[str]:
    """Those that tell this run from others of the same method."""
    mine = _settings(run)
    same_method = [rival for rival in rivals if rival["method"] == run["method"]]
    others = [_settings(same[0]) for same in _split_by(same_method, _settings)]
    sharers = {key: sum(one.get(key, v) == v for one in others) for key, v in mine.items()}
    apart = [key for key in mine if sharers[key] < len(others)]
    # A method's own choice among names, such as its combiner, speaks for itself.
    choices = [k for k in apart if isinstance(mine[k], str) and k.startswith(f"{run['method']}.")]
    if len(apart) > _MOST_KEYS_IN_A_NAME:  # What most of them have then goes without saying.
        apart = [key for key in apart if key in choices or 2 * sharers[key] <= len(others)]
    if len(apart) > _MOST_KEYS_IN_A_NAME:
        return [f"as in {_AVERAGED_OVER.sub('', run['path'].name)}"]
    return [mine[key] if key in choices else f"{key}={mine[key]}" for key in apart]


def _caveats(run: Results, rivals: Sequence[Results]) -> list[str]:
    if not run["finished"]:
        return [f"UNFINISHED: {len(default_variant(run)['steps'])} of {len(run['tasks'])} steps"]
    tested = [rival["test_split"] for rival in rivals if rival["finished"]]
    alike = tested.count(run["test_split"]) == len(tested)
    return [] if alike else [f"{run['test_split']['images']:,} test images"]


def _group(samples: list[list[Results]], rivals: Sequence[Results], caveats: list[str]) -> Group:
    run = samples[0][0]
    name = PurePath(run["method"]).stem
    told = _telling_settings(run, rivals) + caveats
    return Group(f"{name} ({', '.join(told)})" if told else name, samples)


def _title(run: Results, orders: int) -> str:
    config = run["config"]
    base, *later = run["tasks"]
    even = len(later) > 1 and len(set(later)) == 1
    tasks = " + ".join([str(base), *([f"{len(later)}×{later[0]}"] if even else map(str, later))])
    name = PurePath(config["data.path"]).name or config["data.name"]
    seed = config["protocol.order_seed"]
    order = "given" if config["protocol.order"] else "by name" if seed < 0 else f"seed {seed}"
    order = f"mean over {orders} class orders" if orders > 1 else f"class order {order}"
    return f"{name}, {tasks} classes at {view_size(config)} px, {order}"


def _protocol(groups: list[Group], earlier: Sequence[Protocol], orders: int = 1) -> Protocol:
    """With names that no other group or protocol has."""
    names = [group.name for group in groups]
    for group in groups:
        if names.count(group.name) > 1:
            group.name += f" [{group.runs[0]['path']}]"
    run = groups[0].runs[0]
    title = _title(run, orders)
    if any(other.title == title for other in earlier):
        title += f", on other images (as in {run['path'].name})"
    return Protocol(title, groups)


def _but_for_order(run: Results) -> object:
    return run["tasks"], run["data"], view_size(run["config"])


def protocols_of(runs: Sequence[Results]) -> list[Protocol]:
    def alike(run: Results) -> object:
        return _settings(run), run["test_split"], run["finished"] or str(run["path"])

    found: list[Protocol] = []
    started = [run for run in runs if run["variants"]]
    for together in _split_by(started, lambda run: (_but_for_order(run), run["classes"])):
        groups = [
            _group(_one_for_each_seed(same), together, _caveats(same[0], together))
            for same in _split_by(together, alike)
        ]
        found.append(_protocol(groups, found))
    return found


def _comparable(protocol: Protocol) -> list[Group]:
    """Its finished groups, less those that were scored on fewer images than another."""
    finished = [group for group in protocol.groups if group.runs[0]["finished"]]
    splits = [group.runs[0]["test_split"] for group in finished]
    fullest = max(splits, key=lambda split: split["images"], default=None)
    return [group for group, split in zip(finished, splits) if split == fullest]


def over_class_orders(protocols: Sequence[Protocol]) -> list[Protocol]:
    """Joins protocols that differ only in class order. Each order is one sample of a group."""
    found: list[Protocol] = []
    # A run that began from another has that one's order, and no digest of the earlier images.
    whole = [one for one in protocols if not one.first["data"].get("first_task")]
    for alike in _split_by(whole, lambda one: _but_for_order(one.first)):
        orders = _split_by(alike, lambda one: [one.first["config"][key] for key in _ORDER_KEYS])
        comparable = list(filter(None, (_comparable(same[0]) for same in orders)))
        samples = [group.runs for groups in comparable for group in groups]
        kinds = [same for same in _split_by(samples, lambda s: _settings(s[0])) if len(same) > 1]
        rivals = [same[0][0] for same in kinds]
        count = len(comparable)
        groups = [
            _group(same, rivals, [f"{len(same)} of {count} orders"] if len(same) < count else [])
            for same in kinds
        ]
        if groups:
            found.append(_protocol(groups, found, count))
    return found
