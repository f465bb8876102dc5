"""The Prefect API for a run: the user's, or else a server that lasts as long as the run."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import BurnishError

_START_SECONDS = 300
# Never through a proxy.
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def prefect_api(stores: Path, is_stopping: Callable[[], object]) -> Iterator[str]:
    """Prefect's own temporary server shares our process group, so Ctrl-C would kill it before the flow ends."""
    from prefect.settings import get_current_settings

    if configured := get_current_settings().api.url:
        yield configured
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    home = stores / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    log = stores / "logs" / "prefect.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    app = ["--factory", "prefect.server.api.server:create_app", "--host", "127.0.0.1", "--port", str(port)]
    environment = {
        "PREFECT_HOME": str(home),
        **os.environ,
        "PREFECT_UI_ENABLED": "0",
        "PREFECT__SERVER_EPHEMERAL": "1",
        "PREFECT__SERVER_FINAL": "1",
    }
    with log.open("w") as file:
        command = [sys.executable, "-P", "-m", "uvicorn", *app, "--log-level", "error"]
        server = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        url = f"http://127.0.0.1:{port}/api"
        deadline = time.monotonic() + _START_SECONDS
        while not (_answers(f"{url}/health") or is_stopping()):
            if server.poll() is not None or time.monotonic() > deadline:
                raise BurnishError(f"Prefect's server did not start. Its log is {log}.")
            time.sleep(0.2)
        yield url
    finally:
        server.terminate()
        try:
            server.wait(15)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _answers(url: str) -> bool:
    try:
        with _LOOPBACK.open(url, timeout=5):
            return True
    except OSError:
        return False
