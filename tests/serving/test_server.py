"""Starting and stopping, from Python and from the command."""

import asyncio
import gc
import json
import os
import re
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

import workbench as wb
from tests.serving.served import HOOKS, client_of, complete, connect, greedy, small_model, text_of
from tests.tiny import tiny_model
from workbench.serving import command


def listening():
    return {tuple(each.laddr) for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_it_runs_inside_an_event_loop_and_leaves_nothing_behind(caplog):
    model, threads, ports = small_model(), set(threading.enumerate()), listening()

    async def cell(model):
        with wb.serve(model, HOOKS, name="plain") as server, client_of(server) as client:
            assert listening() - ports == {("127.0.0.1", urlsplit(server.url).port)}
            assert complete(client).choices[0].text == text_of(model, greedy(model, "the cat", 8))
        return server

    with caplog.at_level("DEBUG", "uvicorn"), caplog.at_level("DEBUG", "workbench"):
        server = asyncio.run(cell(model))
    server.stop()
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/v1", server.url)
    assert "stopped" in repr(server)
    assert len(server.token) > 40
    assert "/v1/completions" in caplog.text
    assert server.token not in repr(server) + caplog.text
    assert listening() == ports
    assert not [thread for thread in set(threading.enumerate()) - threads if "serve" in thread.name]
    held = weakref.ref(model)
    del model
    gc.collect()
    assert held() is None


def test_a_given_token_and_port(model, server):
    with pytest.raises(OSError, match="in use"):
        wb.serve(model, port=urlsplit(server.url).port)
    with wb.serve(model) as first:
        assert first.token != server.token
    with wb.serve(model, port=urlsplit(first.url).port, token="mine") as second:
        assert (second.url, second.token, second.models) == (first.url, "mine", ["LlamaForCausalLM"])
        assert client_of(second).models.list().data


def test_only_named_pages_may_call_from_a_browser(model, server):
    def allowed(server, origin):
        headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with closing(connect(server)) as connection:
            connection.request("OPTIONS", "/v1/completions", headers=headers | {"Origin": origin})
            return connection.getresponse().getheader("Access-Control-Allow-Origin")

    page = "http://localhost:3000"
    assert allowed(server, page) is None
    with wb.serve(model, origins=page) as opened:
        assert (allowed(opened, page), allowed(opened, "http://localhost:300")) == (page, None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hooks": HOOKS["steered"]}, "a name"),
        ({"hooks": {"a": [print]}}, "Expected a Hook"),
        ({"hooks": {"a": wb.ablate("post_mlp", layers=9)}}, "no layer 9"),
        ({"hooks": HOOKS, "name": "steered"}, "without hooks"),
        ({"hooks": {1: []}}, "not 1"),
        ({"token": ""}, "cannot be empty"),
        ({"max_queue": 0}, "at least 1"),
        ({"max_tokens": 257}, "up to 256"),
    ],
)
def test_what_is_refused_before_a_port_is_taken(model, options, words):
    ports = listening()
    with pytest.raises((TypeError, ValueError), match=words):
        wb.serve(model, **options)
    assert listening() == ports


def test_a_model_without_a_tokenizer_and_a_missing_extra(model, monkeypatch):
    with pytest.raises(ValueError, match="tokenizer"):
        wb.serve(tiny_model("llama"))
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ImportError, match="pip install uvicorn"):
        wb.serve(model)


def test_the_command(model, tmp_path):
    model.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "hooks.json").write_text(json.dumps({"steered": [json.loads(HOOKS["steered"][0].to_json())]}))
    start = [sys.executable, "-c", "from workbench.serving.command import main; main()"]
    arguments = [str(tmp_path), "--hooks", str(tmp_path / "hooks.json"), "--port", "0"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {name: value for name, value in os.environ.items() if name != "WORKBENCH_TOKEN"}
    with subprocess.Popen([*start, *arguments], env=environment, **options) as process:
        try:
            told = "".join(process.stdout.readline() for _ in range(4))
            file = Path(re.search(r"\$\(cat (.*)\)", told)[1])
            server = SimpleNamespace(url=re.search("http.*", told)[0], token=file.read_text())
            assert file.stat().st_mode & 0o777 == 0o600
            reply = complete(client_of(server), model="steered")
        finally:
            process.terminate()
        told += "".join(process.communicate())
    assert reply.choices[0].text == text_of(model, greedy(model, "the cat", 8, HOOKS["steered"]))
    assert (process.returncode, file.exists()) == (0, False)
    assert reply.id.removeprefix("cmpl-") in told
    assert server.token not in told


def test_where_the_command_takes_its_token_from(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_TOKEN", "mine")
    assert command._token(None, None) == ("mine", "$WORKBENCH_TOKEN")
    made, _ = command._token(tmp_path / "token", None)
    assert command._token(tmp_path / "token", None)[0] == made != "mine"


@pytest.mark.parametrize("content", ["{", "[]", '{"a": [{"edit": "steer"}]}'])
def test_the_command_refuses_a_wrong_file_before_it_loads_a_model(tmp_path, content):
    (tmp_path / "hooks.json").write_text(content)
    options = command._parser().parse_args([str(tmp_path), "--hooks", str(tmp_path / "hooks.json")])
    with pytest.raises(ValueError, match=r"hooks\.json was refused"):
        command._start(options, None)
