"""Write bad rows to rejected.jsonl, and count them by reason."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import IO

import orjson

from burnish.data.readers.read import ParsedRow
from burnish.errors import UserError

_QUOTED_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*"|\d+')
_REASONS_SHOWN = 5


class Rejections:
    """The rows that cannot be used. Each is written to `file` and counted under its kind of fault."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        # The number of bad rows in the sources under `decontaminate`. They are not in the dataset's counts.
        self.unprotected = 0

    def apart(self) -> "Rejections":
        """Return a separate count that writes to the same file."""
        return Rejections(self._file)

    def add(self, rows: Iterable[ParsedRow]) -> None:
        """Write these bad rows to the file, and count them."""
        for row in rows:
            self._file.write(orjson.dumps({"file": row.file, "row": row.number, "reason": row.rejected}) + b"\n")
            # Reasons that differ only in a quoted value or a position are one kind of fault.
            kind = _QUOTED_OR_NUMBER.sub("", str(row.rejected))
            self._counts[kind] += 1
            self._examples.setdefault(kind, f"{row.file} row {row.number}: {row.rejected}")

    @property
    def count(self) -> int:
        """The number of bad rows so far."""
        return self._counts.total()

    def commonest(self) -> list[tuple[int, str]]:
        """Return the count and the first row of each of the commonest reasons."""
        return [(count, self._examples[kind]) for kind, count in self._counts.most_common(_REASONS_SHOWN)]

    def check(self, rows: int, max_rejected: float, which: str = "rows") -> None:
        """Raise an error if more than the share `max_rejected` of `rows` is bad. `which` names them in the message."""
        if self.count and self.count / rows > max_rejected:
            raise self.error(
                f"{self.count:,} of {rows:,} {which} ({self.count / rows:.1%}) cannot be used, and "
                f"`max_rejected` allows {max_rejected * 100:g}%. Fix them, or raise `max_rejected` to drop them."
            )

    def error(self, problem: str) -> UserError:
        """Return an error that states `problem` and lists the commonest reasons."""
        lines = [f"{problem} The commonest reasons:"]
        for count, example in self.commonest():
            more = f" ({count - 1:,} more like it)" if count > 1 else ""
            lines.append(f"  {example}{more}")
        return UserError("\n".join(lines))
