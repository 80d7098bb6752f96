"""Fails a tutorial's cell that prints in red, as part of nbval's one run of the notebooks."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    red = [
        out.get("text") or out["evalue"] for out in item.test_outputs if out.get("name") == "stderr" or "ename" in out
    ]
    if red:
        item.raise_cell_error("Jupyter shows this output in red", "\n".join(red))
    return result
