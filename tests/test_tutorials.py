import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
command = EntryPoint("", PROJECT["project"]["scripts"]["workbench-tutorials"], "").load()


def test_it_copies_what_the_wheel_holds_and_keeps_edits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command([])
    patterns = [x[1:] for x in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["include"] if "notebooks" in x]
    shipped = {path.name: path.read_bytes() for pattern in patterns for path in ROOT.glob(pattern)}
    assert {path.name: path.read_bytes() for path in Path("tutorials").iterdir()} == shipped
    Path("tutorials/tour.ipynb").write_text("mine")
    Path("tutorials/prose.csv").unlink()
    command(["tutorials"])
    assert Path("tutorials/tour.ipynb").read_text() == "mine"
    assert Path("tutorials/prose.csv").read_bytes() == shipped["prose.csv"]
    assert "Kept your own tour.ipynb." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Name another folder"):
        command(["tutorials/tour.ipynb"])


def test_the_tutorials_need_nothing_else_of_the_checkout(tmp_path):
    command([str(tmp_path)])
    for notebook in tmp_path.glob("*.ipynb"):
        text = notebook.read_text(encoding="utf-8")
        assert not re.findall(r"\.\./\w+|(?:from|import) (?:tests|benchmarks|bootstrap)\b", text), notebook.name
        assert all((tmp_path / target).exists() for target in re.findall(r"\]\((?!http)([^)#]+)", text)), notebook.name
