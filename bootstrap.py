"""Set this checkout up in `.venv`, then open JupyterLab on the tour (`lab`) or run every test (`test`).

Arguments after the command go to JupyterLab or to pytest. Only the standard library is needed to run this file.
"""

from __future__ import annotations  # so that an older Python gets as far as the message about its version

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


def install(extra: str) -> str:
    """Bring `.venv` up to date with the extra of this name, and return its Python."""
    python = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (python.exists() and shutil.which("pip", path=python.parent)):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")

    # The path counts too: an editable install still points at the old place after the checkout has moved.
    inputs = [bytes(ROOT), (ROOT / "pyproject.toml").read_bytes(), (ROOT / "constraints.txt").read_bytes()]
    digest = hashlib.sha256(b"\0".join(inputs)).hexdigest()
    stamp = VENV / "bootstrap-stamp"
    if not stamp.exists() or stamp.read_text() not in (f"{extra} {digest}", f"test {digest}"):  # test includes lab
        stamp.unlink(missing_ok=True)
        command = [str(python), "-m", "pip", "install", "--constraint", "constraints.txt", "--editable", f".[{extra}]"]
        subprocess.run(command, cwd=ROOT, check=True)
        stamp.write_text(f"{extra} {digest}")
    return str(python)


def find_chromium() -> str | None:
    """The browser that `WORKBENCH_CHROMIUM` names, else one on PATH. None leaves it to Playwright's own."""
    if chosen := os.environ.get("WORKBENCH_CHROMIUM"):
        return shutil.which(chosen) or sys.exit(f"WORKBENCH_CHROMIUM is {chosen!r}, which is not a program.")
    return next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)


def lab(python: str, arguments: list[str]) -> list[str]:
    # Jupyter refuses to start as root without this flag, and in a container root is often the only user.
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    # Unlike a file argument, default_url also puts the tour in the address that Jupyter prints.
    return [python, "-m", "jupyterlab", "--LabApp.default_url=/lab/tree/notebooks/tour.ipynb", *as_root, *arguments]


def test(python: str, arguments: list[str]) -> list[str]:
    if find_chromium() is None:
        subprocess.run([python, "-m", "playwright", "install", "chromium"], check=True)
    # Notebooks are committed without outputs, so nbval checks that every cell runs and compares nothing.
    return [python, "-m", "pytest", "--nbval-lax", "--nbval-current-env", *arguments]


def main() -> None:
    if sys.version_info < (3, 14):  # noqa: UP036 (nothing has checked the version yet)
        sys.exit(f"The workbench needs Python 3.14 or newer, and this is {sys.version.split()[0]}.")
    commands = {"lab": lab, "test": test}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-install", action="store_true", help="use this Python as it is, and leave .venv alone")
    parser.add_argument("command", choices=commands)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to JupyterLab or pytest")
    options = parser.parse_args()

    try:
        python = sys.executable if options.no_install else install(options.command)
        command = commands[options.command](python, options.arguments)
    except subprocess.CalledProcessError as error:
        sys.exit(f"Set-up stopped at: {' '.join(map(str, error.cmd))}\nSee docs/install.md.")

    os.chdir(ROOT)
    os.environ["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")])  # for `!pip` in cells
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(python, command)  # Ctrl-C and other signals then reach the program itself


if __name__ == "__main__":
    main()
