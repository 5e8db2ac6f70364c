"""A report replaces only the files that a report wrote."""

import pytest
import support
from etils import epath

from cil_jax import InputError
from cil_jax._report import output_folder


@pytest.mark.xdist_group("fusion")
def test_a_report_leaves_the_users_file_of_the_same_name(finished, cli, tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    assert "'table.csv'" in cli("report", finished("fusion"), f"--out={tmp_path}", status=2).err
    assert support.snapshot(tmp_path) == {tmp_path / "table.csv": b"mine"}


def test_a_report_replaces_only_what_a_report_wrote_and_nobody_edited(tmp_path):
    out = epath.Path(tmp_path)
    output_folder.write_all(out, {"a": b"1", "b": b"1"})
    output_folder.write_all(out, {"a": b"2"})
    (out / "a").write_bytes(b"1")  # As if that report had been cut off.
    output_folder.write_all(out, {"a": b"3", "b": b"3"})
    (out / "b").write_bytes(b"edited")
    with pytest.raises(InputError, match="would replace 'b' in"):
        output_folder.write_all(out, {"a": b"4", "b": b"4"})
    assert [(out / name).read_bytes() for name in "ab"] == [b"3", b"edited"]
