"""Loading from a mock of the hub on loopback: when the weights cannot be had, the error gives the true cause."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, file_download
from transformers import AutoConfig
from transformers.utils import hub as transformers_hub

import workbench as wb
from tests.tiny import random_ids, tiny_model

NAME, COMMIT, TOKEN, IDS = "nobody/tiny", "a" * 40, "made-up", random_ids(1, 5)


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `folder`. Files whose names contain its `gated` or its `cut` are refused or cut short."""

    def do_HEAD(self):
        hub, file = self.server, self.server.folder / self.path.rpartition("/")[2]
        if self.path.startswith("/api/"):
            files = [
                {"type": "file", "path": each.name, "rfilename": each.name, "size": each.stat().st_size, "oid": COMMIT}
                for each in hub.folder.iterdir()
            ]
            about = files if "/tree/" in self.path else {"id": NAME, "sha": COMMIT, "siblings": files}
            return self.answer(200, json.dumps(about).encode())
        if hub.gated and hub.gated in file.name and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, error="GatedRepo")
        if not file.exists():
            return self.answer(404, error="EntryNotFound")
        body = file.read_bytes()
        self.answer(200, body)
        return body[: len(body) // 2] if hub.cut and hub.cut in file.name else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.gated, server.cut = tmp_path / "served", None, None
    address, connect = f"http://127.0.0.1:{server.server_port}", socket.create_connection

    def only_to_the_mock(target, *args, **kwargs):
        if target != server.server_address:
            pytest.fail(f"A request was meant for {target}.")
        return connect(target, *args, **kwargs)

    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(transformers_hub, "_hf_api", None, raising=False)  # it keeps the address that it was made with
    monkeypatch.setattr(socket, "create_connection", only_to_the_mock)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))  # between its tries
    monkeypatch.setenv("no_proxy", "*")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["1GB", "300kB"], ids=["one file", "shards"])
def loads_right(hub, request):
    model = tiny_model("llama")
    model.save_pretrained(hub.folder, max_shard_size=request.param)
    return lambda **options: torch.equal(wb.load(NAME, **options)(IDS).logits, model(IDS).logits)


OFFLOADED = {"memory": 200_000, "device": "cpu"}
BOTH_WAYS = pytest.mark.parametrize("way", [{}, OFFLOADED], ids=["whole", "offloaded"])


@BOTH_WAYS
def test_an_offline_cache_without_the_weights(loads_right, way):
    AutoConfig.from_pretrained(NAME)
    with pytest.raises(OSError, match=r"model\.safetensors of 'nobody/tiny' is not in the cache.*with a connection"):
        loads_right(local_files_only=True, **way)
    assert loads_right(**way)
    assert loads_right(local_files_only=True, **way)


@BOTH_WAYS
def test_a_cut_download_is_named_and_the_next_load_is_whole(hub, loads_right, way):
    hub.cut = min(hub.folder.glob("*.safetensors")).name
    with pytest.raises(OSError, match=r"(?s)download of .* broke off.*without sending complete message"):
        loads_right(**way)
    with pytest.raises(OSError, match=r"is not in the cache|couldn't find them in the cached files"):
        loads_right(local_files_only=True, **way)
    hub.cut = None
    assert loads_right(**way)


@BOTH_WAYS
@pytest.mark.parametrize("gated", [".", "model"], ids=["all files", "the weights"])
def test_a_gated_model_asks_for_a_token_and_loads_with_one(hub, loads_right, way, gated):
    hub.gated = gated
    with pytest.raises(OSError, match=r"(?s)is gated.*token=|token=.*access a gated repo"):
        loads_right(**way)
    assert loads_right(token=TOKEN, **way)


def test_only_weights_in_another_format_are_to_be_saved_again(hub):
    model = tiny_model("llama")
    model.config.save_pretrained(hub.folder)
    torch.save(model.state_dict(), hub.folder / "pytorch_model.bin")
    huggingface_hub.hf_hub_download(NAME, "pytorch_model.bin")
    for name, is_offline in ((hub.folder, False), (NAME, False), (NAME, True)):
        with pytest.raises(OSError, match=r"has no model\.safetensors.*save_pretrained"):
            wb.load(name, local_files_only=is_offline, **OFFLOADED)


def test_a_folder_that_lacks_a_shard(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="300kB")
    (shard := min(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(OSError, match=f"lacks {shard.name}"):
        wb.load(tmp_path, **OFFLOADED)
