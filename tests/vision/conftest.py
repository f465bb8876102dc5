from functools import cache

import pytest
from pictures import colour_chats, make_seeing_model, stored
from stage_runs import run

from burnish.data.tokenization.chat import ChatFormat


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Return a function that gives an architecture's tiny model and its processor."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, make_seeing_model(name, folder)

    return make


@pytest.fixture(scope="session")
def pictures_data(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("pictures"), train=colour_chats(48), test=colour_chats(30, 100))


@pytest.fixture(scope="session")
def colour_namer(tmp_path_factory, seeing, pictures_data):
    """A model that names a picture's colour."""
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 10}}
    inputs = {"base": seeing("idefics3")[0], "data": pictures_data}
    return run("sft", settings, tmp_path_factory.mktemp("namer"), chat=ChatFormat(), **inputs).out / "model"
