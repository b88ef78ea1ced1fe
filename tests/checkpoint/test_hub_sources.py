"""Revisions, gated models and `.bin` files, through the Hub's own client and a Hub on loopback."""

import hashlib
import http.server
import importlib.util
import json
import shutil
import subprocess
import threading
import urllib.parse

import huggingface_hub
import pytest
import toy

from mtf_model import MtfModel, UsageError
from mtf_model.io import hub

FOLDERS = toy.FIXTURES / "decoders"
GATE = "Access to model someone/gated is restricted. You must have access to it."
PICKLE = """
import json, os, sys, safetensors.torch, torch
os.chdir(sys.argv[1])
tensors = safetensors.torch.load_file("model.safetensors")
tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
torch.save(tensors, "pytorch_model-00001-of-00001.bin")
index = {"weight_map": dict.fromkeys(tensors, "pytorch_model-00001-of-00001.bin")}
json.dump(index, open("pytorch_model.bin.index.json", "w"))
os.remove("model.safetensors")
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers the three requests of `snapshot_download`. The server has a folder by revision."""

    def do_GET(self):
        parts = urllib.parse.urlparse(self.path).path.removeprefix("/api/models").split("/")
        _, owner, model, action, revision, *file = parts
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in self.server.folders}
        revision = commits.get(revision, revision)
        if revision not in self.server.folders:
            problem = {"X-Error-Code": "RevisionNotFound", "X-Error-Message": "Invalid rev id"}
            return self.answer(404, b"{}", problem)
        folder, commit = self.server.folders[revision], hashlib.sha1(revision.encode()).hexdigest()
        files = sorted(folder.iterdir())
        if action == "revision":
            siblings = [{"rfilename": each.name} for each in files]
            found = {"id": f"{owner}/{model}", "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(found).encode())
        if action == "tree":
            found = [
                {"type": "file", "path": each.name, "size": each.stat().st_size, "oid": oid(each)}
                for each in files
            ]
            return self.answer(200, json.dumps(found).encode())
        if model == "gated":
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo", "X-Error-Message": GATE})
        self.server.fetched.add(file[0])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{oid(folder / file[0])}"'}
        return self.answer(200, (folder / file[0]).read_bytes(), headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(path):
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folders, server.fetched = {"main": FOLDERS / "qwen2", "v1": FOLDERS / "mistral"}, set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    download = huggingface_hub.snapshot_download
    options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k, **options)
    )
    hub._download.cache_clear()
    yield server
    server.shutdown()
    server.server_close()


def weights_of(source, directory):
    MtfModel(directory).import_pretrained(source)
    return toy.weights(directory)


def test_a_revision_is_the_model_that_it_names(server, tmp_path):
    expected = weights_of(FOLDERS / "mistral", tmp_path / "expected")
    toy.assert_close(weights_of("someone/model@v1", tmp_path / "tag"), expected, 0)
    assert weights_of("someone/model", tmp_path / "main").keys() != expected.keys()
    assert "stepped.safetensors" not in server.fetched
    with pytest.raises(UsageError, match=r"'someone/model@v2' .*Invalid rev id"):
        weights_of("someone/model@v2", tmp_path / "none")


def test_a_gated_model_has_the_hubs_message(server, tmp_path):
    with pytest.raises(UsageError, match=f"is a gated model. The Hub says: {GATE}.*HF_TOKEN"):
        weights_of("someone/gated", tmp_path / "run")


def test_bin_files_are_read_through_torch(server, torch_python, monkeypatch, tmp_path):
    server.folders["main"] = shutil.copytree(FOLDERS / "qwen2", tmp_path / "pickled")
    subprocess.run([torch_python, "-c", PICKLE, tmp_path / "pickled"], check=True)
    monkeypatch.setenv("TORCH_PYTHON", torch_python)
    expected = weights_of(FOLDERS / "qwen2", tmp_path / "expected")
    toy.assert_close(weights_of("someone/pickled", tmp_path / "run"), expected, 0)


@pytest.fixture
def runs_code(tmp_path):
    """A folder whose pickle, if it were run, would make the folder `ran`."""
    (folder := tmp_path / "theirs").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.")
    return folder


def test_a_bin_file_that_would_run_code_is_refused(runs_code, torch_python, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_PYTHON", torch_python)
    with pytest.raises(UsageError, match="holds objects other than tensors"):
        weights_of(runs_code, tmp_path / "run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(bool(importlib.util.find_spec("torch")), reason="torch is installed")
def test_without_torch_bin_files_are_not_fetched(server, runs_code, monkeypatch, tmp_path):
    monkeypatch.delenv("TORCH_PYTHON", raising=False)
    server.folders["main"] = runs_code
    for source in (runs_code, "someone/pickled"):
        with pytest.raises(UsageError, match=r"reading a pytorch_model\.bin needs torch"):
            weights_of(source, tmp_path / "run")
    assert server.fetched == {"config.json"}
