"""The one atomic write, and the one checksummed JSON."""

import json
import zlib

import pytest

from cil_jax._storage import fileio


@pytest.mark.parametrize("sole_writer", [False, True])
def test_a_file_is_replaced_only_once_the_new_one_is_whole(sole_writer, tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), fileio.replacing(path, sole_writer) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with fileio.replacing(path, sole_writer) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


def test_a_sole_writer_clears_away_what_a_killed_one_left(tmp_path):
    (tmp_path / ".file.partial").write_text("left behind")
    with fileio.replacing(tmp_path / "file", sole_writer=True) as partial:
        partial.write_text("new")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_checksum_is_the_crc32_of_the_other_keys_as_json(tmp_path):
    fileio.write_checksummed(tmp_path / "file", {"b": "é", "a": [1]})
    stored = json.loads((tmp_path / "file").read_text())
    assert stored["crc32"] == zlib.crc32(rb'{"b": "\u00e9", "a": [1]}')
    assert not fileio.pop_checksum(stored | {"a": [2]})
    assert fileio.pop_checksum(stored) and stored == {"b": "é", "a": [1]}
    assert not fileio.pop_checksum(stored)
