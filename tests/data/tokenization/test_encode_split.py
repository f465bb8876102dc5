"""A stored split as rows of tokens: lengths, counts, the cache and the workers."""

import pickle
import shutil

import pytest
from tiny_tokenizers import REWRITING, TURNS, assistant, system, tiny_encoder, user

from burnish.data.store import write_splits
from burnish.data.tokenization import dataset
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.dataset import encode_split
from burnish.data.tokenization.encoder import IGNORED
from burnish.errors import UserError

# Every tilde is a token of its own.
LONG = "~" * 100


def chat(question, answer):
    return {"messages": [user(question), assistant(answer)]}


def pair(question, chosen, rejected):
    return {"prompt": [user(question)], "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]}


@pytest.fixture(scope="module")
def encoder():
    return tiny_encoder()


@pytest.fixture
def encode(tmp_path, encoder):
    def run(records, *, encoder=encoder, **options):
        write_splits(tmp_path / "data", {"train": records})
        options = {"token_format": "demonstrations", "max_length": 50, **options}
        return encode_split(tmp_path / "data", "train", encoder, cache=tmp_path / "cache", **options)

    return run


def test_rows_are_the_encoders_and_are_counted(encode, encoder):
    records = [chat("one?", "~~~"), {"text": "~~"}]
    encoded = encode(records)
    expected = [encoder.demonstration(record)[0] for record in records]

    assert encoded.dataset().to_list() == [sequence._asdict() for sequence in expected]
    assert (encoded.rows, encoded.tokens) == (2, sum(len(sequence.input_ids) for sequence in expected))
    # Each ends in a stop token, and nothing predicts the first token of the raw text.
    assert encoded.supervised_tokens == 4 + 2


def test_pairs_serve_each_form(encode, encoder):
    record = pair("one?", "good", "bad")
    whole = [encoder.conversation(record["prompt"] + record[side]) for side in ("chosen", "rejected")]

    assert encode([record], token_format="pairs").dataset()[0] == encoder.pair(record)._asdict()
    assert encode([record], token_format="scored_pairs").dataset()[0] == {
        "chosen_ids": whole[0],
        "rejected_ids": whole[1],
    }
    assert encode([record]).dataset()[0] == encoder.demonstration(chat("one?", "good"))[0]._asdict()


def test_a_row_is_kept_up_to_max_length_exactly(encode, encoder):
    records = [chat("one?", "~"), chat("one?", "~~")]
    length = len(encoder.demonstration(records[0])[0].input_ids)
    encoded = encode(records, max_length=length)
    assert (encoded.rows, encoded.tokens, encoded.truncated) == (1, length, 0)


@pytest.mark.parametrize("token_format", ["demonstrations", "pairs", "scored_pairs"])
def test_overlong_rows_are_dropped_whole_and_counted(encode, token_format):
    encoded = encode([pair("one?", LONG, "b"), pair("two?", "a", "b"), pair(LONG, "a", "b")], token_format=token_format)
    assert (encoded.rows, encoded.dropped) == (1, {"it is longer than max_length (50)": 2})


def test_a_conversation_goes_whole_when_only_its_last_sequence_is_overlong(encode):
    overlong = {"messages": [user("one?"), assistant("a"), user("two?"), assistant(LONG)]}
    encoded = encode([overlong, chat("one?", "a")], encoder=tiny_encoder(REWRITING))
    assert (encoded.rows, sum(encoded.dropped.values())) == (1, 1)


def test_truncation_leaves_no_row_without_targets(encode, encoder):
    encoded = encode([chat("one?", LONG), chat(LONG, "a")], overlong="truncate")
    (row,) = encoded.dataset()

    assert row["labels"] == encoder.demonstration(chat("one?", LONG))[0].labels[:50]
    assert row["labels"][-1] != IGNORED
    assert (encoded.truncated, encoded.dropped) == (1, {"its prompt alone fills max_length (50)": 1})


@pytest.mark.parametrize("token_format", ["pairs", "scored_pairs"])
def test_truncation_leaves_no_pair_with_equal_sides(encode, token_format):
    records = [pair("one?", "a" + LONG, "b"), pair("two?", LONG + "a", LONG + "b"), pair(LONG, "a", "b")]
    encoded = encode(records, token_format=token_format, overlong="truncate")
    (row,) = encoded.dataset()

    assert len(row.get("prompt_ids", [])) + len(row["chosen_ids"]) == 50
    assert row["chosen_ids"] != row["rejected_ids"]
    assert (encoded.truncated, sum(encoded.dropped.values())) == (1, 2)


def test_nothing_left_is_an_error_with_the_reasons(encode, tmp_path):
    with pytest.raises(UserError, match=r"No row of the train split.*1 because it is longer"):
        encode([chat("one?", LONG)])
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


def test_the_wrong_shape_and_packed_pairs_are_refused(encode):
    with pytest.raises(UserError, match="cannot serve as pairs"):
        encode([chat("one?", "a")], token_format="pairs")
    with pytest.raises(UserError, match="Only demonstrations can be packed"):
        encode([pair("one?", "a", "b")], token_format="pairs", packing="bfd")


def test_wrapping_keeps_text_longer_than_a_row(encode):
    encoded = encode([{"text": LONG}, {"text": "~" * 9}], packing="wrapped")
    assert encoded.dropped == {}
    assert [row["seq_lengths"] for row in encoded.dataset()] == [[50], [50], [1, 10]]


def test_the_same_content_elsewhere_is_not_encoded_again(encode, tmp_path, monkeypatch):
    first = encode([chat("one?", "a")])
    shutil.move(tmp_path / "data", tmp_path / "moved")
    monkeypatch.delattr(dataset, "map_on_all_cores")

    options = {"token_format": "demonstrations", "cache": tmp_path / "cache", "max_length": 50}
    assert encode_split(tmp_path / "moved", "train", tiny_encoder(), **options) == first


def test_whatever_changes_the_tokens_changes_the_cache_entry(encode):
    records = [pair("one?", "a", "b"), pair("two?", "a", "b")]
    toned = "{{ tone }}" + TURNS
    changes = [
        {},
        {"token_format": "pairs"},
        {"max_length": 60},
        {"overlong": "truncate"},
        {"supervise": "all"},
        {"packing": "bfd"},
        {"limit": 1},
        {"limit": 1, "skip": 1},
        {"limit": 1, "seed": 1},
        {"encoder": tiny_encoder(style="bytes")},
        {"encoder": tiny_encoder(adds_bos=True)},
        {"encoder": tiny_encoder(chat=ChatFormat(system="a"))},
        {"encoder": tiny_encoder(toned)},
        {"encoder": tiny_encoder(toned, ChatFormat(template_args={"tone": "dry"}))},
    ]
    folders = [encode(records, **change).folder for change in changes]
    folders.append(encode([records[0], pair("two?", "c", "b")]).folder)
    assert len(set(folders)) == len(folders)


def test_an_entry_that_lost_its_rows_is_made_again(encode):
    first = encode([chat("one?", "a")])
    (first.folder / "rows.arrow").unlink()
    assert len(encode([chat("one?", "a")]).dataset()) == 1


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(dataset, "CHUNK_RECORDS", 2)


@pytest.mark.usefixtures("with_workers")
def test_workers_keep_the_order_and_the_counts(encode, encoder):
    records = [chat(f"{number}?", LONG if number % 10 == 0 else "a") for number in range(40)]
    encoded = encode(records)

    kept = [record for number, record in enumerate(records) if number % 10]
    assert encoded.dataset().to_list() == [encoder.demonstration(record)[0]._asdict() for record in kept]
    assert encoded.dropped == {"it is longer than max_length (50)": 4}


@pytest.mark.usefixtures("with_workers")
def test_a_dropped_message_in_a_worker_stops_the_run(encode):
    forgetful = tiny_encoder(TURNS.replace("in messages", "in messages if m.role != 'system'"))
    records = [chat("one?", "a")] * 30 + [{"messages": [system("lost"), user("one?"), assistant("a")]}]
    with pytest.raises(UserError, match="drops the text of message 1"):
        encode(records, encoder=forgetful)


def test_an_encoder_can_be_sent_to_a_spawned_worker(encoder):
    expected = encoder.demonstration(chat("one two?", "a b"))
    assert pickle.loads(pickle.dumps(encoder)).demonstration(chat("one two?", "a b")) == expected
