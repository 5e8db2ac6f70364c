"""The label exports of annotation tools, and the limits on tables."""

import json

import pyarrow.parquet
import pytest
from etils import epath
from pictures import listed, write

from cil_jax import InputError
from cil_jax._data.sources.labels import exports, path_index, table_reader
from cil_jax._data.sources.labels.class_names import read_class_names
from cil_jax._data.sources.opening import open_data

LABELS = {"upload/1/a.jpg": "ant", "upload/1/b c.jpg": "bee"}
URLS = {"/data/upload/1/a.jpg": "ant", "/data/upload/1/b%20c.jpg": "bee"}


def label_studio_csv(heading, labels=URLS):
    lines = [f'"annotation_id","annotator","{heading}","created_at","id","image","lead_time"']
    lines += [f'1,1,"{label}","2024-01-01",1,"{url}",1.5' for url, label in labels.items()]
    return "\r\n".join(lines)


def task(url, *choices):
    def annotation(choice, cancelled=False):
        return {"was_cancelled": cancelled, "result": [{"value": {"choices": choice}}]}

    annotations = [annotation(["wasp"], cancelled=True), *map(annotation, choices)]
    return {"id": 1, "data": {"image": url}, "annotations": annotations}


COCO = {
    "images": [{"id": 5, "file_name": "a.jpg"}, {"id": 3, "file_name": "b c.jpg"}],
    "categories": [{"id": 0, "name": "all"}, {"id": 2, "name": "ant"}, {"id": 1, "name": "bee"}],
    "annotations": [{"image_id": i, "category_id": c} for i, c in ((3, 1), (5, 2), (5, 2))],
}
ONE_HOT = "filename, bee, ant, Unlabeled\na.jpg, 0, 1, 0\nb c.jpg, 1, 0, 0\nd.jpg, 0, 0, 1\n"
EXPORTS = {
    "label_studio.csv": label_studio_csv("choice"),
    "own_heading.csv": label_studio_csv("insect"),
    "local_files.csv": label_studio_csv("choice").replace("/data/", "/data/local-files/?d=x/"),
    "bucket.csv": "TRAINING,gs://b/upload/1/a.jpg,ant\nTRAINING,gs://b/upload/1/b c.jpg,bee",
    "label_studio.json": json.dumps([*(task(u, [c], [c]) for u, c in URLS.items()), task("d.jpg")]),
    "minimal.json": json.dumps([{"image": u, "id": 1, "choice": c} for u, c in URLS.items()]),
    "coco.json": json.dumps(COCO),
    "lines.jsonl": "\ufeff"
    + "\r\n\r\n".join(json.dumps({"file": p, "label": c}) for p, c in LABELS.items()),
    "_classes.csv": ONE_HOT,
    "floats.csv": "image,bee,ant\na,0.0,1.0\nb c,1.0,0.0",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_its_labels_and_never_the_class_of_its_upload_folder(name, tmp_path):
    write(tmp_path, *LABELS).joinpath(name).write_bytes(EXPORTS[name].encode())
    (tmp_path / "notes.json").write_text('{"about": "insects"}')
    for data in (tmp_path, tmp_path / name):
        assert listed(open_data(data)) == {path: (c, "train") for path, c in LABELS.items()}


REFUSED = {
    "two_marks.csv": (ONE_HOT.replace("0, 1, 0", "1, 1, 0"), "line 2 the classes 'bee', 'ant'"),
    "remarks.csv": ("file,bee,ant,note\na.jpg,0,1,dark", "also 'note'.* remove or mend those"),
    "choices.csv": (
        label_studio_csv("choice", {"a.jpg": '{""choices"": [""ant"", ""bee""]}', "b c": "bee"}),
        "on line 2. Keep one for each picture",
    ),
    "unclear.csv": ("file,size,kind\na.jpg,1,ant", "unclear.* one class 'upload', move the table"),
    "disagreeing.json": (
        json.dumps([task("a.jpg", ["ant"], ["bee"]), task("b c.jpg", ["bee"])]),
        "two labels: see record 1",
    ),
    "cut.json": (EXPORTS["label_studio.json"][:-9], "as JSON"),
    "deep.json": ("[" * 5000, "nested deeper"),
    "odd.json": (json.dumps(COCO | {"categories": []}), "not as its tool writes it"),
    "cut.jsonl": (EXPORTS["lines.jsonl"][:-3], "no JSON object on line 3"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_export_that_could_be_misread_is_refused_with_its_cause(name, tmp_path):
    text, cause = REFUSED[name]
    write(tmp_path, *LABELS).joinpath(name).write_bytes(text.encode())
    with pytest.raises(InputError, match=cause):
        open_data(tmp_path)


def test_json_files_among_class_folders_are_not_read(tmp_path):
    write(tmp_path, "ant/1.jpg").joinpath("ant/1.json").write_text("{")
    assert open_data(tmp_path).classes == ["ant"]
    write(tmp_path, "bee/1.jpg").joinpath("about.json").write_text("{")
    assert open_data(tmp_path).classes == ["ant", "bee"]


def test_a_file_past_a_limit_is_refused_before_it_is_parsed(tmp_path):
    path = tmp_path / "a.csv"
    for limit, read in (
        (table_reader.TABLE, open_data),
        (table_reader.CLASS_NAMES, lambda path: read_class_names(epath.Path(path), 3)),
    ):
        path.write_text("\n" * (limit.lines + 1))
        with pytest.raises(InputError, match=f"more than {limit.lines:,} lines"):
            read(path)
        with path.open("wb") as file:
            file.truncate(limit.bytes + 1)  # It takes no room on the disk.
        with pytest.raises(InputError, match=f"larger than {limit.bytes // 10**6} MB"):
            read(path)


def test_a_parquet_table_is_judged_by_its_unpacked_size(tmp_path, monkeypatch):
    columns = {"path": ["a.png"], "label": ["ant"], "notes": ["x" * 10**6]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", compression="zstd")
    monkeypatch.setattr(table_reader, "TABLE", table_reader.Limit(10**5, 10))
    with pytest.raises(InputError, match="unpacks to more than 0.1 MB"):
        list(exports._records(epath.Path(tmp_path / "a.parquet")))


def test_matching_paths_takes_work_in_proportion_though_all_files_share_a_name(monkeypatch):
    calls, folded = [], path_index.folded
    monkeypatch.setattr(path_index, "folded", lambda path: calls.append(path) or folded(path))
    names = [f"images/{n}/front.jpg" for n in range(300)]
    locator = path_index.Locator(epath.Path("/nowhere"), dict.fromkeys(names, 1))
    for n, name in enumerate(names):
        assert locator.loosely(f"{n}/Front", "") == locator.loosely(f"C:/x/{name}", "") == [name]
    assert len(calls) < 20 * len(names)
