"""The interface through which running code reports messages, progress and metrics."""

from collections.abc import Mapping
from typing import Protocol

__all__ = ["Reporter"]


class Reporter(Protocol):
    """Where a running stage sends its messages, progress and metrics, without knowing who listens."""

    def note(self, message: str) -> None:
        """Log a message that the user should read, such as a fallback or a count of dropped rows."""

    def progress(self, done: int, total: int, detail: str = "") -> None:
        """Move the stage's progress bar."""

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        """Add a point to each named curve."""
