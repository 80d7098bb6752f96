import pytest

import workbench as wb
from tests.serving.served import HOOKS, client_of, small_model


@pytest.fixture(scope="session")
def model():
    return small_model()


@pytest.fixture(scope="module")
def server(model):
    with wb.serve(model, HOOKS, name="plain") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as made:
        yield made
