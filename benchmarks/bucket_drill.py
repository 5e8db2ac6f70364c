"""Packs, trains, resumes, adds and predicts in a gs:// bucket, and compares with a local disk.

The clients are the real ones: gcsfs, and TensorStore under Orbax. The bucket is an emulator on
loopback. It needs root, iproute2, and `pip install gcsfs gcp-storage-emulator`.
"""

import argparse
import json
import os
import posixpath
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import drills
import gcsfs
from drills import require, wait_until
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

_ADDRESS = "127.0.0.1:9023"
_ROOT = "gs://drill"
# Every client gets the emulator's address, and credentials that need no server.
_CLIENTS = {
    "STORAGE_EMULATOR_HOST": f"http://{_ADDRESS}",
    "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{_ADDRESS}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://{_ADDRESS}",
    "FSSPEC_GCS": json.dumps({"token": "anon"}),
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": _ADDRESS,
    "GCE_METADATA_ROOT": _ADDRESS,
}
# It lacks a header that the real service sends, by which TensorStore tells an object's versions.
_EMULATOR = """
import http.server, runpy
from gcp_storage_emulator.handlers import objects

def download(request, response, storage, plain=objects.download):
    plain(request, response, storage)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]

objects.download = download
http.server.HTTPServer.request_queue_size = 128
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""


def start_emulator(log: Path) -> None:
    host, port = _ADDRESS.split(":")
    serve = [
        "start",
        f"--host={host}",
        f"--port={port}",
        "--no-store-on-disk",
        "--default-bucket=drill",
    ]
    with log.open("w") as file:
        command = [sys.executable, "-c", _EMULATOR, *serve]
        subprocess.Popen(command, stdout=file, stderr=file, cwd=log.parent)

    def answers() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    wait_until(answers, "the emulator", 60)


def cil_jax(*words: object) -> str:
    done = subprocess.run([*drills.COMMAND, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"FAILED: {words[:3]} with status {done.returncode}\n{done.stderr}")
    return done.stdout


def upload(bucket: gcsfs.GCSFileSystem, folder: Path, target: str) -> None:
    """With a marker for each folder, as the cloud console makes."""
    for path in (folder, *folder.rglob("*")):
        name = posixpath.normpath(f"{target.removeprefix('gs://')}/{path.relative_to(folder)}")
        if path.is_file():
            bucket.pipe_file(name, path.read_bytes())
        else:
            mark_folder(name)


def mark_folder(path: str) -> None:
    bucket, _, name = path.removeprefix("gs://").partition("/")
    client = storage.Client("drill", AnonymousCredentials())
    client.bucket(bucket).blob(f"{name}/").upload_from_string(b"")


def interrupt(bucket: gcsfs.GCSFileSystem, words: list[str], run: str, number: int) -> int:
    def commits() -> set[str]:
        bucket.invalidate_cache()
        return set(bucket.glob(f"{run}/checkpoints/*.json"))

    before = commits()
    often = [*words, f"--workdir={run}", "--config.run.checkpoint_seconds=0"]
    with subprocess.Popen([*drills.COMMAND, *often], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: commits() - before or process.poll() is not None, "a commit")
        process.send_signal(number)
        print(process.communicate()[1].splitlines()[-1])
    return process.returncode


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ |= _CLIENTS  # First, since some are read on import, and `isolate` starts anew.
    drills.isolate()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        start_emulator(home / "emulator.log")
        bucket = gcsfs.GCSFileSystem(token="anon")
        photos = drills.write_photos(home / "photos", range(6), 15)
        more = drills.write_photos(home / "more", range(6, 8), 15)
        upload(bucket, photos, f"{_ROOT}/photos")
        upload(bucket, more, f"{_ROOT}/more")
        same = cil_jax("check", f"{_ROOT}/photos") == cil_jax("check", photos)
        require(same, "folders with markers are listed as on a disk")
        cil_jax("pack", f"{_ROOT}/photos", f"{_ROOT}/packed")
        cil_jax("pack", photos, home / "packed")
        cil_jax(*drills.training(home / "packed", "finetune"), f"--workdir={home}/run")

        run = f"{_ROOT}/run"
        mark_folder(run)
        words = drills.training(f"{_ROOT}/packed", "finetune")
        require(interrupt(bucket, words, run, signal.SIGTERM) == 75, "SIGTERM saves to the bucket")
        require(interrupt(bucket, words, run, signal.SIGKILL) < 0, "it resumes, and is killed")
        cil_jax(*words, f"--workdir={run}", "--config.run.profile=task 1 train")
        bucket.invalidate_cache()
        require(drills.outcome(run) == drills.outcome(home / "run"), "it ends as the local run")
        require(bool(bucket.glob(f"{run}/tensorboard/**/perfetto*")), "it holds a profile")
        require(bool(bucket.glob(f"{run}/tensorboard/events*")), "it holds TensorBoard's events")
        commits = [
            json.loads(bucket.cat(name)) for name in bucket.glob(f"{run}/checkpoints/*.json")
        ]
        listed = {entry["folder"] for commit in commits for entry in commit["entries"].values()}
        stored = {name.split("/")[3] for name in bucket.find(f"{run}/checkpoints")}
        require(len(stored - listed) == 2, "only two commits' files are left", stored - listed)

        cil_jax("add", run, f"{_ROOT}/more", f"--workdir={_ROOT}/added")
        cil_jax("add", home / "run", more, f"--workdir={home}/added")
        same = cil_jax("predict", f"{_ROOT}/added", more) == cil_jax(
            "predict", home / "added", more
        )
        require(same, "after `add` in the bucket, it predicts as the local run")
        cil_jax("report", run, f"--out={_ROOT}/report")
        bucket.invalidate_cache()
        require(bucket.exists(f"{_ROOT}/report/table.md"), "`report` writes to the bucket")


if __name__ == "__main__":
    main()
