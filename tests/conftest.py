import gc
import os
import sys
from pathlib import Path

import pytest

from burnish.system.environment import turn_off_usage_reports

pytest_plugins = ["cli_fixtures", "shell_fixtures"]

# Two workers share the cores, and tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "DVC_ROOT", "RAY_ADDRESS"):
    os.environ.pop(name, None)
turn_off_usage_reports()


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs, so that the other tests give the same results on every machine."""
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The longest tests run the smoke recipe. They go first, so that no worker is left idle at the end."""
    items.sort(key=lambda item: "smoke_recipe" not in item.name)


def pytest_collection_finish():
    """Keep what has been imported out of the garbage collection that ends each training run."""
    gc.freeze()


@pytest.fixture
def activate(tmp_path):
    """Yield a function that activates a plugin file with the given text, until the test ends."""
    from burnish import plugins

    def call(text):
        (tmp_path / "mine.py").write_text(text)
        plugins.activate(tmp_path, ["mine.py"])

    yield call
    plugins.activate(tmp_path, [])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The smoke recipe's random model."""
    from stage_runs import make_model

    folder = tmp_path_factory.mktemp("tiny")
    make_model(folder)
    return folder


@pytest.fixture(scope="session")
def requests_data(tmp_path_factory):
    from stage_runs import painting_rows, store

    rows = painting_rows()
    return store(tmp_path_factory.mktemp("requests"), train=rows[:104], validation=rows[104:124], test=rows[124:])


@pytest.fixture(scope="session")
def pairs_data(tmp_path_factory):
    from stage_runs import painting_pairs, store

    return store(tmp_path_factory.mktemp("pairs"), train=painting_pairs()[:48])


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, tiny, requests_data):
    """A model that knows the answers' format, and often gets their fields wrong."""
    from stage_runs import run

    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 8, "warmup_steps": 0}}
    return run("sft", settings, tmp_path_factory.mktemp("tuned"), base=tiny, data=requests_data).out / "model"


@pytest.fixture(scope="session")
def inputs(tmp_path_factory, tiny, tuned, requests_data, pairs_data):
    """For a kind. The pairs' lengths differ widely, and so do the ranks' counts of distinct tokens."""
    from stage_runs import painting_pairs, painting_rows, store

    steps = [
        {"prompt": one["prompt"], "completions": ["Paint", one["rejected"][0]["content"]], "labels": [True, i % 2 == 0]}
        for i, one in enumerate(painting_pairs()[:24])
    ]
    data = dict.fromkeys(("reward", "dpo", "kto", "orpo", "cpo", "bco"), pairs_data)
    data["prm"] = store(tmp_path_factory.mktemp("steps"), train=steps)
    rewarded = [row | {"reward": float("red" in row["messages"][1]["content"])} for row in painting_rows()[:104]]
    data["ilql"] = store(tmp_path_factory.mktemp("rewarded"), train=rewarded)
    return lambda kind: {"base": tuned, "tiny": tiny, "data": data.get(kind, requests_data)}


@pytest.fixture(scope="session")
def colours_data(tmp_path_factory):
    from labelling import colour_rows
    from stage_runs import store

    rows = colour_rows()
    return store(tmp_path_factory.mktemp("colours"), train=rows[:104], validation=rows[104:124], test=rows[124:])


@pytest.fixture(scope="session")
def labeller(tmp_path_factory, tiny, colours_data):
    """A model that names the colour in a request."""
    from labelling import LEARNS
    from stage_runs import run

    return run("sft", LEARNS, tmp_path_factory.mktemp("labeller"), base=tiny, data=colours_data).out / "model"
