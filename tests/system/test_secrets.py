import json

import pytest

from burnish.system.secrets import redact
from burnish.tracking.journal import Outbox, open_run

RECIPE = "model: model\nstages:\n  data: {kind: prepare, sources: [training.jsonl]}\n"


@pytest.mark.parametrize(
    ("name", "value", "text", "shown"),
    [
        ("MAX_TOKENS", "40000000", "40000000 tokens, loss 0.40000000596", None),
        ("TOKEN_BUDGET", "1_000_000", "1_000_000", None),
        ("K8S_SECRET_NAME", "training", "training on data/training.csv", None),
        ("HF_TOKEN_PATH", "keys/hub.txt", "keys/hub.txt", None),
        ("DB_PASSWORD", "12345678", "0.12345678, 12345678.5, 912345678", None),
        ("DB_PASSWORD", "12345678", "refused 12345678.", "refused ***."),
        ("API_TOKEN", "12345678", "token=12345678", "token=***"),
        ("PGPASSWORD", "postgres", "postgresql, data/postgres.csv, 'postgres'", "postgresql, data/postgres.csv, '***'"),
        ("API_TOKENS", "a1b2c3d4e5", "/hook/a1b2c3d4e5/x%3Da1b2c3d4e5", "/hook/***/x%3D***"),
        ("AWS_SECRET_ACCESS_KEY", "abcdefghijklmnopqrst", "/abcdefghijklmnopqrst.x", "/***.x"),
    ],
)
def test_secrets_are_masked_and_numbers_and_names_are_not(monkeypatch, name, value, text, shown):
    monkeypatch.setenv(name, value)
    assert redact(text) == (shown or text)


def test_a_recipe_is_refused_only_for_a_real_secret(burnish, monkeypatch, tmp_path):
    (tmp_path / "rows.jsonl").rename(tmp_path / "training.jsonl")
    monkeypatch.setenv("K8S_SECRET_NAME", "training")
    monkeypatch.setenv("DB_PASSWORD", "training")
    assert burnish("status", recipe=RECIPE).status == 0
    said = burnish("status", recipe=f"{RECIPE}system: log in with training")
    assert "mine.yaml:4: this line holds a token or password (the value of $DB_PASSWORD)" in said.err


def test_masking_leaves_a_journal_readable(monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "40000000")
    monkeypatch.setenv("API_KEY", 'quo"té-key')
    with open_run(Outbox(tmp_path), "uid", "mine", "sft", None, {}, {}) as journal:
        journal.metrics({"tokens": 40000000, "loss": 0.4000000059604645})
        journal.text("log.txt", 'with\n40000000 and quo"té-key')
    _, metrics, text, _ = map(json.loads, Outbox(tmp_path).journals()[0].read_text().splitlines())
    assert metrics["values"] == {"tokens": 40000000, "loss": 0.4000000059604645}
    assert text["text"] == "with\n*** and ***"
