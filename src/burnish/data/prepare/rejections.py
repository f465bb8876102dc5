"""Bad rows: written down one by one, and summed up by reason."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import IO

import orjson

from burnish.data.readers.read import ParsedRow
from burnish.errors import UserError

_PARTICULARS = re.compile(r'"(?:[^"\\]|\\.)*"|\d+')
_REASONS_SHOWN = 5


class Rejections:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        # Bad rows of the sources that are only protected. They are no part of the dataset's counts.
        self.unprotected = 0

    def apart(self) -> "Rejections":
        """Another count, which writes to the same file."""
        return Rejections(self._file)

    def add(self, rows: Iterable[ParsedRow]) -> None:
        for row in rows:
            self._file.write(orjson.dumps({"file": row.file, "row": row.number, "reason": row.rejected}) + b"\n")
            # Reasons that differ only in a quoted value or a position are one kind of fault.
            kind = _PARTICULARS.sub("", str(row.rejected))
            self._counts[kind] += 1
            self._examples.setdefault(kind, f"{row.file} row {row.number}: {row.rejected}")

    @property
    def count(self) -> int:
        return self._counts.total()

    def commonest(self) -> list[tuple[int, str]]:
        """For each of the commonest reasons, its count and its first row."""
        return [(count, self._examples[kind]) for kind, count in self._counts.most_common(_REASONS_SHOWN)]

    def check(self, rows: int, max_rejected: float, which: str = "rows") -> None:
        if self.count and self.count / rows > max_rejected:
            raise self.error(
                f"{self.count:,} of {rows:,} {which} ({self.count / rows:.1%}) cannot be used, and "
                f"`max_rejected` allows {max_rejected * 100:g}%. Mend them, or raise it to drop them."
            )

    def error(self, problem: str) -> UserError:
        lines = [
            f"  {example}" + (f" ({count - 1:,} more like it)" if count > 1 else "")
            for count, example in self.commonest()
        ]
        return UserError("\n".join([f"{problem} The commonest reasons:", *lines]))
