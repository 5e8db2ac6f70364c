"""A packed set holds the images of its source."""

import io

import numpy as np
import pytest
import support
from pictures import encoded, smooth_picture, write
from PIL import Image

from cil_jax._data.images.decoding import BrokenImage, decode
from cil_jax._data.sources.opening import open_data
from cil_jax._data.sources.packed import fetching, packing, records
from cil_jax._storage import fileio


def test_pack_keeps_the_set_and_resumes(data, cli, tmp_path):
    cli("pack", data, tmp_path, "--original")
    source, found = open_data(data), open_data(tmp_path)
    assert found.fingerprint() == source.fingerprint()
    assert found.read(found.names.index(source.names[5])) == source.read(5)
    before, first = support.snapshot(tmp_path), tmp_path / "images-00000.array_record"
    written_at = first.stat().st_mtime_ns
    for name in (packing.INDEX, "images-00001.json"):
        (tmp_path / name).unlink()
    assert "only partly packed" in cli("check", tmp_path, status=2).err
    cli("pack", data, tmp_path, "--original")
    assert support.snapshot(tmp_path) == before and first.stat().st_mtime_ns == written_at
    first.write_bytes(first.read_bytes()[:1000])
    assert f"{first.name}' is missing or damaged" in cli("check", tmp_path, status=2).err
    cli("pack", data, tmp_path, "--original")
    assert support.snapshot(tmp_path) == before
    assert "other data or options" in cli("pack", data, tmp_path, status=2).err


def test_pack_shrinks_the_short_side_and_names_broken_files(cli, tmp_path):
    write(tmp_path, "data/a/small.png")
    (tmp_path / "data/a/large.jpg").write_bytes(encoded(smooth_picture(600, 900), "JPEG"))
    (tmp_path / "data/a/empty.jpg").touch()
    assert "a/empty.jpg" in cli("pack", tmp_path / "data", tmp_path / "out").out
    found = open_data(tmp_path / "out")
    assert [decode(found.read(row)).shape for row in range(2)] == [(256, 384, 3), (9, 9, 3)]


def test_raw_pixels_are_the_decoded_pictures(data, cli, tmp_path):
    cli("pack", data, tmp_path, "--raw")
    source, found = open_data(data), open_data(tmp_path)
    for row in (0, 57):
        pixels = decode(source.read(source.names.index(found.names[row])))
        assert found.read(row).endswith(pixels.tobytes())
        np.testing.assert_array_equal(decode(found.read(row)), pixels)
        np.testing.assert_array_equal(Image.open(io.BytesIO(found.read(row))), pixels)
    with pytest.raises(BrokenImage):
        decode(found.read(0)[:-1])
    assert "other data or options" in cli("pack", data, tmp_path, status=2).err


@pytest.mark.parametrize("room", [True, False])
def test_a_buckets_files_are_fetched_whole_once(room, data, cli, tmp_path, monkeypatch, caplog):
    cli("pack", data, tmp_path / "bucket")
    support.forget_log_handlers()
    expected, requests = open_data(tmp_path / "bucket"), []
    expected = list(map(expected.read, range(len(expected.names))))

    class Counting(records.ArrayRecordReader):
        def __init__(self, path, options):
            super().__init__(path, options)
            self.path = path

        def read(self, indices):
            requests.extend([self.path] * fileio.is_remote(self.path))
            return super().read(indices)

    found = open_data(tmp_path / "bucket")
    monkeypatch.setenv("CIL_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fileio, "is_remote", lambda path: "/bucket/" in str(path))
    monkeypatch.setattr(records, "ArrayRecordReader", Counting)
    monkeypatch.setattr(fetching, "_has_room", lambda *_: room)
    rows = np.random.default_rng(0).permutation(2 * len(expected)) // 2
    assert [found.read(row) for row in rows] == [expected[row] for row in rows]
    assert len(requests) == (2 * 8 if room else len(rows))
    assert ("one image at a time" in caplog.text) != room
