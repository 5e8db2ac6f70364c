"""Files that the `datasets` library wrote give what that library itself loads from them."""

import json
import pickle
import shutil
import tarfile

import pytest
import support
from pictures import listed

from cil_jax import InputError
from cil_jax._data.images.decoding import decode
from cil_jax._data.sources.opening import open_data
from cil_jax._storage import fileio

SETS = ["hub", "cifar", "saved", "secret", "paths", "folders", "csv", "jsonl", "parquet", "nested"]
FIRST_SHARD = "data/train-00000-of-00002.parquet"


@pytest.fixture
def sets(tmp_path, monkeypatch):
    monkeypatch.setenv("CIL_JAX_CACHE", str(tmp_path / "cache"))
    with tarfile.open(support.ROOT / "tests/stored/datasets/sets.tar.xz") as archive:
        archive.extractall(tmp_path / "sets", filter="data")
    return tmp_path / "sets"


def loaded(path):
    found = open_data(path)
    read = pickle.loads(pickle.dumps(found.read))  # As a worker process gets it.
    assert found.sizes.tolist() == [len(read(row)) for row in range(len(found.names))]
    return sorted(
        [split.replace("val", "validation"), label, int(decode(read(row))[0, 0, 0])]
        for row, (label, split) in enumerate(listed(found).values())
    )


def recorded(sets, name):
    return json.loads((sets / "loaded.json").read_text())["sets"][name]


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_the_librarys_own_splits_classes_and_pixels(name, sets):
    assert loaded(sets / name) == recorded(sets, name)


@pytest.mark.parametrize(
    "part", ["saved/train", "hub/data/train-*.parquet", "secret/train.parquet"]
)
def test_one_split_reads_alone(part, sets):
    assert loaded(sets / part) == [row for row in recorded(sets, "hub") if row[0] == "train"]


def test_a_replaced_file_is_unpacked_again_and_leaves_no_stale_copy(sets):
    path = sets / "secret/train.parquet"
    before = loaded(path)
    shutil.copy(sets / "cifar/cifar100/test-00000-of-00001.parquet", path)
    assert [row[2] for row in loaded(path)] == [110, 120, 100] != [row[2] for row in before]
    assert len(list(fileio.cache_folder("parquet").iterdir())) == 1


def test_what_could_be_misread_is_refused_with_its_cause(sets):
    with pytest.raises(InputError, match="gives no image a label"):
        open_data(sets / "secret/test.parquet")
    shutil.copytree(sets / "cifar/cifar100", sets / "cifar/small")
    with pytest.raises(InputError, match="several versions of its data, in 'cifar100' and 'small'"):
        open_data(sets / "cifar")
    shutil.copy(sets / "hub" / FIRST_SHARD, sets / "secret/extra.parquet")
    with pytest.raises(InputError, match="split of 'extra.parquet' is unclear"):
        open_data(sets / "secret")
    shutil.rmtree(sets / "csv")
    with pytest.raises(InputError, match="only the path of '../csv/train/10.png'"):
        open_data(sets / "paths")
    whole = (sets / "hub" / FIRST_SHARD).read_bytes()
    for content in (whole[:-20], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        (sets / "hub" / FIRST_SHARD).write_bytes(content)
        with pytest.raises(InputError, match="train-00000.* is not a whole file.*git lfs pull"):
            open_data(sets / "hub")
