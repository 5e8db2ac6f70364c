"""Upgrades what earlier releases stored, as it is read. No file is rewritten.

The rest of the package knows only today's format. The names below are spelled out and not
imported where they are history, which must not follow a later renaming. `docs/formats.md` lists
the formats, and `tests/stored/` has runs in each.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
from etils import epath

from cil_jax._config.defaults import with_defaults
from cil_jax._config.keys import Flat
from cil_jax._data.identity import matching
from cil_jax._errors import InputError
from cil_jax._math.trees import Tree
from cil_jax._methods import is_file
from cil_jax._run.store import loss_ids, ownership
from cil_jax._run.store.record import BASE_ENTRY, PROGRESS, Json
from cil_jax._storage import fileio
from cil_jax._storage.checkpoint import Commit, Entries

# A base that has no digest of its own images is compared by this key of its signature.
SAMPLED_CONTENTS = "contents of the base classes' files"


def upgrade_manifest(stored: Json) -> Json:
    """A config key or a field that was added since has a default that keeps the old behaviour."""
    return stored | {"config": with_defaults(stored["config"])}


def superseded_preset_keys(stored_manifest: Json) -> Flat:
    """A run's values for the keys that shipped configs have changed since it began.

    They stand unless the user gives others, so that the command which began the run resumes it.
    """
    if "data.max_aspect" in stored_manifest["config"]:
        return {}
    config = with_defaults(stored_manifest["config"])
    return {key: config[key] for key in ("data.max_aspect", "data.flip")}


def sampled_contents(classes: list[str], base_labels: list[int], contents: Json) -> Json:
    """What a manifest knows of the base classes' bytes, which before format 3 is nothing."""
    known = [contents.get(classes[label]) for label in base_labels]
    digest = hashlib.sha256(json.dumps(known).encode()).hexdigest()[:12]
    return {SAMPLED_CONTENTS: digest} if all(known) else {}


class _UpgradedEntries(Entries):
    def __init__(self, stored: Entries, new_names: Mapping[str, str]) -> None:
        listed = {new_names.get(name, name): listing for name, listing in stored.listed.items()}
        super().__init__(stored.folder, listed)
        self._stored = stored

    def __getitem__(self, name: str) -> Tree:
        entry = super().__getitem__(name)
        if name == PROGRESS and "momentum" in entry["snapshot"]:  # Format 1 knew only SGD.
            entry["snapshot"]["optimiser"] = entry["snapshot"].pop("momentum")
        return entry

    def checksums(self) -> dict[str, int]:
        """Under the stored names, since a run's id is a digest of them and must never change."""
        return self._stored.checksums()


def _holds_the_base(state: Entries, name: str, method: str) -> bool:
    """In format 1 the base's entry was `base`, a name that a researcher's own may have taken."""
    if name not in state or not is_file(method):
        return name in state
    return isinstance(entry := state[name], dict) and set(entry) == {"params", "stats"}


def _mark_from_results(workdir: epath.Path, record: Json) -> Flat:
    """A commit from before marks is vouched for by the results that were written from it.

    Nothing but their timings ties the two together. An unfinished run has no such witness.
    """
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        found = fileio.read_versioned(workdir / "results.json", 1)
        if found["finished"] and found["timings"] == record["timings"]:
            fields = {"classes": found["classes"], "task_sizes": found["tasks"]}
            return ownership.mark(found["config"], **fields)
    return {}


def upgrade_commit(workdir: epath.Path, manifest: Json, commit: Commit) -> Commit:
    """Returns a commit of the run in `workdir` as today's release would have written it."""
    if commit.format >= 3:
        return commit
    record = dict(commit.record)
    new_names = {"progress": PROGRESS} if commit.format == 1 else {}
    if base := record.get("base"):
        name = base.get("entry", "base")
        if name != BASE_ENTRY and _holds_the_base(commit.state, name, manifest["config"]["method"]):
            new_names[name] = BASE_ENTRY
        known = sampled_contents(manifest["classes"], manifest["tasks"][0], manifest["contents"])
        signature = known | base["signature"]
        signature["loss"] = loss_ids.loss_id(signature["loss"])  # It was a module's path.
        record["base"] = {"signature": signature, "seconds": base["seconds"]}
    return commit._replace(
        record=record,
        state=_UpgradedEntries(commit.state, new_names),
        mark=commit.mark or _mark_from_results(workdir, record),
    )


def verdict_in_results(workdir: epath.Path) -> Json:
    """A run from before `gate.json` has its verdict in the release's figures alone."""
    with suppress(InputError, KeyError):
        release = fileio.read_versioned(workdir / "results.json", 1)["release"]
        flags = [f"--{name}" for name in release["gates"]]
        # A failure that names no flag, such as an untested class, is every gate's.
        shared = [text for text in release["failures"] if not any(f in text for f in flags)]
        return {
            name: {
                "failures": [text for text in release["failures"] if f"--{name}" in text] + shared,
                "on_test_images": release["tested_on"] == "test",
            }
            for name in release["gates"]
        }
    return {}


def images_without_fingerprints(
    state: Mapping[str, Tree], blocks: Iterable[tuple[str, Tree]], known: Mapping[str, np.ndarray]
) -> list[Tree]:
    """Describes the images of tasks from before fingerprints, as far as the run kept a trace.

    Args:
        state: The run's. A probe has a digest of each image's file there.
        blocks: Its entries that hold pixels, by name.
        known: The `fingerprints` and `ids` of the images that later tasks have described.

    Returns:
        Entries like those under `cil_jax/learned/`.
    """
    entries = []
    if "photos" in state and "digests" in (photos := state["photos"]):
        digests = {digest.tobytes() for digest in matching.digests_in(known["fingerprints"])}
        rows = np.array([digest.tobytes() not in digests for digest in photos["digests"]], bool)
        fingerprints = matching.of_digests(photos["digests"][rows])
        entries.append(
            {"fingerprints": fingerprints, "labels": photos["labels"][rows], "trained": True}
        )
    for name, block in blocks:
        rows = ~np.isin(block["ids"], known["ids"])
        held_out = name.startswith(("kept/dev", "kept/test"))
        fingerprints = matching.stacked(list(map(matching.of_pixels, block["pixels"][rows])))
        entries.append(
            {
                "fingerprints": fingerprints,
                "labels": block["labels"][rows],
                "ids": block["ids"][rows],
                "trained": not held_out,
                "held_out": held_out,
                "of_view": True,
            }
        )
    return entries
