"""A real JupyterLab, started by the README's command on loopback, and a Chromium page that can reach nothing else."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import bootstrap

PATIENCE = 240  # seconds; only a failure waits this long, and a first run has GPT-2 to download

SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows page.emulate_media(color_scheme=...)
    "notebook-extension/tracker": {"windowingMode": "none"},  # keeps outputs in the page when they scroll out of view
}


@dataclass(frozen=True)
class Lab:
    url: str
    token: str
    root: Path


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    root = home / "root"  # a copy, because JupyterLab saves the notebooks that it opens
    shutil.copytree(bootstrap.ROOT / "notebooks", root / "notebooks")
    for plugin, values in SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    environment = {
        **os.environ,
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
        "IPYTHONDIR": str(home / "ipython"),
    }
    command = [sys.executable, bootstrap.__file__, "--no-install", "lab", "--no-browser", "--ip=127.0.0.1"]
    command += [f"--port={_free_port()}", f"--ServerApp.root_dir={root}", "--LabApp.extension_manager=readonly"]
    log = home / "log"
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while "is running at" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            info = json.loads(next((home / "runtime").glob("jpserver-*.json")).read_text())
            yield Lab(info["url"], info["token"], root)  # the token is Jupyter's own
        finally:
            server.terminate()  # Jupyter then shuts its kernels down


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=bootstrap.find_chromium())


@pytest.fixture(scope="module")
def page(browser, lab):
    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    page.set_default_timeout(PATIENCE * 1000)
    outside = []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(lab.url), refuse)
    yield page
    page.close()
    assert outside == [], "the page must work with no network"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
