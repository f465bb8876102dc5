"""Tell the outside of a failure, a promotion or a refusal, by a webhook or a command."""

import os
import re
import subprocess
import tempfile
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

_COMMAND_SECONDS, _WEBHOOK_SECONDS = 600, 30
# Linux starts no command with a variable of over 128 KB, and chat services refuse far shorter messages.
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Hooks:
    """Each target is a URL, a shell command, or `$NAME` for the one that an environment variable holds."""

    failure: Sequence[str] = ()
    promotion: Sequence[str] = ()
    refusal: Sequence[str] = ()

    def verify(self) -> None:
        for target in (*self.failure, *self.promotion, *self.refusal):
            _expanded(target)

    def call(self, event: str, facts: dict[str, Any], root: Path, note: Callable[[str], None]) -> list[str]:
        """What went wrong. One target's fault does not keep the news from the others."""
        body = map_strings(lambda text: shortened(storable(redact(text)), _LONGEST_TEXT), {"event": event, **facts})
        faults = []
        for target in getattr(self, event):
            try:
                is_url = _expanded(target).startswith(("http://", "https://"))
                _post(_expanded(target), body, note) if is_url else _run(target, body, root)
            except BurnishError as error:
                faults.append(f"The {event} hook failed: {error}")
        return faults


def _expanded(target: str) -> str:
    if re.fullmatch(r"\$\w+", target) and not os.environ.get(target[1:]):
        raise UserError(f"A hook is {target}, and that environment variable is not set.")
    return os.environ[target[1:]] if re.fullmatch(r"\$\w+", target) else target


def _post(url: str, body: dict[str, Any], note: Callable[[str], None]) -> None:
    """Messages name only the host, since a webhook's path is its secret."""
    import httpx

    try:
        host = urlsplit(url).hostname
        with_retries(
            lambda: httpx.post(url, json=body, timeout=_WEBHOOK_SECONDS).raise_for_status(), f"call {host}", note
        )
    except httpx.HTTPStatusError as error:
        raise BurnishError(f"{host} answered {error.response.status_code}.") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise BurnishError(f"its address cannot be used ({type(error).__name__}).") from None


def _run(command: str, body: dict[str, Any], root: Path) -> None:
    """A server that it starts is meant to stay, so it gets no pipe of ours, and no reaper knows it."""
    facts = {f"BURNISH_{name.upper()}": str(value) for name, value in body.items() if value is not None}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stdout": output,
            "stderr": output,
            "start_new_session": True,
        }
        try:
            status = subprocess.call(
                _expanded(command),
                shell=True,
                cwd=root,
                env=unmarked(dvc_environment(**facts)),
                timeout=_COMMAND_SECONDS,
                **options,
            )
        except subprocess.TimeoutExpired:
            raise BurnishError(f"`{command}` took more than {_COMMAND_SECONDS} s.") from None
        except OSError as error:
            raise BurnishError(f"`{command}` could not be started: {error.strerror}.") from None
        output.seek(0)
        if status:
            raise BurnishError(f"`{command}` ended with status {status}. {output.read()[-500:]}".strip())


_EVENTS = {"promoted": "promotion", "refused": "refusal"}


@dataclass(frozen=True)
class HookEvent:
    event: str
    text: str
    facts: dict[str, Any] = field(default_factory=dict)
    untold: Path | None = None  # deleted once the hooks have heard


def mark_pending(workspace: Workspace, run_uid: str) -> None:
    """Note that a verdict was reached here. One that was pulled from another clone has been announced there."""
    write_text(_untold(workspace, run_uid), "")


def _untold(workspace: Workspace, run_uid: str) -> Path:
    return workspace.state / "untold" / run_uid


def pending_verdicts(graph: Graph) -> Iterator[HookEvent]:
    """From the receipts, so that one which a kill kept from the hooks reaches them with the next run."""
    workspace = graph.recipe.workspace
    for job in graph.gates():
        if all((workspace.root / path).exists() for path in job.outs):
            receipt = read_json(workspace.root / job.receipt)
            manifest = read_json(workspace.root / job.spec.folder / "manifest.json")
            untold = _untold(workspace, manifest["run_uid"])
            if receipt.get("outcome") in _EVENTS and untold.exists():
                facts = {name: receipt[name] for name in ("name", "version", "candidate")}
                yield HookEvent(
                    _EVENTS[receipt["outcome"]], f"{graph.recipe.name}: {receipt['summary']}", facts, untold
                )


def dispatch(
    news: list[HookEvent], hooks: Hooks, workspace: Workspace, recipe: str, say: Callable[[str], None]
) -> bool:
    """Whether a hook failed. That is news too."""
    has_failed = False
    for one in news:
        for fault in hooks.call(one.event, {"recipe": recipe, "text": one.text, **one.facts}, workspace.root, say):
            say(fault)
            has_failed = True
            if one.event != "failure":
                news.append(HookEvent("failure", f"{recipe}: {fault}"))
        if one.untold:
            one.untold.unlink(missing_ok=True)
    return has_failed
