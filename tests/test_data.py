import colorsys
import io
import itertools
import json
import shutil
import unicodedata
from unittest import mock

import jax
import numpy as np
import pytest
import simplejpeg
import support
from etils import epath
from pictures import encoded, listed, smooth_picture, write
from PIL import Image

from cil_jax import InputError
from cil_jax._config.schema import Protocol
from cil_jax._data import examples
from cil_jax._data.identity import file_checksums
from cil_jax._data.images import augment, cropping
from cil_jax._data.images.decoding import BrokenImage, Encoded, decode
from cil_jax._data.images.transform import DRAWS, Transform, random_boxes, shifts
from cil_jax._data.loader import image_feed, prefetching, samplers
from cil_jax._data.sources import catalog, folders, retrying, tfds
from cil_jax._data.sources.labels.class_names import read_class_names
from cil_jax._data.sources.opening import open_data
from cil_jax._data.sources.packed import fetching, packing, records
from cil_jax._errors import Stop
from cil_jax._run.task_data import plan_tasks
from cil_jax._storage import fileio

transform = Transform


def training_view(transform, content, draws):
    out = np.zeros((transform.image_size,) * 2 + (3,), np.uint8)
    if transform.augment == "pad_crop":
        cropping.cut_shifted(transform, content, shifts(transform, np.array([draws]))[0], out)
    else:
        picture = Encoded(content)
        (box,) = random_boxes(transform, np.array([picture.shape]), np.array([draws]))
        cropping.cut_crop(picture, box, out)
    return out


def test_awkward_images_read_correctly_for_training_and_prediction(shared):
    folder, plain = shared / "data/awkward-images", transform(image_size=32, min_area=0.5)
    readers = (
        decode,
        lambda content: cropping.centre_view(plain, content),
        lambda content: cropping.canvas_of(plain, content)[0],
        lambda content: training_view(plain, content, [0.4] * DRAWS),
    )
    for path, read in itertools.product(sorted(folder.iterdir()), readers):
        kind = path.stem.split("-")[0]
        if kind == "broken":
            with pytest.raises(BrokenImage):
                read(path.read_bytes())
        elif kind != "expected":
            expected = read((folder / f"expected-{kind}.png").read_bytes())
            assert np.abs(read(path.read_bytes()) - expected.astype(int)).mean() <= 3, path.name


def test_folders_as_people_have_them(tmp_path):
    composed, apart = (unicodedata.normalize(form, "café 猫") for form in ("NFC", "NFD"))
    wanted = {
        f"Train/{apart}/a.JPG": (composed, "train"),
        "Train/b c/day 1/no extension": ("b c", "train"),
        f"VAL/{composed}/x.Png": (composed, "val"),
    }
    write(tmp_path, *wanted, "Train/b c/._a.jpg", "__MACOSX/Train/z/a.jpg", "Train/.cache/a.png")
    for note in ("Train/b c/Thumbs.db", "Train/notes.txt", "README"):
        (tmp_path / note).write_text("not a picture")
    assert listed(open_data(tmp_path)) == wanted


def test_a_class_may_be_called_train(tmp_path):
    assert open_data(write(tmp_path, "train/a.png", "bus/a.png")).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nv2,n01 1 2 3 4\nv1,n02 1 2 3 4 n02 5 6 7 8\n",
        ),
        ("val.txt", "\ufeffv1.JPEG 1\r\n\r\nv2.JPEG 0\r\n"),
        ("imagenet_2012_validation_synset_labels.txt", "n02\nn01\n"),
    ],
)
def test_imagenets_flat_validation_folder(name, text, tmp_path):
    write(tmp_path, "train/n01/a.JPEG", "train/n02/a.JPEG", "val/v1.JPEG", "val/v2.JPEG")
    with pytest.raises(InputError, match="needs a label file"):
        open_data(tmp_path)
    (tmp_path / name).write_bytes(text.encode())
    found = listed(open_data(tmp_path))
    assert (found["val/v1.JPEG"], found["val/v2.JPEG"]) == (("n02", "val"), ("n01", "val"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcat, tabby\r\n\r\n cafe\u0301 \r\n\r\n".encode()),
        ("a.txt", "cat, tabby\ncafé".encode("utf-16")),
        ("a.csv", '"cat, tabby"\r\n"café"\r\n'.encode()),
        ("a.csv", 'Class\n"cat, tabby",,\n,,\ncafé,,\n'.encode()),
        ("a.CSV", "My classes\nid;name\n1;café\n0;cat, tabby\n;\n".encode()),
        ("a.txt", '0,"cat, tabby"\n1,café\n'.encode()),
        ("a.csv", 'My classes\nClass\n"cat, tabby"\ncafé'.encode()),
        ("a.tsv", "cat, tabby\t1\ncafé\t2\n".encode()),
        ("a.json", json.dumps({"1": " café ", "0": "cat, tabby"}).encode()),
    ],
)
def test_label_files_as_editors_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_class_names(epath.Path(tmp_path / name), 2) == ["cat, tabby", "café"]


@pytest.mark.parametrize(
    "text", ["0,cat\n5,dog", "cat,pet\ndog,pet", "0,cat,x\n1,dog,y", "cat;pet\ndog;pet"]
)
def test_a_table_of_labels_that_could_be_misread_is_refused(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match="several columns"):
        read_class_names(epath.Path(tmp_path / "a.csv"), 2)


def test_a_table_of_numbered_names_is_read_by_the_column_that_counts_from_0(tmp_path):
    path = epath.Path(tmp_path / "a.csv")
    path.write_text("2,0\n3,1\n1,2")
    assert read_class_names(path, 3) == ["2", "3", "1"]
    path.write_text("1,0\n2,1\n0,2")
    with pytest.raises(InputError, match="several columns"):
        read_class_names(path, 3)


def test_held_out_parts_keep_a_training_image_in_every_class(tmp_path):
    sizes = {"a": 1, "b": 2, "c": 3, "d": 20}
    found = open_data(
        write(tmp_path, *(f"{k}/{i}.png" for k, n in sizes.items() for i in range(n)))
    )
    splits = catalog.assign_splits(found, 0.2)
    counts = [
        np.bincount(splits[found.labels == label], minlength=3).tolist() for label in range(4)
    ]
    assert counts == [[1, 0, 0], [1, 0, 1], [1, 1, 1], [16, 2, 2]]


def test_the_protocol_cuts_the_seeded_order_into_tasks():
    classes, tasks = plan_tasks(Protocol(base_classes=5, increment=2), open_data("", "digits"))
    assert list(map(len, tasks)) == [5, 2, 2, 1]
    assert classes == [str(i) for i in np.random.RandomState(1357).permutation(10)]


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_shows_each_row_once_and_weights_a_short_batch_by_its_share(seed):
    count, batch, devices = np.random.default_rng(seed).integers(1, [60, 20, 5]).tolist()
    plan, seen = samplers.Epochs(count, batch, 2, seed, 0, devices), np.zeros((2, count))
    for step in range(len(plan)):
        rows, view, weights = plan[step]
        assert len(rows) % devices == 0
        np.add.at(seen, (view, rows), weights)
    np.testing.assert_allclose(seen, 1 / min(batch, count))


@pytest.mark.parametrize("seed", range(5))
def test_random_crops_stay_inside_the_picture_with_the_recipes_shape(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(200, 500, 2).tolist()
    boxes = random_boxes(transform(), np.tile([height, width], (300, 1)), rng.random((300, DRAWS)))
    aspect, area = boxes[:, 3] * width / (boxes[:, 2] * height), boxes[:, 2] * boxes[:, 3]
    assert boxes.min() >= 0 and (boxes[:, :2] + boxes[:, 2:]).max() <= 1 + 1e-9
    assert 0.73 < aspect.min() < 0.8 and 1.25 < aspect.max() < 1.36 and 0.075 < area.min() < 0.15


@pytest.mark.parametrize("kind", ["resized_crop", "pad_crop"])
def test_a_crop_of_an_exemplars_canvas_is_the_crop_of_its_file(kind):
    plain, content = (
        transform(image_size=112, augment=kind),
        encoded(smooth_picture(300, 520), "JPEG"),
    )
    for draws in np.random.default_rng(0).random((4, DRAWS)).tolist():
        canvas, shape = cropping.canvas_of(plain, content)
        box = random_boxes(plain, np.array([shape]), np.array([draws]))
        on_device = augment.crop(canvas[None], box, 112, kind == "pad_crop")[0]
        assert np.abs(on_device - training_view(plain, content, draws)).mean() < 2.5


def test_jitter_on_the_device_equals_its_four_steps_in_their_order():
    def grey(x):
        return (x @ [0.299, 0.587, 0.114])[..., None]

    def turn(pixel, amount):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + amount) % 1, saturation, value)

    changes = (
        lambda x, a: (1 + a) * x,
        lambda x, a: (1 + a) * x - a * grey(x).mean(),
        lambda x, a: (1 + a) * x - a * grey(x),
        lambda x, a: np.apply_along_axis(turn, -1, x, a),
    )
    rng = np.random.default_rng(0)
    draws, images = rng.random((24, DRAWS)), rng.uniform(0, 255, (24, 3, 3, 3))
    draws[:, 7] = (np.arange(24) + 0.5) / 24
    found = augment.jitter(transform(), images, augment.jitter_plan(transform(), draws))
    for x, numbers, order, ours in zip(images, draws, itertools.permutations(range(4)), found):
        for i in order:
            x = changes[i](x, (2 * numbers[3 + i] - 1) * transform().jitter[i]).clip(0, 255)
        np.testing.assert_allclose(ours, x, atol=1e-2)


@pytest.fixture
def streamed_feed(data, one_device):
    found, rows = open_data(data), np.arange(20)
    streamed = examples.from_files(examples.Source(found, 0), rows, found.labels[rows], 0)
    plan = samplers.Epochs(20, 8, 1, 0, 0, 1)
    viewing = image_feed.Viewing(transform(image_size=8), "augmented", 0)
    return image_feed.image_feed(streamed, plan, one_device, viewing)


def test_worker_processes_give_the_batches_of_threads(streamed_feed, one_device):
    def batches(steps, workers):
        spans = [range(step, step + 1) for step in steps]
        with prefetching.device_batches(streamed_feed, spans, 1, one_device, 0, workers) as made:
            return [jax.device_get(loaded) for loaded, _ in made]

    support.assert_close(batches(range(1, 3), workers=1), batches(range(3), workers=0)[1:])


def test_workers_are_refused_too_little_shared_memory(
    streamed_feed, one_device, tmp_path, monkeypatch
):
    spans, pixels = [range(step, step + 1) for step in range(3)], 3 * 8 * 8 * 8 * 3
    monkeypatch.setattr(prefetching, "_SHARED_MEMORY", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=pixels))
    feeding = prefetching.device_batches(streamed_feed, spans, 1, one_device, 0, 2)
    with pytest.raises(Stop, match="run.workers=2 needs.*--shm-size"), feeding:
        pass


@pytest.mark.parametrize(("platform", "copies"), [("cpu", True), ("gpu", False)])
def test_an_accelerator_reads_shared_memory_in_place_and_to_the_end(platform, copies, monkeypatch):
    shared, moved = np.arange(6), mock.Mock(spec=["block_until_ready"])
    join = mock.Mock(return_value=moved)
    monkeypatch.setattr(prefetching.sharding, "join_local_parts", join)
    mesh = mock.Mock(devices=mock.Mock(flat=[mock.Mock(platform=platform)]))
    prefetching._from_shared_memory(shared, mesh)
    assert np.shares_memory(join.call_args.args[0], shared) != copies
    assert copies or moved.block_until_ready.called


@pytest.mark.parametrize("resident_bytes", [0, 1 << 30], ids=["streamed", "resident"])
def test_training_names_broken_files_and_stops_past_their_share(
    resident_bytes, data, cli, tmp_path
):
    copy = shutil.copytree(data, tmp_path / "data")
    broken = {"train/c0/0.png", *(f"test/c1/{i}.png" for i in range(4))}
    for name in broken:
        (copy / name).write_text("<html>")
    flags = support.flags(
        copy, "finetune", protocol__max_tasks=1, data__resident_bytes=resident_bytes
    )
    printed = cli("train", *flags, f"--workdir={tmp_path}/run")
    assert "5 broken image(s)" in printed.out and "train/c0/0.png" in printed.err
    assert set(support.results(tmp_path / "run")["broken_files"]) == broken
    strict = cli(
        "train", *flags, f"--workdir={tmp_path}/strict", "--config.data.max_broken=0", status=2
    )
    assert "data.max_broken" in strict.err
    cli("train", *flags, f"--workdir={tmp_path}/run", "--config.data.max_broken=0.5")
    judged = support.results(tmp_path / "run")
    assert judged["test_split"]["images"] == judged["variants"]["cnn"]["steps"][0]["images"] < 12


def test_check_lists_every_kind_of_fault(data, cli, tmp_path):
    assert "Broken files: 0" in cli("check", data).out
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "train/c0/cut.png").write_bytes((copy / "train/c0/0.png").read_bytes()[:60])
    (copy / "train/nothing").mkdir()
    shutil.rmtree(copy / "test/c2")
    Image.open(copy / "train/c1/0.png").save(copy / "test/c1/leak.bmp")
    lines = [line.strip() for line in cli("check", copy, status=2).out.splitlines()]
    assert {"nothing", "c5: 3", "c2: none in test", "test/c1/leak.bmp = train/c1/0.png"} <= set(
        lines
    )
    assert lines[2].startswith("train/c0/cut.png: ")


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


@pytest.mark.parametrize("sampling", ["420", "444"])
def test_stopping_below_a_crop_changes_none_of_its_pixels(sampling, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (53, 40, 3), np.uint8)
    content = simplejpeg.encode_jpeg(noise, 90, colorsubsampling=sampling)
    expected = decode(content)
    monkeypatch.setattr(Encoded, "whole", None)
    for rows in range(1, 54):
        found = Encoded(content).cut((0, 0, rows / 53, 1), (53, 40), known_whole=True)
        np.testing.assert_array_equal(found, expected[:rows])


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


def test_a_tfds_set_opens_by_name_and_is_scanned_once(data, tmp_path, monkeypatch):
    import stand_ins

    stand_ins.as_tfds(data, tmp_path, "cifar100")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def labelled(found):
        return {found.read(row): entry for row, entry in enumerate(listed(found).values())}

    assert labelled(open_data("", "cifar100")) == labelled(open_data(data))
    monkeypatch.setattr(tfds.RecordFiles, "__iter__", None)
    assert len(open_data(tmp_path / "cifar100").names) == len(open_data(data).names)


@pytest.mark.parametrize("seed", range(5))
def test_evening_repeats_a_small_groups_rows_in_turn(seed):
    groups = np.random.default_rng(seed).integers(0, 6, 25) ** 2
    rows, most = examples.evened(groups), np.bincount(groups).max()
    expected = [np.resize(np.flatnonzero(groups == group), most) for group in set(groups)]
    assert sorted(rows) == sorted(np.concatenate(expected))
    assert rows[:25].tolist() == list(range(25))


def test_images_beside_the_splits_are_never_left_out_silently(tmp_path, caplog):
    with pytest.raises(InputError, match="'rose', beside the split 'train/'"):
        open_data(write(tmp_path, "train/bed/a.png", "rose/a.png"))
    assert open_data(write(tmp_path, "val/bed/a.png")).classes == ["bed"]
    assert "Leaving out" in caplog.text and "'rose'" in caplog.text


@pytest.mark.parametrize("resident_bytes", [0, 1 << 30], ids=["streamed", "resident"])
def test_failing_storage_is_tried_again_and_then_stops_the_run(
    resident_bytes, data, cli, tmp_path, monkeypatch
):
    read, failures = folders.FileReader.__call__, [OSError("the disk is away")] * 3

    def flaky(reader, row):
        if reader.names[row] == "test/c1/0.png" and failures:
            raise failures.pop()
        return read(reader, row)

    monkeypatch.setattr(folders.FileReader, "__call__", flaky)
    monkeypatch.setattr(retrying, "_PAUSES", (0,))
    monkeypatch.setattr(
        file_checksums, "_MOST_FILES", 0
    )  # So that the run itself meets the failure.
    flags = support.flags(
        data, "finetune", protocol__max_tasks=1, data__resident_bytes=resident_bytes
    )
    assert "the disk is away" in cli(*flags, f"--workdir={tmp_path}", status=1).err
    cli(*flags, f"--workdir={tmp_path}")
    results = support.results(tmp_path)
    assert (failures, results["broken_files"], results["test_split"]["images"]) == ([], {}, 12)


def test_a_dangling_link_is_a_broken_image_and_a_vanished_file_is_not(tmp_path):
    write(tmp_path, "a/gone.png")
    (tmp_path / "a/link.png").symlink_to(tmp_path / "nowhere")
    found = open_data(tmp_path)
    (tmp_path / "a/gone.png").unlink()
    for row, kind in enumerate((FileNotFoundError, BrokenImage)):
        with pytest.raises(kind):
            found.read(row)
