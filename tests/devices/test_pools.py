"""Rows that stay on the devices from stage to stage."""

import logging
import math

import numpy as np
import pytest
import support
from support import assert_close

from cil_jax._data import examples
from cil_jax._devices import pools, sharding
from cil_jax._engine.gathering import Gathering

pytestmark = pytest.mark.xdist_group("fusion")


def resident_of(blocks, index, pool="rows", planned=0):
    kind = {"width": 3, "dtype": np.dtype(np.float32), "contents": "the rows"}
    return pools.Resident(pool=pool, blocks=blocks, index=index, planned=planned, **kind)


@pytest.fixture
def uploads(monkeypatch):
    """The block and the rows of every upload."""
    upload, seen = pools.Pool._upload, []

    def recording(pool, block, rows, slots):
        seen.append((block.owner, rows))
        upload(pool, block, rows, slots)

    monkeypatch.setattr(pools.Pool, "_upload", recording)
    return seen


@pytest.mark.parametrize(("devices", "room"), [(1, math.inf), (4, math.inf), (4, 0)])
def test_any_sequence_of_stages_reads_the_hosts_values(devices, room, uploads, monkeypatch):
    monkeypatch.setattr(pools, "_PIECE_BYTES", 24)
    rng, mesh = np.random.default_rng(0), support.mesh_of(devices)
    arrays = [rng.random((rows, 3), np.float32) for rows in (5, 17, 1, 30)]
    held = pools.Pools(mesh, room, room, pads=True)
    for _ in range(12):  # The pool is smaller than the arrays, so rows are dropped and come back.
        chosen = [arrays[i] for i in rng.integers(0, 4, 3)]
        whole = np.concatenate([*chosen, np.zeros((1, 3), np.float32)])
        index = rng.integers(-1, len(whole) - 1, (8, 2))
        blocks = [pools.block_of(array, 3) for array in chosen]
        gathering = Gathering({"x": resident_of(blocks, index, planned=16)}, held, mesh)
        wanted = rng.integers(-1, 8, (2, 4), np.int32)
        expected = whole[index[wanted]].reshape(2, 4, 6) * (wanted >= 0)[..., None]
        assert_close(np.array(gathering(sharding.join_local_parts(wanted, mesh))["x"]), expected)
    assert bool(uploads) == bool(room)


def test_an_upload_is_read_in_pieces(monkeypatch, one_device):
    monkeypatch.setattr(pools, "_PIECE_BYTES", 48)
    array, asked = np.ones((10, 3), np.float32), []
    block = pools.Block(array, 10, lambda rows: asked.append(len(rows)) or array[rows])
    resident = resident_of([block], np.arange(10)[:, None])
    pools.Pool(resident, 10, one_device).hold(resident)
    assert asked == [4, 4, 2]


def test_idle_pools_make_way_and_a_stage_never_passes_its_room(one_device):
    held = pools.Pools(one_device, room=1200, kept=600, pads=True)

    def arrange(**counts):
        blocks = [pools.block_of(np.zeros((200, 3), np.float32), 3)]
        wanted = {n: resident_of(blocks, np.arange(c)[:, None], n) for n, c in counts.items()}
        return held.arrange(wanted)

    first = arrange(a=16)["a"]
    arrange(b=16)
    assert arrange(a=18)["a"] is first and held.bytes == 2 * 18 * 12
    assert arrange(c=90)["c"].capacity == 90 and held.bytes == 90 * 12
    assert list(arrange(c=90, a=16)) == ["c"]


@pytest.mark.slow
def test_exemplars_and_scores_are_uploaded_once(data, finished, uploads, tmp_path, caplog):
    base_source = finished("fusion")
    uploads.clear()
    with caplog.at_level(logging.INFO, "cil_jax"):
        support.train(data, tmp_path, run__base_from=base_source)
    sent = [(id(owner), row) for owner, rows in uploads for row in rows.tolist()]
    assert len(sent) == len(set(sent))
    scores = {id(owner): owner for owner, _ in uploads if owner.dtype == np.float32}
    state = support.state(tmp_path)
    stored = [state[n][kind] for n in state if "scores/" in n for kind in ("features", "logits")]
    assert sum(x.size for x in scores.values()) == sum(x.size for x in stored)
    for contents in ("exemplars and other decoded images", "stored scores"):
        assert caplog.text.count(f"Keeping the {contents} on the devices") == 1


@pytest.mark.slow
def test_what_does_not_fit_is_streamed_from_the_host(data, finished, uploads, tmp_path, caplog):
    base_source = finished("fusion")
    uploads.clear()
    with caplog.at_level(logging.INFO, "cil_jax"):
        support.train(data, tmp_path, run__base_from=base_source, run__device_bytes=10)
    assert not uploads and "Keeping" not in caplog.text
    for contents in ("exemplars and other decoded images", "stored scores"):
        assert caplog.text.count(f"Streaming the {contents} from the host") == 1
    assert_close(support.state(tmp_path), support.state(base_source))


@pytest.mark.slow
def test_held_files_are_decoded_once_in_a_run(data, tmp_path, monkeypatch):
    keys = {"data__augment": "resized_crop", "data__canvas_size": 8, "data__resident_bytes": 0}
    keys |= {"base__epochs": 1, "incremental__epochs": 1, "memory__held_out": 0}
    streamed = support.train(data, tmp_path / "streamed", "finetune", **keys)
    decoded = []
    for name in ("canvas_of", "centre_view"):
        decode = getattr(examples, name)
        monkeypatch.setattr(examples, name, lambda t, x, f=decode: decoded.append(x) or f(t, x))
    held = support.train(data, tmp_path / "held", "finetune", run__device_bytes=10**9, **keys)
    assert len(decoded) == len(set(decoded)) == len(list(data.rglob("*.png")))
    assert held["variants"] == streamed["variants"]
