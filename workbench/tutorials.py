"""Copy the tutorial notebooks into a folder. A file that is there already is never replaced."""

import argparse
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).parent
_SUFFIXES = (".ipynb", ".csv", ".json")  # those that pyproject.toml puts in the wheel


def originals() -> list[Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    folder = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"
    return sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES)


def copy_into(folder: Path) -> list[str]:
    """Returns the names of the files that were there, and differ from the originals."""
    folder.mkdir(parents=True, exist_ok=True)
    differing = []
    for original in originals():
        content, target = original.read_bytes(), folder / original.name
        try:
            with target.open("xb") as file:
                file.write(content)
        except FileExistsError:
            if not target.is_file() or target.read_bytes() != content:
                differing.append(original.name)
    return differing


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="workbench-tutorials", description=__doc__)
    parser.add_argument("folder", nargs="?", default="tutorials", type=Path, help="by default, %(default)s")
    folder = parser.parse_args(arguments).folder.expanduser()
    try:
        differing = copy_into(folder)
    except OSError as error:
        sys.exit(f"Cannot copy the tutorials into {folder}: {error}. Name another folder.")
    if differing:
        print(f"Kept your own {', '.join(differing)}. For a fresh copy, rename yours or name another folder.")
    print(f"The tutorials are in {folder}. Start with the tour:\n")
    if missing := [name for name in ("jupyterlab", "ipywidgets", "anywidget") if find_spec(name) is None]:
        print(f"    pip install {' '.join(missing)}")
    print(f"    jupyter lab {shlex.quote(str(folder / 'tour.ipynb'))}")
