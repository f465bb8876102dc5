import pytest
from games import asks_to_paint, train_painter


@pytest.fixture(scope="session")
def asks(tmp_path_factory):
    return asks_to_paint(tmp_path_factory.mktemp("asks"))


@pytest.fixture(scope="session")
def painter(tmp_path_factory, tiny):
    return train_painter(tmp_path_factory.mktemp("painter"), tiny)
