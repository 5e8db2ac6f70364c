"""Folders and tables as people bring them give the right classes, or the true cause."""

import unicodedata

import pytest
from pictures import listed, write

from cil_jax import InputError
from cil_jax._data.sources import catalog
from cil_jax._data.sources.opening import open_data

LABELS = {"images/1.png": "apple", "images/2 b.png": "apple pie", "images/é.png": "pear, red"}
CLEAN = 'path,label\nimages/1.png,apple\nimages/2 b.png,apple pie\nimages/é.png,"pear, red"\n'


def rows(form, heading=""):
    """The table of LABELS. `form` may use path, file, stem, label and n."""
    lines = [heading] if heading else []
    for n, (path, label) in enumerate(LABELS.items()):
        file = path.removeprefix("images/")
        lines.append(form.format(path=path, file=file, stem=file[:-4], label=label, n=n))
    return "\n".join(lines)


def labels_in(path):
    return {name: label for name, (label, _) in listed(open_data(path)).items()}


def with_files(root, pictures, **tables):
    """A keyword is a table's name, with "_" for its last dot."""
    write(root, *pictures)
    for name, text in tables.items():
        (root / ".".join(name.rsplit("_", 1))).write_bytes(text.encode())
    return root


FORMS = {
    "clean": CLEAN,
    "no_headings": CLEAN.partition("\n")[2],
    "excel": "\ufeff" + CLEAN.replace("\n", ",,\r\n") + ",,,\r\n",
    "old_mac": CLEAN.replace("\n", "\r"),
    "title": "My photos\nExported,2024\n\n" + CLEAN.replace("\n", "\n\n"),
    "joined": CLEAN + CLEAN,
    "semicolons": rows("{path};{label}", "sep=;\nFile Name;CLASS"),
    "tabs": rows("{label}\t{path}"),
    "quoted": rows('"{path}";"{label}"', '"Bild";"Obst"'),
    "padded": rows('  {path} , "{label}" ', "path , label"),
    "pandas": rows('{n},{path},"{label}"', ",image,fruit"),
    "more_columns": rows('{n},"two\nlines",{file},{n},"{label}"', "id,note,file,class_id,class"),
    "bare_names": rows('{file},"{label}"'),
    "no_extensions": rows('{stem},"{label}"', "id,breed"),
    "windows": rows('.\\{path},"{label}"').replace("/", "\\"),
    "other_machine": rows('D:/old/{path},"{label}"'),
    "letter_case": CLEAN.replace("images", "Images").replace(".png", ".PNG"),
    "accents_apart": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_in_any_usual_form_gives_the_clean_ones_labels(form, tmp_path):
    with_files(tmp_path, LABELS, labels_CSV=FORMS[form])
    assert labels_in(tmp_path) == labels_in(tmp_path / "labels.CSV") == LABELS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace('"', ""), "more values on line 4"),
        (CLEAN.replace(",apple\n", ',"apple\n'), "quote on line 2"),
        (CLEAN + "images/9.png,apple", r"1 picture.*don't exist: 'images/9.png \(line 5"),
        (CLEAN + "images/1.png,plum", "two labels: see line 2 of a.csv and line 5"),
        (CLEAN.replace("apple pie", "Apple"), "'apple' .* and 'Apple' .* letter case"),
        (rows('{path},1,"{label}"', "path,size,fruit"), "'size', 'fruit', and it is unclear"),
        (rows('{path},"{label}",4', "path,label,split"), "the split '4' on line 2"),
        (CLEAN + "images/1.png,apple\xa0pie", "differ only in letter case or spacing"),
        (rows("{path},train", "path,split"), "'path', 'split', and it is unclear"),
        (rows("{path}", "path"), "no row with the path of a picture"),
        ("", "no row with the path of a picture"),
    ],
    ids=lambda value: value[:12] if "\n" not in value else "",
)
def test_a_table_that_could_be_misread_is_refused_with_its_cause(text, cause, tmp_path):
    with_files(tmp_path, LABELS, a_csv=text)
    for data in (tmp_path, tmp_path / "a.csv"):
        with pytest.raises(InputError, match=cause):
            open_data(data)


def test_another_encoding_is_refused_and_not_guessed(tmp_path):
    write(tmp_path, *LABELS).joinpath("a.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8 text, from line 4"):
        open_data(tmp_path)


def test_what_is_left_out_is_counted(tmp_path, cli):
    pictures = [*LABELS, "images/3.png", "images/4.png"]
    with_files(tmp_path, pictures, labels_csv=CLEAN + "images/3.png,\n")
    for name in ("a.CR2", "b.cr2", "README", "Thumbs.db"):
        (tmp_path / "images" / name).write_text("no picture")
    printed = cli("check", tmp_path)
    assert "Read 3 images in 3 classes" in printed.out
    assert "3 file(s)" in printed.err and "'.cr2 (2)', 'no extension (1)'" in printed.err
    assert "1 row(s)" in printed.err and "2 picture(s) with no label" in printed.err


def test_a_table_may_point_outside_its_folder(tmp_path):
    write(tmp_path, "a.png", "b.png", "lists/c.png")
    (tmp_path / "lists/a.csv").write_text(
        f"../a.png,x\n{tmp_path}/b.png,y\n{tmp_path}/lists/c.png,z"
    )
    found = open_data(tmp_path / "lists/a.csv")
    assert found.names == ["../a.png", f"{tmp_path}/b.png", "c.png"]
    assert {found.read(row) for row in range(3)} == {(tmp_path / "a.png").read_bytes()}


def test_a_name_that_two_files_have_is_refused(tmp_path):
    with_files(tmp_path, ["images/a/1.png", "images/b/1.png"], a_csv="1.png,cat")
    with pytest.raises(InputError, match="may be 'images/a/1.png', 'images/b/1.png'"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    "tables",
    [
        {"all_csv": "file,set,label\ntrain/1.png,Train,cat\ntest/1.png,test,dog"},
        {"all_csv": "train/1.png,cat\ntest/1.png,dog"},
        {"train_csv": "1.png,cat", "test_csv": "1.png,dog", "sample_submission_csv": "1.png,cat"},
        {"train/metadata_csv": "1.png,cat", "test/metadata_csv": "1.png,dog"},
    ],
    ids=["column", "folders", "names", "inside"],
)
def test_tables_give_their_splits(tables, tmp_path):
    expected = {"train/1.png": ("cat", "train"), "test/1.png": ("dog", "test")}
    assert listed(open_data(with_files(tmp_path, expected, **tables))) == expected


@pytest.mark.parametrize(
    "tables",
    [
        {"all_csv": "bullet_train/1.png,n01\ntest_tube/1.png,n02"},
        {"bullet_train_csv": "bullet_train/1.png,n01", "test_tube_csv": "test_tube/1.png,n02"},
        {"bullet_train/labels_csv": "1.png,n01", "test_tube/labels_csv": "1.png,n02"},
    ],
    ids=["folders", "names", "inside"],
)
def test_a_class_is_not_taken_for_a_split(tables, tmp_path):
    pictures = ["bullet_train/1.png", "test_tube/1.png"]
    with_files(tmp_path, pictures, **tables)
    for data in (tmp_path, *tmp_path.glob("all.csv")):
        assert [split for _, split in listed(open_data(data)).values()] == ["train", "train"]


@pytest.mark.parametrize(
    ("training", "testing"),
    [("train", "test"), ("seg_train", "seg_test"), ("my_train", "official_test")],
)
def test_splits_are_still_told_beside_such_classes(training, testing, tmp_path):
    expected = {
        f"{folder}/{name}/1.png": (name, split)
        for folder, split in ((training, "train"), (testing, "test"))
        for name in ("bullet_train", "test_tube")
    }
    text = "\n".join(f"{path},{name}" for path, (name, _) in expected.items())
    assert listed(open_data(with_files(tmp_path, expected, all_csv=text) / "all.csv")) == expected


def test_a_class_does_not_settle_which_namesake_a_table_means(tmp_path):
    with_files(tmp_path, ["bullet_train/1.png", "cat/1.png"], train_csv="1.png,cat")
    with pytest.raises(InputError, match="may be 'bullet_train/1.png', 'cat/1.png'"):
        open_data(tmp_path / "train.csv")
    with_files(tmp_path, ["seg_train/2.png", "seg_test/2.png"], train_csv="2.png,cat")
    assert open_data(tmp_path / "train.csv").names == ["seg_train/2.png"]


def test_a_table_of_class_folders_is_the_same_data_set(data, tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).symlink_to(data / split)
    expected = open_data(data)
    text = "\n".join(f"{name},{label}" for name, (label, _) in reversed(listed(expected).items()))
    found = open_data(with_files(tmp_path, [], all_csv=text) / "all.csv")
    assert found.fingerprint() == expected.fingerprint()
    assert (catalog.assign_splits(found, 0.2) == catalog.assign_splits(expected, 0.2)).all()


@pytest.mark.parametrize(
    ("heading", "labels", "classes", "warns"),
    [
        ("path,label", "aabb", ["a", "b"], False),
        ("path,label", "xyxy", None, False),
        ("path,label", "bbaa", None, False),
        ("path,label", "b", None, False),
        ("path,label", "0011", ["a", "b"], True),
        ("path,photographer", "xyxy", ["a", "b"], True),
        ("path,label", "abbb", None, False),
    ],
)
def test_folders_and_a_table_never_disagree_in_silence(
    heading, labels, classes, warns, tmp_path, caplog
):
    pictures = ["a/1.png", "a/2.png", "b/3.png", "b/4.png"]
    text = "\n".join([heading, *map(",".join, zip(pictures, labels))])
    with_files(tmp_path, pictures, table_csv=text, prices_csv="apples,3")
    if classes is None:
        with pytest.raises(InputError, match="labels 'a/[12].png' as '[bx]', against its folder"):
            open_data(tmp_path)
    else:
        assert open_data(tmp_path).classes == classes
    assert ("are its folders" in caplog.text) == warns


def test_one_folder_yields_to_a_table_only_if_that_plainly_holds_labels(tmp_path):
    with_files(tmp_path, ["june/1.png", "june/2.png"], a_csv="file,grams\n1.png,70\n2.png,80")
    with pytest.raises(InputError, match="against its folder. Give the table as the data"):
        open_data(tmp_path)
    assert open_data(with_files(tmp_path, [], a_csv="1.png,x\n2.png,y")).classes == ["x", "y"]


def test_a_folder_one_level_too_high_points_to_the_one_below(tmp_path, caplog):
    open_data(write(tmp_path, "zip/photos/cat/1.png", "zip/photos/dog/1.png"))
    assert (
        f"'cat', 'dog' are the classes or the splits, give '{tmp_path}/zip/photos'" in caplog.text
    )
    caplog.clear()
    assert open_data(tmp_path / "zip/photos").classes == ["cat", "dog"] and not caplog.text


TRAINING = ["train/apple/images/a.png", "train/apple pie/images/a.png"]


@pytest.mark.parametrize(
    ("folder", "name", "text"),
    [
        ("val", "val_csv", "file,label\n2.png,apple pie\n10.png,apple"),
        (
            "val",
            "val_csv",
            '\ufeffTitle\r\n"n";"Class";"File"\r\n;;\r\n0;Apple Pie;2.PNG\r\n1;APPLE;10',
        ),
        ("val", "val_txt", "2.png apple pie\n10.png  apple"),
        ("val", "val/labels_tsv", "2.png\t1\n10.png\t0"),
        ("val/images", "val/val_annotations_txt", "2.png\tapple pie\t0\t0\n10.png\tapple\t1\t1"),
    ],
)
def test_a_flat_validation_folder_gets_whole_class_names(folder, name, text, tmp_path, caplog):
    expected = {f"{folder}/2.png": "apple pie", f"{folder}/10.png": "apple"}
    with_files(tmp_path, [*TRAINING, *expected], **{name: text})
    assert labels_in(tmp_path).items() >= expected.items()
    assert open_data(tmp_path).classes == ["apple", "apple pie"] and not caplog.text


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"val_txt": "apple pie\napple"}, "order of the files is ambiguous"),
        ({"val_txt": "2.png apple tart\n10.png apple"}, "'apple tart' on line 1"),
        ({"val_csv": "2.png,apple"}, "no row for 'val/10.png'"),
        ({"val_csv": "2.png,0\n10.png,0\n2.png,1"}, "'val/2.png' several classes"),
        ({"val_csv": "2.png,0\n10.png,0", "val_old_csv": "2.png,1\n10.png,0"}, "differently"),
    ],
)
def test_validation_labels_that_could_be_misread_are_refused(tables, cause, tmp_path):
    with_files(tmp_path, [*TRAINING, "val/2.png", "val/10.png"], **tables)
    with pytest.raises(InputError, match=cause):
        open_data(tmp_path)


def test_imagenets_own_download_needs_no_label_file(tmp_path):
    """Its first three validation images show a sea snake, an alp and a Shetland sheepdog."""
    first, second, third = (f"val/ILSVRC2012_val_0000000{n}.JPEG" for n in (1, 2, 3))
    training = {f"train/{name}/a.JPEG": name for name in ("n01751748", "n02105855")}
    write(tmp_path, *training, first, second, third)
    assert labels_in(tmp_path) == training | {first: "n01751748", third: "n02105855"}
