"""Nothing that was stored earlier stands in for data that has changed, or replaces a user's own."""

import dataclasses
import os
import shutil

import numpy as np
import pytest
import support
from etils import epath
from pictures import write
from PIL import Image

import cil_jax
from cil_jax import InputError
from cil_jax._data.identity import file_checksums
from cil_jax._data.sources.opening import open_data
from cil_jax._run import base_reuse, dry_run
from cil_jax._run.operations import training
from cil_jax._run.task_sequence import TaskSequence

ONE_TASK = {"protocol__max_tasks": 1}


def write_bitmaps(root):
    """Every file has the same size, whatever it shows."""
    rng = np.random.default_rng(0)
    for name, colour in support.COLOURS.items():
        for split, count in (("train", 11), ("test", 6)):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.normal(colour, 20, (12, 12, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.bmp")
    return root


def repaint(path):
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path)


def planned(data):
    return training.plan(training.resolve_config(support.keys_of(data, "finetune", **ONE_TASK)))


def signature(data):
    return dry_run.base_signature(TaskSequence(*planned(data)))


@pytest.fixture(scope="module")
def base_source(tmp_path_factory):
    root = tmp_path_factory.mktemp("lender")
    support.train(write_bitmaps(root / "data"), root / "run", "finetune", **ONE_TASK)
    return root


def test_a_base_follows_its_images_to_another_path_but_not_to_other_pixels(base_source, tmp_path):
    moved = shutil.copytree(base_source / "data", tmp_path / "moved")
    base_classes = planned(moved)[0].classes
    later = next(name for name in support.COLOURS if name not in base_classes)
    repaint(moved / f"train/{later}/0.bmp")
    keys = ONE_TASK | {"run__base_from": base_source / "run"}
    results = support.train(moved, tmp_path / "same", "finetune", **keys)
    assert results["timings"]["task 0 train"]["borrowed"]
    repaint(moved / f"train/{base_classes[2]}/7.bmp")
    with pytest.raises(InputError, match="contents of the base's images"):
        support.train(moved, tmp_path / "other", "finetune", **keys)


def test_a_base_stored_without_its_own_digest_is_compared_by_its_runs(base_source, tmp_path):
    stored = base_reuse.stored_base(epath.Path(base_source / "run"))[1].signature
    del stored["contents of the base's images"]
    moved = shutil.copytree(base_source / "data", tmp_path / "moved")
    assert not base_reuse.mismatch(stored, signature(moved))
    repaint(moved / f"train/{planned(moved)[0].classes[0]}/0.bmp")
    assert "contents of the base classes' files" in base_reuse.mismatch(stored, signature(moved))


def test_a_large_base_is_read_within_a_budget(base_source, monkeypatch):
    catalog = open_data(base_source / "data")
    read = []
    counting = dataclasses.replace(catalog, read=lambda row: read.append(row) or catalog.read(row))
    rows = np.arange(len(catalog.names))
    monkeypatch.setattr(
        file_checksums, "_ONE_BASE", file_checksums._Budget(99, 10 * int(catalog.sizes[0]))
    )
    assert file_checksums.digest_of_base(counting, rows) == file_checksums.digest_of_base(
        catalog, rows[::-1]
    )
    assert len(read) == 10


def test_a_file_is_found_though_its_folders_time_is_set_back(tmp_path):
    for folder in "ab":
        first = write(tmp_path, f"{folder}/0.png") / f"{folder}/0.png"
        for index in range(1, 10_001):
            os.link(first, first.with_name(f"{index}.png"))
    assert len(open_data(tmp_path).names) == 20_002
    times = (tmp_path / "a").stat()
    write(tmp_path, "a/new.png")
    os.utime(tmp_path / "a", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "a/new.png" in open_data(tmp_path).names


def test_a_mistyped_path_is_refused_and_leaves_a_finished_run_as_it_was(base_source, tmp_path):
    run = shutil.copytree(base_source / "run", tmp_path / "run")
    moved = shutil.copytree(base_source / "data", tmp_path / "moved")
    results = cil_jax.train(support.config_of(moved, "finetune", **ONE_TASK), run)
    before = support.snapshot(run)
    with pytest.raises(InputError, match="'.*movde' doesn't exist"):
        cil_jax.train(support.config_of(tmp_path / "movde", "finetune", **ONE_TASK), run)
    assert support.snapshot(run) == before
    shutil.rmtree(moved)
    assert cil_jax.train(support.config_of(moved, "finetune", **ONE_TASK), run) == results


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_raising_max_tasks_goes_on_to_the_result_of_one_whole_run(data, finished, tmp_path):
    support.train(data, tmp_path, protocol__max_tasks=2, run__base_from=finished("fusion"))
    with pytest.raises(InputError, match="protocol.max_tasks: was 2, now 1"):
        support.train(data, tmp_path, **ONE_TASK)
    with support.crashing_inside_each_stage(crashed := []):
        support.train(data, tmp_path, protocol__max_tasks=3, run__checkpoint_steps=1)
    assert crashed[0][0] == 2 and not support.results(tmp_path)["finished"]
    with pytest.raises(InputError, match="Finish it with protocol.max_tasks=3"):
        support.train(data, tmp_path)
    support.train(data, tmp_path, protocol__max_tasks=3)
    assert (
        support.train(data, tmp_path)["variants"] == support.results(finished("fusion"))["variants"]
    )
    support.assert_close(support.state(tmp_path), support.state(finished("fusion")))


@pytest.mark.slow
@pytest.mark.skipif("model.precision" in support.TINY, reason="It was trained on a CPU")
def test_a_run_in_format_1_goes_further_too(tmp_path):
    archive = support.ROOT / "tests/stored/format1_in_use.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    before = support.results(tmp_path / "fusion")["variants"]["best_all"]["steps"]
    steps = support.train(tmp_path / "data", tmp_path / "fusion")["variants"]["best_all"]["steps"]
    assert steps[:-1] == before and len(cil_jax.load(tmp_path / "fusion").classes) == 8
