"""Two processes sweep as the ranks of a split model do. A folder stands for torch's store, which saves importing it."""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import workbench as wb
from workbench import ranks


class Folder:
    def set(self, key, value):
        (draft := Path(f"draft{os.getpid()}")).write_bytes(value)
        draft.rename(key.replace("/", "-"))

    def get(self, key):
        file, deadline = Path(key.replace("/", "-")), time.monotonic() + 60
        while not file.exists():
            assert time.monotonic() < deadline, key
            time.sleep(0.01)
        return file.read_bytes()


def as_rank(rank, loads_inside):
    store, made = Folder(), []
    group = SimpleNamespace(get_group_store=lambda: store, rank=lambda: rank)

    def train(run):
        made.append(lr := run.config["lr"])
        store.set(f"at {len(made)} {rank}", b"")
        store.get(f"at {len(made)} {1 - rank}")  # as a pass does, it waits for the other
        ranks.join(group)
        if lr == 2:
            raise RuntimeError("diverged")
        return {"score": 10 * lr}

    if not loads_inside:
        ranks.join(group)
    if rank:
        store.get("at 1 0")  # rank 0's first run is under way
    warnings.simplefilter("ignore")
    tables = [wb.sweep(train, {}, {"lr": [1, 3, 2]}) for _ in range(2)]
    with pytest.raises(ValueError, match="client="):
        wb.sweep(train, {}, {"lr": [1]}, client=object())
    print(json.dumps([made, [table[["status", "path"]].values.tolist() for table in tables]]))


@pytest.mark.parametrize("loads_inside", [False, True])
def test_ranks_make_and_skip_the_same_runs(tmp_path, loads_inside):
    options = {"cwd": tmp_path, "env": os.environ | {"WORLD_SIZE": "2"}, "stdout": subprocess.PIPE}
    both = [subprocess.Popen([sys.executable, __file__, str(rank), "x" * loads_inside], **options) for rank in (0, 1)]
    first, second = (json.loads(process.communicate()[0]) for process in both)
    assert first == second
    assert first[0] == [1, 3, 2, 2]
    assert [status for status, _ in first[1][1]] == ["finished", "finished", "failed"]
    assert sorted(wb.list_runs(tmp_path / "runs")["lr"]) == [1, 2, 2, 3]


if __name__ == "__main__":
    as_rank(int(sys.argv[1]), bool(sys.argv[2]))
