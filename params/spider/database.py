"""The environment of params/spider.yaml: a question about a SQLite database, and a tool that can only read it."""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from burnish.scoring.tools import ToolError

FOLDER = Path("data/spider/databases")
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}
# Counted in SQLite's own instructions and not in seconds, so that a busy machine gives the same rewards.
MOST_INSTRUCTIONS = 5_000_000


def connect(db: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{(FOLDER / f'{db}.sqlite').absolute().as_uri()}?mode=ro", uri=True)


def columns_by_table(db: str) -> dict[str, list[str]]:
    with closing(connect(db)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        listing = "SELECT name FROM pragma_table_info(?)"
        return {table: [name for (name,) in connection.execute(listing, [table])] for table in tables}


def select(db: str, sql: str) -> list[tuple[Any, ...]]:
    """Return a query's rows. Raise `sqlite3.Error` if it is wrong, does more than read, or takes too long."""
    with closing(connect(db)) as connection:
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: True, MOST_INSTRUCTIONS)  # True aborts the query
        return connection.execute(sql).fetchall()


def hint(db: str, sql: str, error: Exception) -> str:
    """Return the columns of the tables that a query names, and all tables' names if it has one wrong."""
    tables, words = columns_by_table(db), set(re.findall(r"\w+", sql.lower()))
    named = [f"{table}({', '.join(columns)})" for table, columns in tables.items() if table.lower() in words]
    listing = [f"Tables: {', '.join(tables)}"] if "no such table" in str(error) else []
    return " ".join(named + listing)


class Database:
    """An episode ends with the first query that finds rows. It succeeds if they are those of the row's own `sql`.

    A prompt is `DATABASE: QUESTION`. A row without `sql`, as in `predict` and `chat`, gets no reward.
    """

    def reset(self, prompt: list[dict[str, Any]], sql: str | None = None, **_: Any) -> None:
        self.db, self.right_sql = prompt[-1]["content"].partition(":")[0], sql
        if not (FOLDER / f"{self.db}.sqlite").exists():
            raise ValueError(f"write the prompt as DATABASE: QUESTION, with the name of a file in {FOLDER}")
        self.found: list[tuple[Any, ...]] = []

    def query(self, sql: str) -> str:
        """Run SQL.

        Args:
            sql: A SELECT statement.
        """
        try:
            self.found = select(self.db, sql)
        except (sqlite3.Error, ValueError) as error:  # the second is for text that SQLite cannot be given
            raise ToolError(f"{error}. {hint(self.db, sql, error)}") from error
        return f"{len(self.found)} rows."

    def is_done(self) -> bool:
        return bool(self.found)

    def get_reward(self) -> float | None:
        if self.right_sql is None:
            return None
        expected = select(self.db, self.right_sql)
        if not expected:  # doing nothing would find the same
            return None
        if "order by" in self.right_sql.lower():
            return float(self.found == expected)
        return float(Counter(self.found) == Counter(expected))
