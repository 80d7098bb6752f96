"""A real JupyterLab, started by the README's command on loopback, and notebooks in it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import expect

import bootstrap

PATIENCE = int(
    os.environ.get("WORKBENCH_PATIENCE", 240)
)  # seconds; only a failure waits this long, and a first run has GPT-2 to download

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


@contextmanager
def running_lab(home):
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


def open_notebook(page, lab, name, *cells, in_notebook_7=False):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c.strip()) for c in cells], metadata=kernel)
    nbformat.write(notebook, lab.root / f"{name}.ipynb")
    route = "notebooks" if in_notebook_7 else f"lab/workspaces/{name}/tree"  # one server has both front ends
    page.goto(f"{lab.url}{route}/{name}.ipynb?token={lab.token}")
    if in_notebook_7:
        # It shows idle before there is a kernel, but it learns the language only from the first answer of one.
        expect(page.locator(".jp-CodeCell .cm-content").first).to_have_attribute("data-language", "python")
        expect(page.locator('.jp-Notebook-ExecutionIndicator[data-status="idle"]')).to_be_visible()
    else:
        expect(page.get_by_text("| Idle")).to_be_visible()


def run_cell(page, index, until):
    """Returns the part of the cell that `until` selects, and fails at once on a traceback."""
    cell = page.locator(".jp-Notebook .jp-CodeCell").nth(index)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    traceback = cell.locator('[data-mime-type="application/vnd.jupyter.stderr"]:has(.ansi-red-fg)')
    expect(cell.locator(until).or_(traceback).first).to_be_visible()
    assert traceback.all_inner_texts() == []
    return cell.locator(until)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
