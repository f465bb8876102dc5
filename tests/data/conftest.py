import pytest
from data_files import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)
