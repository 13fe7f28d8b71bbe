"""The real hub client, against a small hub on this machine."""

import hashlib
import json
import runpy
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants

import attnc
from attnc import AttncError
from attnc.checkpoints.locate import locate, pinned_revision
from attnc.checkpoints.places import hub_cache
from attnc.ir.model import Checkpoint
from tests.support.adapters import tuned
from tests.support.built import change_json, copy
from tests.support.handmade import contents
from tests.support.kv import refusal
from tests.support.quantised import Gptq, quantised
from tests.support.tiny import tiny

COMMIT = "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        hub.requests.append(path)
        headers, status, body = {"X-Repo-Commit": hub.commit}, 200, b""
        if hub.busy and hub.busy in path:
            status, hub.busy = 503, None
        elif COMMIT in path and hub.commit != COMMIT:
            status, headers["X-Error-Code"] = 404, "RevisionNotFound"
        elif hub.refusal:
            status, headers["X-Error-Code"] = hub.refusal
        elif "/tree/" in path:
            held = contents(hub.folder).items()
            files = [{"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in held]
            body = json.dumps(files).encode()
        elif path.startswith("/api/"):
            files = [{"rfilename": name} for name in contents(hub.folder)]
            body = json.dumps({"id": "owner/model", "sha": hub.commit, "siblings": files}).encode()
        else:
            body = (hub.folder / path.split("/", 5)[5]).read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(handmade, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.requests, server.refusal = handmade.folder, [], None
    server.commit, server.busy = COMMIT, None
    monkeypatch.setattr(time, "sleep", lambda _: None)
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(handmade.root / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_HUB_CACHE", settings["HF_HUB_CACHE"])
    handmade.json("config.json")
    server.checkpoint = Checkpoint("owner/model", None, handmade.root, None)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def forget_the_listing(handmade):
    shutil.rmtree(handmade.root / "cache")
    shutil.rmtree(handmade.root / "hub/models--owner--model/trees")


def test_only_what_a_compile_needs_is_downloaded(handmade, hub):
    handmade.shard()
    handmade.json("tokenizer.json")
    (handmade.folder / "LICENSE").write_text("Terms.")
    (handmade.folder / "README.md").write_text("A card.")
    needed = contents(handmade.folder)
    (handmade.folder / "onnx").mkdir()
    for name in (
        "pytorch_model.bin",
        "consolidated.safetensors",
        "modeling.py",
        "onnx/config.json",
    ):
        (handmade.folder / name).write_text("unwanted")

    assert set(contents(locate(hub.checkpoint, weights=False))) == {"config.json", "tokenizer.json"}
    assert contents(locate(hub.checkpoint)) == needed


def test_offline_a_missing_licence_does_not_stop_a_compile(handmade, hub, monkeypatch):
    (handmade.folder / "LICENSE").write_text("Terms.")
    folder = locate(hub.checkpoint)
    (folder / "LICENSE").unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate(hub.checkpoint) == folder
    assert (locate(hub.checkpoint) / "LICENSE").exists()


def test_a_folder_names_its_hub_model_and_verifies_against_it(handmade, hub):
    attnc.compile(handmade.spec, handmade.out, weights="owner/model")
    card = (handmade.out / "README.md").read_text()
    assert "base_model: owner/model" in card and COMMIT in card
    shutil.rmtree(handmade.root / "hub")
    assert attnc.verify(handmade.out, reference="numpy").passed


def test_a_cached_model_needs_no_request(hub):
    assert pinned_revision("owner/model", "main") == COMMIT
    folder = locate(hub.checkpoint)
    hub.requests.clear()
    assert locate(hub.checkpoint) == folder
    assert pinned_revision("owner/model", None) == folder.name == COMMIT
    assert hub.requests == []


def test_offline_a_model_that_another_program_cached_is_used(handmade, hub, monkeypatch):
    folder = locate(hub.checkpoint)
    forget_the_listing(handmade)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(hub.checkpoint) == folder


@pytest.mark.parametrize("refusal", [(401, "Other"), (403, "GatedRepo"), (404, "RevisionNotFound")])
def test_a_whole_cache_is_used_whatever_the_hub_says(handmade, hub, refusal):
    handmade.shard()
    folder = locate(hub.checkpoint)
    forget_the_listing(handmade)
    hub.refusal = refusal
    assert locate(hub.checkpoint) == folder
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(AttncError) as raised:
        locate(hub.checkpoint)
    assert "None" not in str(raised.value)


@pytest.mark.parametrize("request_for", ["/tree/", "config.json", "model.safetensors"])
def test_a_busy_hub_is_asked_again(handmade, hub, request_for):
    hub.busy = request_for
    assert contents(locate(hub.checkpoint)) == contents(handmade.folder) and hub.busy is None


def test_when_a_half_cached_commit_has_gone_its_branch_is_fetched_anew(handmade, hub):
    locate(hub.checkpoint, weights=False)
    hub.commit = "d1" * 20
    folder = locate(hub.checkpoint)
    assert folder.name == hub.commit == pinned_revision("owner/model", None)
    assert contents(folder) == contents(handmade.folder)
    with pytest.raises(AttncError, match=f"no revision `{COMMIT}`"):
        locate(Checkpoint("owner/model", COMMIT, handmade.root, None))


def test_a_repository_in_the_cache_stands_for_its_snapshot(handmade, hub, refused):
    folder = locate(hub.checkpoint)
    assert locate(Checkpoint("hub/models--owner--model", None, handmade.root, None)) == folder
    with refused():
        locate(Checkpoint("hub/models--owner--model", "v2", handmade.root, None))


@pytest.mark.parametrize(
    "refusal",
    [(403, "GatedRepo"), (404, "RepoNotFound"), (404, "RevisionNotFound"), (403, "Other")],
    ids=lambda refusal: refusal[1],
)
def test_the_hub_refuses(handmade, hub, refused, refusal):
    hub.refusal = refusal
    with refused():
        locate(Checkpoint("owner/model", "v2", handmade.root, None))


def test_no_network(hub, refused, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused():
        locate(hub.checkpoint)


def test_only_pickles(handmade, hub, refused):
    handmade.file.rename(handmade.folder / "pytorch_model.bin")
    with refused():
        locate(hub.checkpoint)


def test_the_disk_is_checked_before_the_download(handmade, hub, refused, monkeypatch):
    handmade.file.write_bytes(bytes(300_000))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=10**5))
    with refused():
        locate(hub.checkpoint)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize("location", ["./gone", "model.kv"], ids=["missing", "file"])
def test_a_path_is_not_tried_on_the_hub(handmade, hub, refused, location):
    with refused():
        locate(Checkpoint(location, None, handmade.root, None))
    assert hub.requests == []


def test_an_adapter_on_the_hub_is_pinned_merged_and_found_again(hub, tmp_path):
    hub.folder = tuned("llama", tmp_path / "tuned").folder
    spec = attnc.init("owner/model", tmp_path / "tuned.kv")
    assert f'adapter = "owner/model"\n  adapter_revision = "{COMMIT}"' in spec.read_text()
    folder = attnc.compile(spec, tmp_path / "merged", capacity=64).folder
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert attnc.verify(folder).passed


@pytest.mark.parametrize("method", ["bitsandbytes", "fp8"])
def test_init_sees_that_a_quantisation_config_is_left_over(hub, tmp_path, method):
    hub.folder = copy(tiny("llama").folder, tmp_path, "floats")
    left = {"quantization_config": {"quant_method": method}}
    change_json(hub.folder / "config.json", lambda config: config.update(left))
    assert "quant =" not in attnc.init("owner/model", tmp_path / "floats.kv").read_text()
    assert not [*hub_cache().rglob("*.safetensors")]


def test_a_quantised_model_is_locked_only_once_its_weights_were_read(hub, tmp_path):
    hub.folder = quantised(tiny("llama"), tmp_path, Gptq())[0].folder
    spec = attnc.init("owner/model", tmp_path / "packed.kv")
    assert "plan is that of floats" in attnc.explain(spec).warnings[-1].message
    assert "plan is that of floats" in refusal(attnc.lock, spec)
    built = attnc.compile(spec, tmp_path / "built").explanation.data
    hub.requests.clear()
    attnc.lock(spec)
    assert attnc.explain(spec).data == built
    shutil.rmtree(hub_cache())
    assert attnc.check(spec, locked=True).ok and attnc.explain(spec).data == built
    assert hub.requests == []


@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"])
def test_planning_finds_the_cache_where_the_client_does(variable, monkeypatch, tmp_path):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert str(hub_cache()) == runpy.run_path(constants.__file__)["HF_HUB_CACHE"]
