import subprocess
import sys

import pytest

import bootstrap


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """A checkout of its own, in which pip only notes the extra that it was asked for."""
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).write_text("")
    asked = []
    monkeypatch.setattr(bootstrap, "ROOT", tmp_path)
    monkeypatch.setattr(bootstrap, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(bootstrap.venv, "create", lambda path, **_: path.mkdir(exist_ok=True))
    monkeypatch.setattr(subprocess, "run", lambda command, **_: asked.append(command[-1]))
    return asked


def test_installs_only_when_something_changed(installs):
    for extra in ("lab", "lab", "test", "lab", "test"):
        bootstrap.install(extra)
    assert installs == [".[lab]", ".[test]"]
    (bootstrap.ROOT / "constraints.txt").write_text("numpy==2.0")
    bootstrap.install("test")
    assert len(installs) == 3


def test_a_failed_install_is_tried_again(installs, monkeypatch):
    def fail(command, **_):
        raise subprocess.CalledProcessError(1, command)

    with monkeypatch.context() as broken:
        broken.setattr(subprocess, "run", fail)
        broken.setattr(sys, "argv", ["bootstrap.py", "lab"])
        with pytest.raises(SystemExit, match=r"Set-up stopped at: .* pip install"):
            bootstrap.main()
    bootstrap.install("lab")
    assert installs == [".[lab]"]


def test_the_chromium_setting_wins_and_must_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CHROMIUM", sys.executable)
    assert bootstrap.find_chromium() == sys.executable
    monkeypatch.setenv("WORKBENCH_CHROMIUM", str(tmp_path / "nothing"))
    with pytest.raises(SystemExit, match="not a program"):
        bootstrap.find_chromium()
