"""The real `datasets` client against a small Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    OLD: {"train.jsonl": b'{"prompt": "old"}\n', "test.jsonl": b'{"prompt": "held out"}\n'},
    NEW: {"train.jsonl": b'{"prompt": "new"}\n'},
}
# The client reads its address when it is imported, so it needs a process of its own.
CLIENT = """
import json, sys
from pathlib import Path
import datasets
from burnish.data.readers.read import read_source
from burnish.data.sources import Source
from burnish.errors import UserError

# Both would reach for servers other than ours.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

for settings, commit in json.loads(sys.argv[1]):
    try:
        rows = read_source(Source(**settings), Path(), commit)
        print(*(row.record["prompt"][0]["content"] for row in rows))
    except UserError as error:
        print(repr(error))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        commit = OLD if OLD in parts else NEW
        files = COMMITS[commit]
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        match parts:
            case ["api", "datasets", "acme", "chats"] | ["api", "datasets", "acme", "chats", "revision", _]:
                siblings = [{"rfilename": name} for name in files]
                self.reply({"id": "acme/chats", "sha": commit, "siblings": siblings}, commit)
            case ["api", "datasets", "acme", "chats", "tree", _]:
                self.reply(entries, commit)
            case ["api", "datasets", "acme", "chats", "paths-info", _]:
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                self.reply([entry for entry in entries if entry["path"] in asked], commit)
            case ["datasets", "acme", "chats", "resolve", _, name] if name in files:
                self.reply(files[name], commit)
            case _:
                self.reply({}, commit, error="EntryNotFound" if "chats" in parts else "RepoNotFound")

    do_HEAD = do_POST = do_GET

    def reply(self, content, commit, error=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(404 if error else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_hub_source_is_read_at_its_commit(address, tmp_path):
    chats = {"hub": "acme/chats"}
    requests = [
        (chats, OLD),
        (chats, NEW),
        (chats | {"into": "test"}, OLD),
        (chats | {"split": "tset"}, OLD),
        ({"hub": "acme/absent"}, OLD),
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    ours = {
        "HF_ENDPOINT": address,
        "HF_HOME": str(tmp_path),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
    result = subprocess.run(command, env=inherited | ours | quiet, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *read, wrong_split, absent = result.stdout.splitlines()
    assert read == ["old", "new", "held out"]
    assert "Did you mean test?" in wrong_split
    assert "acme/absent: the dataset cannot be loaded" in absent
