"""Turn Spider's questions into episodes of the environment in database.py.

    python params/spider/convert.py data/spider/questions.jsonl --out FOLDER

Each line of the file has `db`, `question` and `sql`. Most episodes are one call with that query. Some begin with a
call with a wrong name in it, which is not trained on, so that the model learns to read an error and try again.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

from database import Database, columns_by_table
from transformers.utils import get_json_schema

from burnish.scoring.tools import ToolError

RETRIED_SHARE = 0.5


def tidy(sql: str) -> str:
    """Return a query with even spacing and single quotes, which need no escapes in JSON."""
    return re.sub(r" (?=,)", "", " ".join(sql.rstrip("; ").split())).replace('"', "'")


def call(sql: str) -> dict[str, Any]:
    function = {"name": "query", "arguments": {"sql": sql}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def guesses(name: str, question: str) -> list[str]:
    """Return what a model that does not know a table's or a column's name might write for it."""
    words = re.findall(r"[a-z]{4,}", question)
    last = re.split(r"_|(?<=[a-z])(?=[A-Z])", name)[-1]
    return [last, name.removesuffix("s"), *words, *(f"{word}_{last.lower()}" for word in words)]


def failed_try(prompt: list[dict[str, Any]], sql: str, chance: random.Random) -> list[dict[str, Any]]:
    """Return a call in which one name is a guess, and its error. Empty if that guess works."""
    database = Database()
    database.reset(prompt)
    tables = columns_by_table(database.db)
    names = {name.lower() for table, columns in tables.items() for name in (table, *columns)}
    used = [word for word in re.findall(r"\w+", sql) if word.lower() in names]
    if not used:
        return []
    name = chance.choice(used)
    wrong = re.sub(rf"\b{name}\b", chance.choice(guesses(name, prompt[0]["content"].partition(":")[2])), sql)
    try:
        database.query(wrong)
    except ToolError as error:
        return [call(wrong) | {"weight": 0}, {"role": "tool", "name": "query", "content": f"Error: {error}"}]
    return []


def episode(row: dict[str, str], chance: random.Random) -> dict[str, Any]:
    db, sql = row["db"], tidy(row["sql"])
    prompt = [{"role": "user", "content": f"{db}: {row['question']}"}]
    earlier = failed_try(prompt, sql, chance) if chance.random() < RETRIED_SHARE else []
    return {
        "prompt": prompt,
        "completion": [*earlier, call(sql)],
        "tools": [get_json_schema(Database.query)],
        "db": db,
        "sql": sql,
        "same_query": sql.lower(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    chance = random.Random(0)
    rows = [episode(json.loads(line), chance) for line in arguments.questions.read_text(encoding="utf-8").splitlines()]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{arguments.out / 'episodes.jsonl'}: {len(rows)} rows")


if __name__ == "__main__":
    main()
