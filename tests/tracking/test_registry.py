"""What the registry stores, how long it waits for a server, and which stores it refuses."""

import json
import os
import shutil
import socket
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest

from burnish.core.watch import Watch
from burnish.errors import BurnishError, Interrupted, UserError
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.store import open_client

ARTIFACTS, TIMEOUT = "/api/2.0/mlflow-artifacts/artifacts", "MLFLOW_HTTP_REQUEST_TIMEOUT"


@pytest.fixture
def short_calls(monkeypatch):
    monkeypatch.delenv(TIMEOUT, raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr("burnish.tracking.registry.CALL_SECONDS", 1)


@pytest.fixture
def slow_artifacts(tmp_path):
    """Serve MLflow's artifact API, taking longer over weights than `short_calls` allows a call."""
    served = tmp_path / "served"

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            if path.endswith(".safetensors"):
                time.sleep(1.3)
            return str(served / path.removeprefix(ARTIFACTS).lstrip("/"))

        def do_PUT(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            file = Path(self.translate_path(self.path))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            self.reply({})

        def do_GET(self):
            url = urlparse(self.path)
            if url.path == ARTIFACTS:
                files = (served / parse_qs(url.query)["path"][0]).glob("*")
                self.reply({"files": [{"path": file.name, "is_dir": file.is_dir()} for file in files]})
            else:
                super().do_GET()

        def reply(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{ARTIFACTS}/test"
        server.shutdown()


def registry_in(stores, artifacts, **options):
    client = open_client(stores)
    run_id = client.create_run(client.create_experiment("test", artifacts)).info.run_id
    return MlflowRegistry(stores, SimpleNamespace(run_id=lambda: run_id), **options)


def test_a_version_is_a_copy_of_weights_that_nobody_has_edited_meanwhile(tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "out") / "model.safetensors"
    original = weights.read_bytes()
    registry = registry_in(tmp_path, (tmp_path / "artifacts").as_uri(), check_inputs=Watch([weights]).check_inputs)
    weights.chmod(0o444)
    version = registry.version("test", registry.register("test", "0" * 64, weights.parent, "A card.", {}))
    registry.attach_folder(version, "adapter", weights.parent)

    weights.chmod(0o644)
    weights.write_bytes(original[:-1] + b"X")
    with pytest.raises(Interrupted, match="was edited while the stage ran"):
        registry.register("test", "1" * 64, weights.parent, "A card.", {})
    assert registry.versions("test") == [version]
    copies = list((tmp_path / "artifacts").rglob(weights.name))
    assert [file.read_bytes() for file in copies] == [original, original]
    assert all(file.stat().st_mode & 0o200 for file in copies), "or only root could repeat an upload after a kill"


def test_weights_may_take_longer_than_a_call_unless_the_user_sets_a_timeout(
    short_calls, slow_artifacts, tiny, tmp_path, monkeypatch
):
    registry, weights = registry_in(tmp_path, slow_artifacts), (tiny / "model.safetensors").read_bytes()
    version = registry.version("test", registry.register("test", "0" * 64, tiny, "A card.", {}))
    assert (registry.download(version, tmp_path / "model") / "model.safetensors").read_bytes() == weights
    registry.attach_folder(version, "adapter", tiny)
    assert (registry.fetch(version, "adapter", tmp_path) / "model.safetensors").read_bytes() == weights
    assert TIMEOUT not in os.environ, "a child process would take it for the user's"

    monkeypatch.setenv(TIMEOUT, "1")
    with pytest.raises(BurnishError, match="cannot be used"):
        registry.attach_folder(version, "adapter", tiny)
    assert os.environ[TIMEOUT] == "1"


def test_a_call_gives_up_on_a_silent_server(short_calls, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(BurnishError) as raised:
            MlflowRegistry(tmp_path).version("test", "champion")
    assert "read timeout=1)" in str(raised.value.__cause__)


def test_a_registry_without_aliases_is_refused_before_a_client_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "uc:http://127.0.0.1:1")
    with pytest.raises(UserError, match="MLFLOW_REGISTRY_URI names Unity Catalog"):
        MlflowRegistry(tmp_path).version("test", "champion")
