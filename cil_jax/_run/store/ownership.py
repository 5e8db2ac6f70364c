"""Ties a run's commits to its `run.json`, since either can be edited, or copied over another's."""

import hashlib
import json
import math

import numpy as np

from cil_jax._config.defaults import affecting_results, bounds_of
from cil_jax._config.keys import Flat
from cil_jax._methods import is_file
from cil_jax._run.store.record import Json
from cil_jax._storage import private_paths
from cil_jax._storage.checkpoint import Commit

MAX_TASKS = "protocol.max_tasks"


def mark(config: Flat, **fields: object) -> Flat:
    """The keys that matter, and a digest of each field. A method's file may move."""
    method = "a file" if is_file(config["method"]) else config["method"]
    texts = {name: json.dumps(value, sort_keys=True).encode() for name, value in fields.items()}
    digests = {name: hashlib.sha256(text).hexdigest()[:12] for name, text in texts.items()}
    keys = private_paths.hidden(affecting_results(config))
    return json.loads(json.dumps(keys | {"method": method} | digests))


def _mark_of(manifest: Json) -> Flat:
    fields = {name: value for name, value in manifest.items() if name != "format"}
    seen = np.maximum.accumulate([max(labels) + 1 for labels in manifest["tasks"]])
    return mark(**fields, task_sizes=np.diff(seen, prepend=0).tolist())


class ManifestOwner:
    """Owns the commits of the run that a manifest describes."""

    def __init__(self, manifest: Json) -> None:
        self._manifest = manifest
        self.mark = _mark_of(manifest)

    def _mark_when_limited_to(self, max_tasks: object) -> Flat:
        """A run whose `protocol.max_tasks` was raised still owns the commits from before."""
        config = self._manifest["config"]
        if not isinstance(max_tasks, int) or not 0 < max_tasks < (config[MAX_TASKS] or math.inf):
            return self.mark
        tasks = self._manifest["tasks"][:max_tasks]
        classes = self._manifest["classes"][: max(map(max, tasks)) + 1]
        earlier = {"config": config | {MAX_TASKS: max_tasks}, "tasks": tasks, "classes": classes}
        return _mark_of(self._manifest | earlier)

    def disagreements(self, commit: Commit) -> list[str] | None:
        """What the manifest and the commit differ in; None if nothing tells whose the commit is."""
        theirs = private_paths.hidden(commit.mark)
        if not theirs:
            return None
        ours = self._mark_when_limited_to(theirs.get(MAX_TASKS))
        fixed = (theirs.keys() & ours.keys()) - bounds_of(ours).keys()
        return sorted(key for key in fixed if theirs[key] != ours[key])
