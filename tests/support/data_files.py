"""Shorthand for writing data files, reading them and preparing them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from burnish.data.prepare.prepare import PrepareReport, prepare
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.readers.read import ParsedRow, read_source
from burnish.data.sources import Source
from burnish.data.store import SPLITS, read_split

PUBLIC_DATA = Path(__file__).parents[3] / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="../shared/data is absent")


def turns(*contents: str) -> list[dict[str, Any]]:
    """Return messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def chat(*contents: str, **columns: Any) -> dict[str, Any]:
    return {"messages": turns(*contents), **columns}


def answer(content: str) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": content}]


def numbered_chats(numbers: Iterable[int], topic: str = "q") -> list[dict[str, Any]]:
    return [chat(f"{topic} {number}?", f"a {number}") for number in numbers]


def write_lines(path: Path, rows: Iterable[Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: Path, **settings: Any) -> list[ParsedRow]:
    return list(read_source(Source(path=path.name, **settings), path.parent))


def read_records(path: Path, **settings: Any) -> list[Any]:
    """Return each row's record, or the reason why it has none."""
    return [row.record or row.rejected for row in read_rows(path, **settings)]


class Workspace:
    """A folder in which to run `prepare`. It is also the reporter, and keeps the notes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.out = root / "out"
        self.notes: list[str] = []

    def write(self, name: str, rows: Iterable[Any]) -> str:
        write_lines(self.root / name, rows)
        return name

    def prepare(self, *sources: Any, seed: int = 0, encoder: Any = None, **settings: Any) -> PrepareReport:
        """Prepare the sources, and check that each row is accounted for."""
        prepare_settings = PrepareSettings(sources=list(sources), **{"validation": 0, "test": 0, **settings})
        report = prepare(prepare_settings, self._locate, self.out, seed, encoder, self)
        metrics = report.metrics()
        stored = [len(self.split(split)) for split in SPLITS]
        assert stored == [metrics[f"rows_{split}"] for split in SPLITS]
        dropped = sum(count for name, count in metrics.items() if name.startswith("dropped_"))
        assert metrics["rows_in"] == sum(stored) + dropped
        return report

    def split(self, name: str) -> list[dict[str, Any]]:
        return list(read_split(self.out / "data", name))

    def places(self) -> dict[str, str]:
        """Return the split of each conversation, keyed by its first turn."""
        return {row["messages"][0]["content"]: split for split in SPLITS for row in self.split(split)}

    def stored_bytes(self) -> list[bytes]:
        return [(self.out / "data" / f"{split}.parquet").read_bytes() for split in SPLITS]

    def note(self, message: str) -> None:
        self.notes.append(message)

    def progress(self, done: int, total: int, detail: str = "") -> None:
        pass

    def _locate(self, source: Source) -> tuple[Path, None]:
        return self.root / (source.stage or "."), None
