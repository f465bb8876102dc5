"""Call the user's hooks, each a webhook or a shell command, on a failure, a promotion or a refusal."""

import os
import re
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from burnish.errors import BurnishError, UserError
from burnish.recipe.graph import Graph
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.repo import dvc_environment
from burnish.runner.processes.reaper import unmarked
from burnish.system.retries import with_retries
from burnish.system.secrets import redact
from burnish.system.storage import read_json, write_text
from burnish.system.strings import map_strings, shortened, storable

_COMMAND_SECONDS = 600
_WEBHOOK_SECONDS = 30
# Linux starts no command with a variable of over 128 KB, and chat services refuse far shorter messages.
_LONGEST_TEXT = 2000
# The event for each outcome in a gate's receipt.
_EVENTS = {"promoted": "promotion", "refused": "refusal"}


@dataclass(frozen=True)
class Hooks:
    """The hooks for each event. A hook is a URL, a shell command, or `$NAME` for a variable that holds either."""

    failure: Sequence[str] = ()
    promotion: Sequence[str] = ()
    refusal: Sequence[str] = ()

    def verify(self) -> None:
        """Raise a `UserError` if a hook names an environment variable that is not set."""
        for hook in (*self.failure, *self.promotion, *self.refusal):
            _expanded(hook)

    def call(self, event: str, facts: dict[str, Any], root: Path, note: Callable[[str], None]) -> list[str]:
        """Call each hook of an event, even if an earlier one fails, and return a message for each that failed."""
        body = _cleaned({"event": event, **facts})
        faults = []
        for hook in getattr(self, event):
            try:
                target = _expanded(hook)
                if target.startswith(("http://", "https://")):
                    _post(target, body, note)
                else:
                    _run(hook, body, root)  # unexpanded, so that its errors do not show what the variable holds
            except BurnishError as error:
                faults.append(f"The {event} hook failed: {error}")
        return faults


@dataclass(frozen=True)
class HookEvent:
    """A failure, promotion or refusal that is to be sent to the hooks."""

    event: str  # the name of a field of `Hooks`
    text: str
    facts: dict[str, Any] = field(default_factory=dict)
    # The file that marks a verdict as pending. It is deleted once the hooks were called.
    pending_marker: Path | None = None

    def payload(self, recipe: str) -> dict[str, Any]:
        """Return what is sent about the event."""
        return _cleaned({"recipe": recipe, "text": self.text, **self.facts})


def failure_event(recipe: str, error: Exception) -> HookEvent:
    """Return the event for a run that `error` has ended."""
    return HookEvent("failure", f"{recipe} failed: {error}")


def _cleaned(facts: dict[str, Any]) -> dict[str, Any]:
    return map_strings(lambda text: shortened(storable(redact(text)), _LONGEST_TEXT), facts)


def mark_pending(workspace: Workspace, run_uid: str) -> None:
    """Record that a gate reached a verdict in this workspace, and that the hooks are still to be called for it.

    A verdict that was pulled from another clone has no such mark, since that clone has called its own hooks.
    """
    write_text(_pending_marker(workspace, run_uid), "")


def _pending_marker(workspace: Workspace, run_uid: str) -> Path:
    return workspace.state / "untold" / run_uid


def pending_verdicts(graph: Graph) -> Iterator[HookEvent]:
    """Yield an event for each verdict for which the hooks are still to be called.

    They are read from the receipts on disk. So if a run is killed before its hooks fire, the next run fires them.
    """
    workspace = graph.recipe.workspace
    for job in graph.gates():
        if not all((workspace.root / path).exists() for path in job.outs):
            continue
        receipt = read_json(workspace.root / job.receipt)
        manifest = read_json(workspace.root / job.spec.folder / "manifest.json")
        marker = _pending_marker(workspace, manifest["run_uid"])
        if receipt.get("outcome") in _EVENTS and marker.exists():
            facts = {name: receipt[name] for name in ("name", "version", "candidate")}
            yield HookEvent(_EVENTS[receipt["outcome"]], f"{graph.recipe.name}: {receipt['summary']}", facts, marker)


def dispatch(
    news: list[HookEvent],
    hooks: Hooks,
    workspace: Workspace,
    recipe: str,
    say: Callable[[str], None],
    announce: Callable[[HookEvent], None] = lambda _: None,
) -> bool:
    """Call `announce` and the hooks for each event, and return whether any hook failed.

    When a promotion or refusal hook fails, the failure hooks are called too.
    """
    has_failed = False
    queue = deque(news)
    while queue:
        event = queue.popleft()
        announce(event)
        for fault in hooks.call(event.event, event.payload(recipe), workspace.root, say):
            say(fault)
            has_failed = True
            if event.event != "failure":
                queue.append(HookEvent("failure", f"{recipe}: {fault}"))
        if event.pending_marker:
            event.pending_marker.unlink(missing_ok=True)
    return has_failed


def _expanded(hook: str) -> str:
    """Return the variable's value for a hook of the form `$NAME`, and any other hook as it is."""
    if not re.fullmatch(r"\$\w+", hook):
        return hook
    value = os.environ.get(hook[1:])
    if not value:
        raise UserError(f"A hook is {hook}, and that environment variable is not set. Set it to a URL or a command.")
    return value


def _post(url: str, body: dict[str, Any], note: Callable[[str], None]) -> None:
    """Post the event to a webhook as JSON. Messages name only the host, since a webhook's path is its secret."""
    import httpx

    def post() -> None:
        httpx.post(url, json=body, timeout=_WEBHOOK_SECONDS).raise_for_status()

    try:
        host = urlsplit(url).hostname
        with_retries(post, f"call {host}", note)
    except httpx.HTTPStatusError as error:
        raise BurnishError(f"{host} answered {error.response.status_code}.") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise BurnishError(f"its address cannot be used ({type(error).__name__}).") from None


def _run(command: str, body: dict[str, Any], root: Path) -> None:
    """Run a shell command with the event in `BURNISH_*` variables.

    A server that the command starts must outlive the run. So it writes to a file instead of a pipe of ours, and is not
    marked for the reaper.
    """
    variables = {f"BURNISH_{name.upper()}": str(value) for name, value in body.items() if value is not None}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            status = subprocess.call(
                _expanded(command),
                shell=True,
                cwd=root,
                env=unmarked(dvc_environment(**variables)),
                timeout=_COMMAND_SECONDS,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise BurnishError(f"`{command}` took more than {_COMMAND_SECONDS} s.") from None
        except OSError as error:
            raise BurnishError(f"`{command}` could not be started: {error.strerror}.") from None
        output.seek(0)
        if status:
            raise BurnishError(f"`{command}` ended with status {status}. {output.read()[-500:]}".strip())
