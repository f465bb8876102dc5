"""How running code tells the outside what it does, without knowing who listens."""

from collections.abc import Mapping
from typing import Protocol


class Reporter(Protocol):
    def note(self, message: str) -> None:
        """Say something that the user should read, such as a fallback or a count of dropped rows."""

    def progress(self, done: int, total: int, detail: str = "") -> None:
        """Move the stage's progress bar."""

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        """Add a point to each named curve."""
