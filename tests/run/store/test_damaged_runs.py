"""Runs whose files were edited, damaged or mixed up, and values that no key can take."""

import copy
import json
import os
import random
import shutil

import pytest
import support
from etils import epath

from cil_jax import InputError
from cil_jax._config.defaults import fixed_on_resuming, with_defaults
from cil_jax._report import comparison
from cil_jax._run.operations import deriving
from cil_jax._run.store import run_folder

pytestmark = pytest.mark.xdist_group("fusion")
COUNT = int(os.environ.get("CIL_JAX_FUZZ", 120))  # Of each file's mutations.
ODD = [None, True, -1, 0, 3, 0.5, 10**20, 10**400, float("inf"), float("nan"), "", "x", "\0"]
ODD += [[], [[]], [-1], ["x"], [None], {}, {"x": 1}]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def mutations(original, count, seed):
    """A JSON file with a byte changed, its end cut off, or one value replaced or removed."""
    rng = random.Random(seed)
    content = json.loads(original)
    by_depth = {}
    for path in places(content):
        by_depth.setdefault(len(path), []).append(path)
    yield from (b"", b"[]", b"null", b"[" * 100_000, b"\xff" + original)
    for _ in range(count):
        at = rng.randrange(len(original))
        path = rng.choice(by_depth[rng.randrange(1, len(by_depth))])
        changed = holder = copy.deepcopy(content)
        for key in path[:-1]:
            holder = holder[key]
        if rng.random() < 0.2:
            del holder[path[-1]]
        else:
            holder[path[-1]] = rng.choice(ODD)
        flipped = original[:at] + bytes([original[at] ^ 1 << rng.randrange(8)]) + original[at + 1 :]
        yield rng.choices([json.dumps(changed).encode(), flipped, original[:at]], [15, 4, 1])[0]


def meaning(run):
    opened = run_folder.open_finished(run)
    manifest = opened.manifest
    config = fixed_on_resuming({key: manifest.config[key] for key in with_defaults({})})
    return manifest.classes, manifest.tasks, config, opened.record, opened.state.checksums()


@pytest.fixture(params=[pytest.param("today", marks=pytest.mark.slow), "unmarked"])
def run(request, finished, tmp_path):
    """A run of today, or one from before commits had their run's mark."""
    if request.param == "today":
        return shutil.copytree(finished("fusion"), tmp_path / "today")
    shutil.unpack_archive(support.ROOT / "tests/stored/format1.tar.xz", tmp_path, filter="data")
    return tmp_path / "fusion"


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["run.json", "checkpoints/*.json"])
def test_a_fuzzed_run_is_refused_or_means_the_same(pattern, run):
    file = max(run.glob(pattern))
    expected = meaning(run)
    refused = 0
    for content in mutations(file.read_bytes(), COUNT, seed=run.name):
        file.write_bytes(content)
        try:
            assert meaning(run) == expected, content
        except InputError as error:
            assert str(run) in str(error)
            refused += 1
    assert refused > COUNT // 2


@pytest.mark.slow
def test_fuzzed_results_are_refused_or_reported(run, tmp_path):
    file = run / "results.json"
    refused = 0
    for content in mutations(file.read_bytes(), COUNT // 4, seed=run.name):
        file.write_bytes(content)
        try:
            assert "Acc_all" in comparison.write([str(run)], epath.Path(tmp_path / "out"))
        except InputError as error:
            assert str(file) in str(error)
            refused += 1
    assert refused > COUNT // 20


def test_a_manifest_that_doesnt_match_its_checkpoints_is_named(run, data, cli):
    file = run / "run.json"
    manifest = json.loads(file.read_text())
    manifest["config"]["model.width"] = 8
    manifest["classes"].reverse()
    file.write_text(json.dumps(manifest))
    refusal = cli("predict", run, data / "test/c0", status=2).err
    assert "doesn't match its checkpoints: they differ in 'classes', 'model.width'" in refusal


@pytest.mark.slow
def test_a_run_copied_over_another_is_the_one_that_opens(run, tmp_path):
    parent = run
    refit = tmp_path / "refit"
    deriving.refit(parent, refit, {})
    for number, commit in enumerate(sorted(parent.glob("checkpoints/*.json")), 101):
        commit.rename(commit.with_name(f"{number:06d}.json"))  # As after a longer training.
    for under, over in ((parent, refit), (refit, parent)):
        mixed = shutil.copytree(under, tmp_path / f"over_{under.name}")
        shutil.copytree(over, mixed, dirs_exist_ok=True)
        assert meaning(mixed) == meaning(over)
