import pytest

from tests.reference.checkpoints import write_tiny
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def oracle(tiny_model):
    return Oracle(tiny_model)
