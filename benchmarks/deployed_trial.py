"""What adding three classes costs an imported ImageNet model that has exemplars of five of its own.

Every other class is judged on `imagenet`, whose files are named `<label>_...`. Prints JSON.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import cil_jax
from cil_jax._devices import allocator
from cil_jax._run.operations import importing

MODEL = "timm/resnet18.a1_in1k"
# ImageNet's labels of some of the grocery set's products.
EXEMPLARS = {"Banana": 954, "Lemon": 951, "Orange": 950, "Pineapple": 953, "Pomegranate": 957}
PHOTOS = 20


def copy_some(source: Path, target: Path, rows: slice) -> None:
    target.mkdir(parents=True)
    for path in sorted(path for path in source.rglob("*") if path.is_file())[rows]:
        shutil.copy(path, target)


def on_imagenet(run: Path, files: list[Path]) -> dict[str, float]:
    rows = cil_jax.load(run).predict(files, top_k=1)
    right = [row["classes"][0] == str(int(f.name.split("_")[0])) for row, f in zip(rows, files)]
    known = [row["known"] for row in rows]
    return {"accuracy": 100 * float(np.mean(right)), "known": 100 * float(np.mean(known))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grocery", type=Path)
    parser.add_argument("imagenet", type=Path)
    parser.add_argument("trials", nargs="+", help="each is three class folders, joined by commas")
    flags = parser.parse_args()
    allocator.keep_freed_memory()
    files = sorted(flags.imagenet.glob("[0-9]*_*"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "labels.txt").write_text("\n".join(map(str, range(1000))))
        for product, label in EXEMPLARS.items():
            copy_some(flags.grocery / "train" / product, scratch / f"old/{label}", slice(10))
        parent = scratch / "imported"
        importing.import_weights(MODEL, parent, f"{scratch}/labels.txt", f"{scratch}/old", {})
        print(json.dumps({"before": on_imagenet(parent, files)}), flush=True)
        for index, trial in enumerate(flags.trials):
            here = scratch / str(index)
            for source in map(Path, trial.split(",")):
                copy_some(source, here / "new" / source.name, slice(PHOTOS))
                if (apart := source.parents[1] / "test" / source.name).is_dir():
                    copy_some(apart, here / "test" / source.name, slice(PHOTOS))
                else:
                    copy_some(source, here / "test" / source.name, slice(PHOTOS, 2 * PHOTOS))
            release = cil_jax.add(parent, here / "new", here / "run", test=here / "test")["release"]
            after = on_imagenet(here / "run", files)
            print(json.dumps({"after": after, "new": release["new_classes"]}), flush=True)


if __name__ == "__main__":
    main()
