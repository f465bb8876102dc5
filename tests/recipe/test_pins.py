"""Against a small Hub of our own, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from workspaces import Shell

RECIPE = """\
model: team/model
stages:
  data: {kind: prepare, sources: [{hub: team/rows}]}
  sft:  {kind: sft, data: data}
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        known = "/team/model/" in self.path or "/team/rows" in self.path
        body = json.dumps({"id": "team/rows", "sha": self.server.commit}).encode()
        self.send_response(self.server.faults.pop() if self.server.faults else 200 if known else 404)
        for name, value in {
            "X-Repo-Commit": self.server.commit,
            "ETag": '"1"',
            "Content-Length": len(body),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit, server.faults, server.asked = "a" * 40, [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def shell(tmp_path, hub):
    shell = Shell(tmp_path, {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": None})
    shell.write("params/mine.yaml", RECIPE)
    return shell


def pins(shell):
    lock = json.loads(shell.read("params/mine.lock"))
    return lock["model"]["team/model"][0], lock["dataset"]["team/rows"][0]


def refresh(shell, *name):
    """Pins are resolved before the stage's name is looked up, so nothing runs."""
    return shell("burnish", "run", "--refresh", *name, "--stage", "none", status=2)


def test_pins_hold_until_they_are_refreshed(shell, hub):
    hub.faults = [503, 429]
    assert "Trying again" in shell("burnish", "plan")
    assert json.loads(shell.read("out/mine/plan/sft.json"))["inputs"]["base"] == {
        "hub": "team/model",
        "commit": "a" * 40,
    }
    hub.commit, hub.asked = "b" * 40, []
    shell("burnish", "plan")
    assert (pins(shell), hub.asked) == (("a", "a"), [])

    refresh(shell, "team/rows")
    assert pins(shell) == ("a", "b")
    hub.commit = "c" * 40
    refresh(shell)
    assert pins(shell) == ("c", "c")
    assert "Did you mean team/model?" in refresh(shell, "team/modle")


def test_a_missing_model_is_the_users_mistake_and_is_not_tried_again(shell, hub):
    shell.edit("params/mine.yaml", "team/model", "team/absent")
    assert shell("burnish", "run", status=2).startswith(
        "params/mine.yaml:1: model is team/absent, which is not a stage, a folder or a model"
    )
    assert len(hub.asked) == 1
