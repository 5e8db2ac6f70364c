"""`pack` on failing disks, on changed files and in buckets."""

import json
import os
import shutil

import fsspec
import numpy as np
import pytest
import support
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from pictures import encoded, listed, smooth_picture, write

from cil_jax._data.identity import file_checksums
from cil_jax._data.images import cropping
from cil_jax._data.images.decoding import decode
from cil_jax._data.images.transform import Transform
from cil_jax._data.sources.opening import open_data
from cil_jax._data.sources.packed import packing, records

SHARD = "images-00000.array_record"


@pytest.fixture
def small(tmp_path):
    """Two classes, whose files all have one size."""
    for shade, name in enumerate(("a/0.bmp", "a/1.bmp", "b/0.bmp", "b/1.bmp"), 1):
        path = write(tmp_path / "data", name) / name
        path.write_bytes(encoded(np.full((9, 9, 3), 50 * shade, np.uint8), "BMP"))
    return tmp_path / "data"


def swap(data):
    for old, new in (("a/0.bmp", "held"), ("b/0.bmp", "a/0.bmp"), ("held", "b/0.bmp")):
        (data / old).rename(data / new)


def files_of(path):
    found = open_data(path)
    return {name: found.read(row) for row, name in enumerate(found.names)}


def flip(path, after):
    content = bytearray(path.read_bytes())
    content[content.index(after) + len(after)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "after", "is_read"),
    [
        (SHARD, bytes([100] * 9), True),
        ("packed.json", b'"labels": [', True),
        ("images-00000.json", b'"rows": [', False),
        ("packing.json", b'"source": "', False),
    ],
)
@pytest.mark.parametrize("cut", [False, True], ids=["flipped", "cut"])
def test_damage_is_noticed_and_packing_repairs_it(name, after, is_read, cut, small, cli, tmp_path):
    out = tmp_path / "out"
    cli("pack", small, out)
    before = support.snapshot(out)
    if cut:
        os.truncate(out / name, 40)
    else:
        flip(out / name, after)
    refusal = cli("check", out, status=2 if is_read else 0).err
    assert (name in refusal and "same `cil-jax pack` again" in refusal) == is_read
    cli("pack", small, out)
    assert support.snapshot(out) == before


def test_a_set_without_checksums_opens_and_packing_adds_them(small, cli, tmp_path):
    out = tmp_path / "out"
    cli("pack", small, out)
    before = support.snapshot(out)
    for path in out.glob("*.json"):
        content = json.loads(path.read_text())
        newer = {"crc32", "checksums", "originals", "plan"}
        path.write_text(json.dumps({key: content[key] for key in content.keys() - newer}))
    assert files_of(out) == files_of(small)
    flip(out / SHARD, bytes([100] * 9))
    assert f"{SHARD}' is damaged" in cli("check", out, status=2).err
    cli("pack", small, out)
    assert support.snapshot(out) == before


def test_a_whole_file_from_another_packing_is_noticed(small, cli, tmp_path):
    cli("pack", small, tmp_path / "old")
    swap(small)
    cli("pack", small, tmp_path / "new")
    shutil.copy(tmp_path / "old" / SHARD, tmp_path / "new")
    assert "checksum is wrong" in cli("check", tmp_path / "new", status=2).err


def test_files_that_swap_classes_are_packed_again(small, cli, tmp_path):
    cli("pack", small, tmp_path / "out")
    before = file_checksums.digests(open_data(small))
    assert file_checksums.digests(open_data(tmp_path / "out")) == before
    swap(small)
    cli("pack", small, tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(small)
    assert not file_checksums.digests(open_data(small)).items() & before.items()


def test_a_large_sets_contents_are_compared_where_sizes_repeat(small, monkeypatch):
    write(small, "a/other size.png")
    monkeypatch.setattr(file_checksums, "_EVERY_START", file_checksums._Budget(4, 1 << 30))
    before = file_checksums.digests(open_data(small))
    swap(small)
    assert not file_checksums.digests(open_data(small)).items() & before.items()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It stands in for a full disk")
def test_a_full_disk_stops_packing_and_loses_nothing(small, cli, tmp_path, monkeypatch):
    out = tmp_path / "out"
    cli("pack", small, out)
    before = files_of(out)
    swap(small)
    writer = packing.ArrayRecordWriter
    with monkeypatch.context() as patch:
        patch.setattr(packing, "ArrayRecordWriter", lambda _, options: writer("/dev/full", options))
        assert "No space left on device" in cli("pack", small, out, status=1).err
    assert files_of(out) == before
    cli("pack", small, out)
    assert files_of(out) == files_of(small)


def test_a_strip_too_long_for_a_jpeg_is_packed(cli, tmp_path):
    strip = np.tile(smooth_picture(9, 100), (1, 800, 1))
    write(tmp_path, "data/a/strip.png").joinpath("data/a/strip.png").write_bytes(encoded(strip))
    cli("pack", tmp_path / "data", tmp_path / "out", "--short_side=8")
    content = open_data(tmp_path / "out").read(0)
    assert decode(content).shape == (8, 71_111, 3)
    canvas, _ = cropping.canvas_of(Transform(canvas_size=8), content)
    np.testing.assert_allclose(canvas.mean((0, 1)), strip.mean((0, 1)), atol=40)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """As gcsfs shows one: making a folder makes nothing, and a folder's marker is listed in it."""

    class Bucket(MemoryFileSystem):
        protocol = ("gs", "gcs")
        store = {}
        pseudo_dirs = [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def makedirs(self, *_, **__):
            pass

        def listdir(self, path, detail):
            return [f"{path}/", *super().listdir(path, detail)]

    reader = records.ArrayRecordReader

    def local_reader(path, options):
        """ArrayRecord has a client of its own, which must not go to the real service."""
        if path.startswith("gs://"):
            path = str(epath.Path(path).copy(tmp_path / "downloaded", overwrite=True))
        return reader(path, options)

    disk = fsspec.filesystem("file")
    monkeypatch.setattr(
        fsspec, "filesystem", lambda name, **_: disk if name == "file" else Bucket()
    )
    monkeypatch.setattr(records, "ArrayRecordReader", local_reader)
    epath.backend.fsspec_backend._get_filesystem.cache_clear()
    yield Bucket()
    epath.backend.fsspec_backend._get_filesystem.cache_clear()


def test_a_buckets_markers_are_no_classes_and_a_new_prefix_takes_a_pack(bucket, small, cli):
    for name, content in files_of(small).items():
        bucket.pipe(f"gs://b/data/{name}", content)
    bucket.pipe("gs://b/list.csv", b"data/a/0.bmp,x\nb/1.BMP,y\n")
    assert listed(open_data("gs://b/data")) == listed(open_data(small))
    assert open_data("gs://b/list.csv").names == ["data/a/0.bmp", "data/b/1.bmp"]
    bucket.mkdir("gs://b/marked")
    for out in ("gs://b/new/prefix", "gs://b/marked"):
        cli("pack", "gs://b/data", out)
        assert files_of(out) == files_of(small)


def test_a_damaged_copy_of_a_buckets_file_gives_way_to_the_file(small, cli, tmp_path, monkeypatch):
    cli("pack", small, tmp_path / "out")
    copy = shutil.copy(tmp_path / "out" / SHARD, tmp_path)
    flip(tmp_path / SHARD, bytes([100] * 9))
    monkeypatch.setattr(records.fetching, "fetched", lambda _: copy)
    monkeypatch.setattr(records, "_SAMPLED_READS", 0)
    assert files_of(tmp_path / "out") == files_of(small) and not os.path.exists(copy)
