"""`burnish serve`: run an OpenAI-compatible endpoint, with vLLM or with Transformers."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from burnish.data.records import PROMPT_TEMPLATE
from burnish.errors import UserError
from burnish.runner.commands.models import FinishedModel
from burnish.runner.launch.devices import find_devices
from burnish.runner.processes.lifecycle import stop_requests
from burnish.runner.processes.reaper import reaping
from burnish.system.servers import HOST, choose_port, started

USUAL_PORT = 8000


def choose_engine(asked: str) -> str:
    """Return "vllm" or "transformers" for `--engine`, and raise an error if that engine is not installed."""
    has_gpu = find_devices("auto")[0].type == "cuda"
    engine = asked
    if asked == "auto":
        engine = "vllm" if has_gpu and find_spec("vllm") else "transformers"
    if engine == "vllm":
        extra, modules = "vllm", ["vllm"]
    else:
        extra, modules = "serve", ["openai", "fastapi"]
    if not all(find_spec(module) for module in modules):
        raise UserError(f"Serving with {engine} needs burnish's `{extra}` extra. Install burnish with that extra.")
    return engine


def serve_model(model: FinishedModel, engine: str, port: int | None, logs: Path, say: Callable[[str], None]) -> None:
    """Serve a model until a stop signal. Clients expect it at a fixed address, so a port that is taken is an error."""
    port = choose_port(port or USUAL_PORT, USUAL_PORT)
    stops = stop_requests()
    name = "".join(letter if letter.isalnum() or letter in "_-" else "-" for letter in model.name)
    module = "vllm.entrypoints.cli.main" if engine == "vllm" else "transformers.cli.transformers"
    command = [sys.executable, "-P", "-m", module, "serve", name, "--host", HOST, "--port", str(port)]
    if model.trust_remote_code:
        command.append("--trust-remote-code")
    variables = {}
    if engine == "vllm":
        from burnish.sampling.vllm.base import LOOPBACK

        variables = LOOPBACK
        if find_devices("auto")[0].type == "cpu":
            command += ["--enforce-eager", "--dtype", "float32"]
    with tempfile.TemporaryDirectory() as folder, reaping():
        # Both servers name a model by the path that they were given, so give them a link with the user's name for it.
        Path(folder, name).symlink_to(model.folder)
        with started(engine, port, command, os.environ | variables, logs / f"serve-{port}.log", Path(folder)) as server:
            server.wait_until_up("/health", lambda: stops)
            if not stops:
                say(f"Serving the model {name} with {engine} at {server.url}/v1. Ctrl-C stops it.")
                if (template := model.folder / PROMPT_TEMPLATE).is_file():
                    say(f"It was trained on prompts of the form {template.read_text('utf-8')!r}. Send yours alike.")
            while not stops:
                server.check_alive()
                time.sleep(0.2)
