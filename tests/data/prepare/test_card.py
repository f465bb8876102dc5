"""The data card, and what the base model's encoder adds to preparing."""

import html

import pytest
from data_files import chat, numbered_chats
from markdown_it import MarkdownIt
from tiny_tokenizers import tiny_encoder

from burnish.data.prepare.token_counts import SAMPLE_ROWS
from burnish.data.tokenization.encoder import IGNORED
from burnish.errors import UserError


@pytest.fixture(scope="module")
def encoder():
    return tiny_encoder()


def test_max_length_drops_whole_rows_from_one_token_over(workspace, encoder):
    fits = chat("q", "one, two")
    ((ids, labels),) = encoder.sequences(fits)
    name = workspace.write("a.jsonl", [fits, chat("q", "one, two!")])
    report = workspace.prepare(name, encoder=encoder, max_length=len(ids))
    assert workspace.split("train") == [fits]
    assert (report.metrics()["dropped_too_long"], report.metrics()["length_max"]) == (1, len(ids))
    assert report.metrics()["supervised_share"] == pytest.approx(1 - labels.count(IGNORED) / len(ids))
    assert "<|open|>assistant\n⟦one, two<|close|>⟧" in report.card()


def test_without_max_length_the_encoder_measures_a_sample_and_changes_no_row(workspace, encoder):
    name = workspace.write("a.jsonl", numbered_chats(range(SAMPLE_ROWS + 50)))
    assert "## Tokens" not in workspace.prepare(name).card()
    without = workspace.stored_bytes()
    assert f"a sample of {SAMPLE_ROWS} rows" in workspace.prepare(name, encoder=encoder).card()
    assert workspace.stored_bytes() == without


def test_a_model_without_a_template_costs_only_the_token_counts(workspace):
    name, encoder = workspace.write("a.jsonl", [chat("q", "a")]), tiny_encoder(None)
    assert "has no chat template" in workspace.prepare(name, encoder=encoder).card()
    with pytest.raises(UserError, match="has no chat template"):
        workspace.prepare(name, encoder=encoder, max_length=100)


def test_how_often_the_longer_answer_is_chosen(workspace, encoder):
    sides = [("long", "a"), ("long", "b"), ("long", ""), ("a", "long"), ("a", "b")]
    name = workspace.write("a.jsonl", [{"prompt": "q", "chosen": a, "rejected": b} for a, b in sides])
    report = workspace.prepare(name, encoder=encoder)
    assert report.metrics()["chosen_longer_share"] == 0.75
    assert "75.0% of the pairs" in report.card()
    assert report.tokens.refused == 0


def test_users_text_stays_text_and_no_absolute_path_shows(workspace, encoder):
    markup = "<script>|`x`|*y* _z_ [a](b) &lt;"
    rows = [chat("q", f"\n```\n{markup}", **{markup: 1}), {"messages": [{"role": markup, "content": "x"}]}]
    path = workspace.root / workspace.write("a.jsonl", rows)
    card = workspace.prepare(str(path), encoder=encoder, max_rejected=1).card()
    rendered = MarkdownIt().enable("table").render(card)
    assert rendered.count(html.escape(markup)) == 3
    assert "<script>" not in rendered
    assert str(workspace.root) not in card
