"""Every release opens and resumes the runs in `fixtures/runs_format*`. Never write those files again."""

import shutil
from pathlib import Path

import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import workbench as wb

pytestmark = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture(autouse=True)
def _copy(version, _in_a_folder_of_its_own):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"runs_format{version}", "runs")
    for file in Path("runs").glob("evaluated-*/0/artifacts/*.h5"):
        file.chmod(0o444)  # that is a memmap's seal, which git does not keep


def test_a_run_that_was_evaluated_after_a_resume_shows_its_training():
    row = wb.list_runs().iloc[0]
    assert row[["status", "step", "loss", "accuracy"]].tolist() == ["finished", 2, 1, 0.5]
    run = wb.open_run(row["path"])
    assert_array_equal(run.history()[["loss", "accuracy"]].to_dataarray(), [[3, 2, 1], [0.5, nan, nan]])
    assert (run.load("plot").svg, run.load("plot").png[:4]) == ("<svg/>", b"\x89PNG")
    with wb.Run({"name": "evaluated"}, resume=True) as run:
        run.memmap("counts", 3, dtype="int16")[2] = 8
    assert_array_equal([run.load("counts", 0), run.load("counts")], [[nan, 7, nan], [nan, 7, 8]])


def test_a_killed_run_goes_on():
    run = wb.Run({"name": "killed"}, resume=True)
    assert (run.status, run.history()["vector"].values.tolist()) == ("killed", [[1, 2]])
    with run:
        run.log(1, loss=0.5)
        run.memmap("rows", 2)[1] = 5
    assert run.history()["loss"].values.tolist() == [1.5, 0.5]
    assert run.load("rows").values.tolist() == [4, 5]
