"""Model files from a stand-in for the Hugging Face hub, on loopback, and from its cache."""

import hashlib
import http.server
import json
import threading

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from cil_jax import InputError
from cil_jax._models.pretrained.files import ModelFiles

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
FILES = {
    "main": {
        "model.safetensors.index.json": json.dumps({"weight_map": {"x": "1.st", "y": "2.st"}}),
        "1.st": safetensors.numpy.save({"x": np.float32([1])}),
        "2.st": safetensors.numpy.save({"y": np.float32([2])}),
    },
    "v1": {"model.safetensors": safetensors.numpy.save({"x": np.float32([7])})},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, model, _, revision, file = self.path.split("/")
        revision = {commit: name for name, commit in COMMITS.items()}.get(revision, revision)
        content = FILES.get(revision, {}).get(file, b"")
        content = content.encode() if isinstance(content, str) else content
        status, code = (200, "") if content else (404, "EntryNotFound")
        status, code = (status, code) if revision in FILES else (404, "RevisionNotFound")
        status, code = (401, "GatedRepo") if model == "gated" else (status, code)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMITS.get(revision, ""))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


def read(name):
    files = ModelFiles(name)
    tensors = {key: tensor.values.item() for key, tensor in files.tensors().items()}
    return tensors, files.json("config.json")


@pytest.mark.parametrize(
    ("revision", "tensors"),
    [("", {"x": 1, "y": 2}), ("@v1", {"x": 7}), ("@" + COMMITS["v1"], {"x": 7})],
    ids=["sharded", "tag", "commit"],
)
def test_a_model_that_was_read_once_reads_offline(revision, tensors, monkeypatch):
    assert read(f"some/model{revision}") == (tensors, {})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(f"some/model{revision}") == (tensors, {})
    with pytest.raises(InputError, match="gave no other.json"):  # Out of reach is not absent.
        ModelFiles(f"some/model{revision}").json("other.json")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("some/gated", "accept its terms.*HF_TOKEN"),
        ("some/model@v9", "branches, tags or commits"),
        ("some/two--dashes", "Check the name"),
    ],
)
def test_a_refusal_names_its_cause(name, hint):
    with pytest.raises(InputError, match=hint):
        read(name)
