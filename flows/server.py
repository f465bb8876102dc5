"""Provide a Prefect API: the user's own, or else a server on the workspace's database."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from burnish.system.servers import HOST, Server, free_port, started

HEALTH = "/api/health"
USUAL_PORT = 4200


def configured_api() -> str | None:
    """Return the URL that PREFECT_API_URL or the user's Prefect profile sets, if any."""
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def prefect_api(stores: Path, is_stopping: Callable[[], object]) -> Iterator[str]:
    """Yield the URL of an API for one run, starting a server without a UI if the user has none.

    Prefect's own temporary server would share our process group, so Ctrl-C would kill it too early.
    """
    if configured := configured_api():
        yield configured
        return
    api_only = {"PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1", "PREFECT__SERVER_FINAL": "1"}
    with _server(stores, free_port(), "prefect", api_only) as server:
        server.wait_until_up(HEALTH, is_stopping)
        yield f"{server.url}/api"


def whole_server(stores: Path, port: int) -> AbstractContextManager[Server]:
    """Return a context manager that runs a Prefect server with its UI and its scheduler."""
    # By default Prefect copies its pages into its own package, which may be read-only.
    ui_settings = {"PREFECT_UI_STATIC_DIRECTORY": str(stores / "prefect" / "ui"), "PREFECT_UI_API_URL": "/api"}
    ui_settings["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"  # its sign-up form would cover the first page
    return _server(stores, port, f"prefect-{port}", ui_settings)


def _server(stores: Path, port: int, log: str, settings: dict[str, str]) -> AbstractContextManager[Server]:
    home = stores / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    app = ["--factory", "prefect.server.api.server:create_app", "--host", HOST, "--port", str(port)]
    command = [sys.executable, "-P", "-m", "uvicorn", *app, "--log-level", "error"]
    environment = {"PREFECT_HOME": str(home), **os.environ, **settings}
    return started("Prefect", port, command, environment, stores / "logs" / f"{log}.log")
