import random
import subprocess
import sys
import time

import numpy as np
import pytest

import workbench as wb

LOOP = """
import os, sys, time, traceback, workbench as wb
from workbench.runs import writer
wb.Run, wb.list_runs
writer._JOURNAL_BYTES = 3000
for line in sys.stdin:  # a child for each line: forking saves importing it all again
    if child := os.fork():
        print("child", child, flush=True)
        print("ended", os.waitpid(child, 0)[1], flush=True)
        continue
    time.sleep(0.01)
    run = wb.Run({}, resume=True)
    rows = run.memmap("rows", (50, 4))
    for step in range((run.info["step"] or -1) + 1, 10**6):
        run.log(step, x=step, vector=[step] * 3)
        rows[step % 50] = step % 50
        if step % 20 == 0:
            run.save("array", [step])
        os.write(1, b"logged %d\\n" % step)
"""


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, **options)


def test_after_kills_at_random_times_all_that_was_logged_opens():
    chance, logged = random.Random(0), -1
    with python(LOOP, stdin=subprocess.PIPE) as parent:
        for kill in range(25):
            print(file=parent.stdin, flush=True)
            child = parent.stdout.readline().split()[1]
            if kill % 5 == 0:
                logged = int(parent.stdout.readline().split()[1])
                live = wb.open_run(wb.list_runs().path[0])
                assert live.status == "running"
                assert live.history("x").sizes["step"] > logged
                if not kill:
                    with pytest.raises(OSError, match="Another process"):
                        wb.Run({}, resume=True).log(0, x=0)
            time.sleep(chance.uniform(0, 0.15))
            subprocess.run(["sh", "-c", f"kill -9 {child}"], check=True)
            while (line := parent.stdout.readline().split())[0] == "logged":
                logged = int(line[1])
            assert line == ["ended", "9"]
            run = wb.Run({}, resume=True)
            history, rows = run.history(), run.load("rows").values
            assert run.status == "killed"
            assert history["x"].values.tolist() == list(range(history.sizes["step"]))
            assert history.sizes["step"] > logged
            assert (history["vector"] == history["x"]).all()
            assert ((rows == np.arange(50)[:, None]) | np.isnan(rows)).all()
            assert run.load("array").item() >= logged - 20


def test_processes_that_start_at_once_get_separate_attempts():
    code = "import workbench as wb; Run = wb.Run; print(flush=True); input(); [Run({}).close() for _ in range(15)]"
    processes = [python(code, stdin=subprocess.PIPE) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate() and process.returncode for process in processes] == [0, 0]
    assert sorted(wb.list_runs()["attempt"]) == list(range(30))


@pytest.mark.parametrize(
    ("ending", "status"), [("", "finished"), ("1 / 0", "failed"), ("import sys; sys.exit(1)", "interrupted")]
)
def test_a_script_need_not_close_its_run(ending, status):
    python(f"import workbench as wb\nrun = wb.Run({{}})\nrun.log(4, x=2)\n{ending}").communicate()
    assert wb.list_runs()[["status", "step", "x"]].values.tolist() == [[status, 4, 2]]
