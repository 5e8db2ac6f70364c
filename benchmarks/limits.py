"""Seconds and peak memory to read labels of two sizes, and to refuse files past the limits.

Each case has a process of its own. A reading's seconds leave out that process's start, and a
refusal's are of the whole command. Prints a line of JSON for each.
"""

import argparse
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

IN_A_CLASS = 1000
GIGABYTE = 10**9
TINY_MODEL = Path(__file__).parents[1] / "tests/stored/makers/timm_vit"
READ = """
import sys, time
from cil_jax._data.sources.opening import open_data
began = time.perf_counter()
catalog = open_data(sys.argv[1])
print(len(catalog.names), time.perf_counter() - began)
"""


def run(*arguments: object) -> tuple[int, str, dict[str, float]]:
    """A Python process's exit status, its last line of output, and its costs."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        output.seek(0)
        last = output.read().splitlines()[-1]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIGABYTE
    costs = {"seconds": round(time.monotonic() - began, 1), "peak_gb": round(peak, 2)}
    return os.waitstatus_to_exitcode(status), last, costs


def label_files(root: Path, rows: int) -> Iterator[tuple[str, Path]]:
    """The same labels in several forms. A folder's pictures are hard links to its first."""
    labelled = [(f"{row // IN_A_CLASS}/{row}.png", f"c{row % 100}") for row in range(rows)]
    for row, (name, _) in enumerate(labelled):
        if row % IN_A_CLASS:
            os.link(root / labelled[row - row % IN_A_CLASS][0], root / name)
        else:
            (root / name).parent.mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(root / name)
    forms = {
        "paths.csv": "path,label\n" + "".join(f"{name},{label}\n" for name, label in labelled),
        "bare_names.csv": "id,label\n" + "".join(f"{Path(n).stem},{c}\n" for n, c in labelled),
        "list.txt": "".join(f"{name} {label}\n" for name, label in labelled),
        "export.json": json.dumps([{"image": name, "label": label} for name, label in labelled]),
    }
    for name, text in forms.items():
        (root / name).write_text(text)
        yield name, root / name


def oversized(path: Path, start: bytes, size: int) -> Path:
    """The rest is a hole, which takes no room on the disk."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(start)
    os.truncate(path, len(start) + size)
    return path


def refusals(root: Path) -> Iterator[tuple[str, list[object]]]:
    def importing(model: Path) -> list[object]:
        return ["import", model, f"--workdir={root / 'run'}"]

    yield "A table of 3 GB", ["check", oversized(root / "a/t.csv", b"path,label\n", 3 * GIGABYTE)]
    yield "A list of 6 million lines", ["check", oversized(root / "b/t.txt", b"a b\n" * 6000000, 0)]
    yield "JSON of a million levels", ["check", oversized(root / "c/t.json", b"[" * 10**6, 0)]
    tensor = {"dtype": "F32", "shape": [2000, 10**6], "data_offsets": [0, 8 * GIGABYTE]}
    header = json.dumps({"decoder.weight": tensor}).encode()
    start = struct.pack("<Q", len(header)) + header
    weights = oversized(root / "d/model.safetensors", start, 8 * GIGABYTE)
    yield "Weights of 8 GB that are no supported model", importing(weights)
    model = shutil.copytree(TINY_MODEL, root / "e")
    oversized(model / "config.json", b"{", 3 * GIGABYTE)
    yield "A config.json of 3 GB", importing(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as scratch:
            for name, path in label_files(Path(scratch), rows):
                status, last, costs = run("-c", READ, path)
                if status or int(last.split()[0]) != rows:
                    raise SystemExit(f"{name} was not read whole: {last}")
                costs["seconds"] = round(float(last.split()[1]), 2)
                print(json.dumps({"read": name, "rows": rows} | costs), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, command in refusals(Path(scratch)):
            status, last, costs = run("-m", "cil_jax.main", *command)
            if status != 2:
                raise SystemExit(f"{name} ended with the status {status}: {last}")
            print(json.dumps({"refused": name, "message": last} | costs), flush=True)


if __name__ == "__main__":
    main()
