"""Tokenizers from the Hub, on real conversations."""

import json
from pathlib import Path

import pytest
from tiny_tokenizers import assistant, plain_ids, spans, user
from transformers import AutoTokenizer

from burnish.data.store import write_splits
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.dataset import encode_split
from burnish.data.tokenization.encoder import Encoder

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_DATA = Path(__file__).parents[4] / "shared" / "data"


def shared_rows(name):
    if not (SHARED_DATA / name).is_file():
        pytest.skip(f"{SHARED_DATA / name} is absent")
    with (SHARED_DATA / name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(
    ("model", "template", "new_tokens"),
    [(SMOLLM2, None, 0), ("openai-community/gpt2", "chatml", 2), ("EleutherAI/pythia-70m", "chatml", 2)],
)
def test_training_sees_what_the_saved_tokenizer_gives_at_inference(tmp_path, model, template, new_tokens):
    rows = shared_rows("oasst/chats.jsonl")[:300]
    encoder = Encoder.load(model, ChatFormat(system="Be brief.", chat_template=template))
    encoder.save(tmp_path)
    served = AutoTokenizer.from_pretrained(tmp_path)
    assert len(encoder.added_token_ids) == new_tokens

    for row in rows:
        messages = row["messages"]
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        runs = [(one, *span) for one in encoder.demonstration(row) for span in spans(one)]
        assert encoder.conversation(messages) == plain_ids(served, messages)
        for index, (sequence, start, end) in zip(answers, runs, strict=True):
            assert sequence.input_ids[:start] == plain_ids(served, messages[:index], add_generation_prompt=True)
            assert encoder.decode(sequence.labels[start:end]) == messages[index]["content"] + "<|im_end|>"


def test_best_fit_fills_98_percent_on_gsm8k(tmp_path):
    rows = shared_rows("gsm8k/train.jsonl")
    records = [{"messages": [user(row["question"]), assistant(row["answer"])]} for row in rows]
    write_splits(tmp_path, {"train": records})
    encoder = Encoder.load(SMOLLM2, ChatFormat())

    encoded = encode_split(
        tmp_path, "train", encoder, token_format="demonstrations", cache=tmp_path, max_length=2048, packing="bfd"
    )

    assert sum(map(len, encoded.dataset()["seq_lengths"])) == len(rows)
    assert encoded.tokens / (encoded.rows * 2048) >= 0.98
