"""Results that were dear to get, by key, in a file that grows a line at a time."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


class Memo:
    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.file = file
        self.known: dict[str, Any] = {}
        for line in file.read_bytes().splitlines() if file.exists() else ():
            # A kill can leave a line unfinished.
            with suppress(ValueError):
                key, value = json.loads(line)
                self.known.setdefault(key, value)

    def add(self, key: str, value: Any) -> None:
        """One write that starts a new line, so that neither another process nor a torn line spoils it."""
        self.known[key] = value
        with self.file.open("ab", buffering=0) as file:
            file.write(b"\n" + json.dumps([key, value]).encode())
