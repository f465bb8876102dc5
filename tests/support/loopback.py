"""A small JSON server on loopback, for the other end of a webhook, a judge or an upload."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def listening(respond=lambda request: (200, {})):
    """Gives its `url`, and the `requests` so far. `respond` gives a status, a JSON value and perhaps headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            lines = [json.loads(line) for line in body.splitlines()] or [None]
            requests.append(
                request := SimpleNamespace(path=self.path, headers=self.headers, json=lines[0], lines=lines)
            )
            status, value, *headers = respond(request)
            self.send_response(status)
            for name, text in {"Content-Type": "application/json", **dict(*headers)}.items():
                self.send_header(name, text)
            self.send_header("Content-Length", str(len(reply := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def handle(self):
            # A client that has given up leaves its other requests unread.
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
