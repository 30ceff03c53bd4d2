"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.sources import locate
from pronk.model.checkpoint import open_checkpoint
from tests.shared import smollm2

COMMITS = {"main": "a" * 40, "old": "b" * 40}
SMALL = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]
SHARDS = ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
REPOS = {
    "org/model": [*SMALL, *SHARDS, "tokenizer.model", "consolidated.safetensors", "pytorch_model.bin", "onnx/m.onnx"],
    "org/gated": [*SMALL, "model.safetensors"],
    "org/quants": [
        "config.json",
        "m-Q4_K_M.gguf",
        "m-Q4_K_S.gguf",
        "m-BF16.gguf",
        "m.f16.gguf",
        "mmproj-F16.gguf",
        *SPLIT,
    ],
    "org/stories": ["big.bin", "small/small.bin", "small/tok512.bin", "small/small.pt"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        match = re.fullmatch(r"(?:/api/models)?/(org/\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        if not match or match[1] not in REPOS:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = match.groups()
        commit = COMMITS.get(revision or "main", revision)
        if commit not in COMMITS.values():
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        contents = {name: json.dumps({"model_type": "bert", "is": [name, commit]}).encode() for name in REPOS[repo]}
        hashes = {name: hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest() for name, body in contents.items()}
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(contents[n]), "oid": hashes[n]} for n in contents]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in contents]}
            return self.reply(200, json.dumps(info).encode())
        if repo == "org/gated" and self.headers["Authorization"] != "Bearer made-up":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        self.server.downloads.add(name)
        return self.reply(200, contents[name], {"X-Repo-Commit": commit, "ETag": f'"{hashes[name]}"'})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.downloads = [], set()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "no-access")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_fetched(hub):
    locate("org/model", weights=False)
    assert hub.downloads == set(SMALL)
    assert {path.name for path in locate("org/model").iterdir()} == hub.downloads == {*SMALL, *SHARDS}


def test_a_cached_model_needs_no_request_and_no_heavy_import(hub, tmp_path, monkeypatch):
    folder = locate("org/model")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    code = (
        "import sys, pronk.formats.sources as s; print(s.locate('org/model'), 'huggingface_hub.hf_api' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == f"{folder} False"
    assert hub.requests == []


def test_an_interrupted_download_is_finished(hub):
    missing = locate("org/model") / "generation_config.json"
    missing.resolve().unlink()
    locate("org/model")
    assert missing.is_file()


def test_offline_another_programs_download_is_used(hub, tmp_path, monkeypatch):
    folder = locate("org/model")
    shutil.rmtree(tmp_path / "models--org--model" / "pronk")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("org/model") == folder
    with pytest.raises(ModelFileError, match="org/quants: not on this machine"):
        locate("org/quants:Q8_0")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("org/quants:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("org/quants:F16", ["m.f16.gguf"]),
        ("org/quants:m-BF16.gguf", ["m-BF16.gguf"]),
        ("org/quants:Q8_0", SPLIT),
        (f"org/quants:{SPLIT[1]}", SPLIT),
        ("org/stories:small/small.bin", ["small/small.bin", "small/tok512.bin"]),
    ],
)
def test_a_suffix_picks_files(hub, source, expected):
    assert json.loads(locate(source).read_text())["is"][0] == expected[0]
    assert hub.downloads == set(expected)


@pytest.mark.parametrize(("source", "cause"), [("org/quants", "several GGUF"), ("org/quants:Q4_K", "matches 'Q4_K'")])
def test_the_choices_are_listed(hub, source, cause):
    with pytest.raises(ModelFileError, match=rf"{cause}.*{SPLIT[0]}, m-BF16.gguf, m-Q4_K_M.gguf, m-Q4_K_S.gguf"):
        locate(source)
    assert not hub.downloads


def test_revisions_are_kept_apart(hub):
    for revision in (None, "old", COMMITS["old"], "main"):
        config = json.loads((locate("org/model", revision=revision) / "config.json").read_text())
        assert config["is"][1] == COMMITS.get(revision or "main", revision)
    with pytest.raises(ModelFileError, match="no revision 'newest'"):
        locate("org/model", revision="newest")


def test_a_gated_repository_is_explained_and_a_token_opens_it(hub, monkeypatch):
    with pytest.raises(ModelFileError, match=r"accept its terms.*HF_TOKEN"):
        locate("org/gated")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert (locate("org/gated") / "model.safetensors").is_file()


def test_an_unknown_repository_is_one_line(hub):
    with pytest.raises(ModelFileError, match=r"^org/typo: no such file, folder or hub repository.*\Z"):
        locate("org/typo")


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    with pytest.raises(UnsupportedError, match="'bert'"):
        open_checkpoint("org/model")
    assert hub.downloads == set(SMALL)


def test_the_real_smollm2():
    smollm2()
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (len(checkpoint.decoder.layers), checkpoint.decoder.width, checkpoint.end_ids) == (30, 576, {2})
    assert checkpoint.load_tokenizer().vocab_size == checkpoint.decoder.vocab_size == 49152
