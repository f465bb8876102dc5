"""`burnish serve`: an OpenAI-compatible endpoint, from vLLM or from Transformers."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from burnish.errors import UserError
from burnish.runner.commands.models import FinishedModel
from burnish.runner.launch.devices import find_devices
from burnish.runner.processes.lifecycle import stop_requests
from burnish.runner.processes.reaper import reaping
from burnish.system.servers import HOST, choose_port, started

USUAL_PORT = 8000


def choose_engine(asked: str) -> str:
    has_gpu = find_devices("auto")[0].type == "cuda"
    engine = asked if asked != "auto" else "vllm" if has_gpu and find_spec("vllm") else "transformers"
    needs, extra = (["vllm"], "vllm") if engine == "vllm" else (["openai", "fastapi"], "serve")
    if not all(map(find_spec, needs)):
        raise UserError(f"Serving with {engine} needs burnish's `{extra}` extra. Install it.")
    return engine


def serve_model(model: FinishedModel, engine: str, port: int | None, logs: Path, say: Callable[[str], None]) -> None:
    """Until a signal. Clients expect it at one address, so a taken port is an error."""
    port, stops = choose_port(port or USUAL_PORT, USUAL_PORT), stop_requests()
    name = "".join(letter if letter.isalnum() or letter in "_-" else "-" for letter in model.name)
    module = "vllm.entrypoints.cli.main" if engine == "vllm" else "transformers.cli.transformers"
    command = [sys.executable, "-P", "-m", module, "serve", name, "--host", HOST, "--port", str(port)]
    command += ["--trust-remote-code"] * model.trust_remote_code
    extra = {}
    if engine == "vllm":
        from burnish.sampling.vllm.base import LOOPBACK

        extra = LOOPBACK
        command += ["--enforce-eager", "--dtype", "float32"] if find_devices("auto")[0].type == "cpu" else []
    with tempfile.TemporaryDirectory() as folder, reaping():
        # Both servers call a model by the path that they were given.
        Path(folder, name).symlink_to(model.folder)
        with started(engine, port, command, os.environ | extra, logs / f"serve-{port}.log", Path(folder)) as server:
            server.wait_until_up("/health", lambda: stops)
            if not stops:
                say(f"Serving the model {name} with {engine} at {server.url}/v1. Ctrl-C stops it.")
            while not stops:
                server.check_alive()
                time.sleep(0.2)
