"""The environment of the shipped text-to-SQL recipe."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from games import Script, call
from stage_runs import ROOT

from burnish.core.settings import Resources
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.completions import Prompt
from burnish.scoring.episodes import EpisodeRunner
from burnish.system.storage import read_lines, write_lines

FOLDER = ROOT / "params" / "spider"
ENVIRONMENT = AgentSettings(environment="params/spider/database.py:Database", max_turns=2)


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "data" / "spider" / "databases" / "zoo.sqlite"
    file.parent.mkdir(parents=True)
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript(
            "CREATE TABLE pets (name, age); CREATE TABLE keepers (wage); INSERT INTO pets VALUES ('Rex', 3), ('Ada', 5)"
        )
    return file


def play(sql, *tries):
    """Return the episode in which the model tries these queries, for a question whose answer is `sql`."""
    script = Script([*(call("query", sql=one) for one in tries), "I give up."])
    row = {"prompt": [{"role": "user", "content": "zoo: ?"}], "who": 0, "sql": sql}
    with closing(EpisodeRunner(ENVIRONMENT, ROOT, Resources())) as runner:
        script.tools = runner.toolbox.schemas
        return runner.play([Prompt(row, [])], [(0,)], script)[0].episode


@pytest.mark.parametrize(
    ("sql", "tried", "reward"),
    [
        ("SELECT name FROM pets", "SELECT name FROM pets ORDER BY name", 1),
        ("SELECT name FROM pets ORDER BY name", "SELECT name FROM pets ORDER BY age DESC", 1),
        ("SELECT name FROM pets ORDER BY name", "SELECT name FROM pets ORDER BY age", 0),
        ("SELECT name FROM pets", "SELECT a.name FROM pets a, pets b", 0),
    ],
)
def test_the_reward_is_for_the_right_rows_and_their_order_counts_only_if_asked_for(sql, tried, reward):
    episode = play(sql, tried)
    assert (episode.reward, episode.turns) == (reward, 1)


def test_a_question_without_a_known_answer_gets_no_reward():
    episode = play(None, "SELECT age FROM pets")
    assert (episode.reward, episode.unread[0]["content"]) == (None, "2 rows.")


def test_an_error_names_the_columns_and_the_model_may_try_again():
    episode = play("SELECT age FROM pets", "SELECT years FROM pets", "SELECT age FROM pets")
    assert episode.messages[1]["content"] == "Error: no such column: years. pets(name, age)"
    assert (episode.reward, episode.turns, episode.tool_errors) == (1, 2, 1)


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM pets",
        "ATTACH 'other.sqlite' AS other",
        "SELECT 1; DROP TABLE pets",
        "SELECT '\0'",
        "SELECT count(*) FROM " + ", ".join(f"pets p{index}" for index in range(40)),
    ],
    ids=lambda sql: repr(sql[:20]),
)
def test_a_query_that_writes_or_never_ends_is_an_error_and_changes_nothing(tmp_path, database, sql):
    before = database.read_bytes()
    episode = play("SELECT age FROM pets", sql)
    assert (episode.reward, episode.tool_errors) == (0, 1)
    assert database.read_bytes() == before and not (tmp_path / "other.sqlite").exists()


def test_a_demonstration_shows_the_error_that_the_environment_gives(tmp_path):
    write_lines(
        tmp_path / "rows.jsonl",
        [{"db": "zoo", "question": "Whose years?", "sql": "SELECT name ,  age FROM pets;"}] * 40,
    )
    subprocess.run([sys.executable, "-B", FOLDER / "convert.py", "rows.jsonl", "--out", "."], check=True)
    rows = list(read_lines(tmp_path / "episodes.jsonl"))
    wrong, error, right = next(row["completion"] for row in rows if len(row["completion"]) > 1)
    tries = [one["tool_calls"][0]["function"]["arguments"]["sql"] for one in (wrong, right)]
    assert (wrong["weight"], tries[1]) == (0, "SELECT name, age FROM pets")
    assert play(rows[0]["sql"], *tries).messages[1] == error
    with closing(EpisodeRunner(ENVIRONMENT, ROOT, Resources())) as runner:
        assert rows[0]["tools"] == runner.toolbox.schemas
