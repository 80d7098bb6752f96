import pytest


@pytest.fixture(autouse=True)
def errors_in_panels_fail(request, caplog):
    """A panel shows an exception and carries on, so a test would pass. Fail it, unless it asks for `shown_errors`."""
    yield
    if "shown_errors" not in request.fixturenames:
        for record in caplog.get_records("call"):
            if record.name == "workbench_widgets":
                raise record.exc_info[1]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Panels write beside the notebook."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shown_errors(caplog):
    """Returns a function that lists the exceptions that panels have shown in this test."""
    return lambda: [record.exc_info[1] for record in caplog.records if record.name == "workbench_widgets"]
