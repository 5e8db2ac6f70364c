import os

import pytest
from etils import epath

from cil_jax import InputError
from cil_jax._storage import bounded_reading, fileio


def test_a_file_is_read_up_to_its_limit_and_no_further(tmp_path):
    (path := tmp_path / "a.json").write_text("[1, 2]")
    assert bounded_reading.read_json(path, 6) == [1, 2]
    with pytest.raises(InputError, match="a.json' is larger than"):
        bounded_reading.read_json(path, 5)
    os.truncate(path, 8 << 30)
    with pytest.raises(InputError, match="larger than 32 MB"):
        bounded_reading.read_json(path)
    with pytest.raises(fileio.DamagedFile, match="larger than 256 MB"):
        fileio.read_versioned(epath.Path(path), 1)


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deep_nesting_is_refused(opening, closing, tmp_path):
    (path := tmp_path / "a.json").write_text(opening * 100 + "1" + closing * 100)
    assert bounded_reading.read_json(path)
    for depth in (101, 100_000):
        path.write_text(opening * depth + "1" + closing * depth)
        with pytest.raises(InputError, match="deeper than the limit of 100"):
            bounded_reading.read_json(path)


def test_a_shells_pipe_is_bounded_and_a_named_one_is_not_waited_for(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"123456")
    os.close(writing)
    with open(reading), pytest.raises(InputError, match="larger than"):
        bounded_reading.read_bytes(f"/dev/fd/{reading}", 5)
    os.mkfifo(tmp_path / "a.json")
    with pytest.raises(InputError, match="is a pipe"):
        bounded_reading.read_json(tmp_path / "a.json")
