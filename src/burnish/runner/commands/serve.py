"""`burnish serve`: run an OpenAI-compatible endpoint, with vLLM or with Transformers."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from burnish.data.records import PROMPT_TEMPLATE
from burnish.errors import BurnishError, UserError
from burnish.runner.commands.models import FinishedModel
from burnish.runner.launch.devices import find_devices
from burnish.runner.processes.lifecycle import stop_requests
from burnish.runner.processes.reaper import reaping
from burnish.system.servers import HOST, Server, choose_port, free_port, started

USUAL_PORT = 8000


def choose_engine(asked: str, allows_vllm: bool = True) -> str:
    """Return "vllm" or "transformers" for `--engine`, and raise an error if that engine is not installed."""
    has_gpu = find_devices("auto")[0].type == "cuda"
    engine = asked
    if asked == "auto":
        engine = "vllm" if allows_vllm and has_gpu and find_spec("vllm") else "transformers"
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
    if engine == "vllm" and model.is_gguf:
        raise UserError(f"{model.name} is a GGUF model, which llama.cpp runs. Leave out --engine.")
    with ExitStack() as undo:
        undo.enter_context(reaping())
        server = None
        if engine == "vllm" or not needs_own_decoding(model):
            engines_port = port if engine == "vllm" else free_port()
            server = undo.enter_context(_engine(model, name, engine, engines_port, logs / f"serve-{port}.log"))
            server.wait_until_up("/health", lambda: stops)
        if engine != "vllm" and not stops:
            undo.enter_context(_gateway(model, name, port, server, say))
        if not stops:
            runner = engine if server else "llama.cpp" if model.is_gguf else "burnish's sampler"
            say(f"Serving the model {name} with {runner} at http://{HOST}:{port}/v1. Ctrl-C stops it.")
            if (template := model.folder / PROMPT_TEMPLATE).is_file():
                say(f"It was trained on prompts of the form {template.read_text('utf-8')!r}. Send yours alike.")
            if engine == "vllm" and (constraint := model.generation.constraint()):
                say(f"vLLM does not know the model's constraint. Send it in `structured_outputs`: {constraint}")
        while not stops:
            if server:
                server.check_alive()
            time.sleep(0.2)


def needs_own_decoding(model: FinishedModel) -> bool:
    """Return whether only burnish's own samplers decode the model as it was measured."""
    return model.is_gguf or bool(model.generation.constraint())


@contextmanager
def _engine(model: FinishedModel, name: str, engine: str, port: int, log: Path) -> Iterator[Server]:
    """Run the server of vLLM or of Transformers."""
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
    with tempfile.TemporaryDirectory() as folder:
        # Both servers name a model by the path that they were given, so give them a link with the user's name for it.
        Path(folder, name).symlink_to(model.folder)
        with started(engine, port, command, os.environ | variables, log, Path(folder)) as server:
            yield server


@contextmanager
def _gateway(
    model: FinishedModel, name: str, port: int, upstream: Server | None, say: Callable[[str], None]
) -> Iterator[None]:
    """Run the gateway in a thread of this process."""
    import uvicorn

    from burnish.runner.commands.gateway import Gateway, RequestImages
    from burnish.runner.commands.local_model import local_model

    with ExitStack() as undo:
        images = RequestImages(Path(undo.enter_context(tempfile.TemporaryDirectory())))
        # Two, since a model that is ready for images may be unable to use the engine. Each loads when first asked.
        for_text, for_images = (undo.enter_context(local_model(model, say, store)) for store in (None, images.store))
        app = Gateway(name, for_text, model.generation, upstream.url if upstream else None, for_images, images).app()
        server = uvicorn.Server(uvicorn.Config(app, HOST, port, log_level="warning", timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise BurnishError(f"The server could not listen on port {port}.")
            time.sleep(0.05)
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()
