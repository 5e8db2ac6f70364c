"""Reads runs' results, and sorts them into protocols and groups that may be averaged."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from cil_jax._config.defaults import affecting_results, with_defaults
from cil_jax._errors import InputError, some_of
from cil_jax._report.published import view_size
from cil_jax._run import folder, results
from cil_jax._storage import fileio

Results = dict[str, Any]
_MOST_KEYS_IN_A_NAME = 3
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Group:
    """Runs that differ only in their seed."""

    name: str
    runs: list[Results]


@dataclasses.dataclass
class Protocol:
    """Runs on the same images, task sizes and test split. Only these share a table."""

    title: str
    groups: list[Group]


def _read(given: str) -> Results:
    path = fileio.resolve(given)
    path = path.parent if path.name == "results.json" else path
    if not (path / "results.json").exists():  # Still in its base task.
        manifest = folder.read_manifest(path)
        return {"path": path, "method": manifest.settings.method, "variants": {}}
    content = fileio.read_versioned(path / "results.json", results.FORMAT)
    needed = {"method", "variants", "tasks", "config", "data", "test_split", "finished"}
    if missing := needed - content.keys():
        raise InputError(f"'{path}/results.json' lacks {min(missing)!r}. Give a cil-jax run.")
    return content | {"path": path, "config": with_defaults(content["config"])}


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
    return {key: value for key, value in keys.items() if key != "seed"}


def _split_by(runs: Sequence[Results], key: Any) -> list[list[Results]]:
    parts: dict[str, list[Results]] = {}
    for run in runs:
        parts.setdefault(json.dumps(key(run), sort_keys=True), []).append(run)
    return list(parts.values())


def _one_for_each_seed(runs: Sequence[Results]) -> list[Results]:
    """A copy or a repeat is no further evidence, and would shrink the deviation."""
    by_seed = _split_by(runs, lambda run: run["config"]["seed"])
    for first, *repeats in by_seed:
        for run in repeats:
            _log.warning("Leaving out '%s', which repeats '%s'", run["path"], first["path"])
    return [same[0] for same in by_seed]


def _told(method: str, key: str, value: object) -> str:
    """A method's own choice among names, such as its combiner, speaks for itself."""
    return value if isinstance(value, str) and key.startswith(f"{method}.") else f"{key}={value}"


def _name(run: Results, rivals: Sequence[Results]) -> str:
    """The method, with the settings that tell this group from others of the same method."""
    mine = _settings(run)
    name = PurePath(run["method"]).stem
    others = [_settings(rival) for rival in rivals if rival["method"] == run["method"]]
    apart = [key for key in mine if any(other.get(key, mine[key]) != mine[key] for other in others)]
    told = [_told(name, key, mine[key]) for key in apart]
    if len(told) > _MOST_KEYS_IN_A_NAME:
        told = [f"as in {run['path'].name}"]
    steps = len(next(iter(run["variants"].values()))["steps"])
    tested = [rival["test_split"] for rival in rivals if rival["finished"]]
    if run["finished"] and tested.count(run["test_split"]) < len(tested):
        told.append(f"{run['test_split']['images']:,} test images")
    told += [] if run["finished"] else [f"UNFINISHED: {steps} of {len(run['tasks'])} steps"]
    return f"{name} ({', '.join(told)})" if told else name


def _title(runs: Sequence[Results]) -> str:
    run = runs[0]
    config = run["config"]
    base, *later = run["tasks"]
    even = len(later) > 1 and len(set(later)) == 1
    tasks = " + ".join([str(base), *([f"{len(later)}×{later[0]}"] if even else map(str, later))])
    name = PurePath(config["data.path"]).name or config["data.name"]
    seed = config["protocol.order_seed"]
    order = "given" if config["protocol.order"] else "by name" if seed < 0 else f"seed {seed}"
    return f"{name}, {tasks} classes at {view_size(config)} px, class order {order}"


def protocols_of(runs: Sequence[Results]) -> list[Protocol]:
    def protocol(run: Results) -> Any:
        return run["tasks"], run["classes"], run["data"], view_size(run["config"])

    def group(run: Results) -> Any:
        return _settings(run), run["test_split"], run["finished"] or str(run["path"])

    found: list[Protocol] = []
    for together in _split_by([run for run in runs if run["variants"]], protocol):
        groups = [
            Group(_name(same[0], together), _one_for_each_seed(same))
            for same in _split_by(together, group)
        ]
        for one in groups:
            if sum(other.name == one.name for other in groups) > 1:
                one.name += f" [{one.runs[0]['path']}]"
        title = _title(together)
        if any(other.title == title for other in found):
            title += f", on other images (as in {together[0]['path'].name})"
        found.append(Protocol(title, groups))
    return found
