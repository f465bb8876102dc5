"""Which rows meet in a step and in a pass."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stage_runs import painting_rows, run, store, turn

from burnish.engine.prefix_tree import PrefixTree
from burnish.training.batching import MicroBatcher
from burnish.training.trainer import BaseTrainer

SEQUENCES = st.lists(st.integers(0, 1), min_size=1, max_size=12).map(np.array)


def distinct(examples):
    return len(PrefixTree.of([sequence for example in examples for sequence in example]).tokens)


@given(st.lists(st.tuples(SEQUENCES, SEQUENCES), min_size=1, max_size=12), st.integers(1, 40))
def test_every_unit_is_in_one_part_and_every_part_fits(examples, max_tokens):
    parts = MicroBatcher(None, max_tokens).cut(examples)
    assert sorted(index for part in parts for index in part) == list(range(len(examples)))
    most = max(max_tokens, *(len(chosen) + len(rejected) for chosen, rejected in examples))
    assert all(distinct([examples[index] for index in part]) <= most for part in parts)


def test_a_prompt_that_fills_a_part_by_itself_is_still_computed_once():
    def pair(prompt, answer):
        return [np.array([prompt] * 100 + [answer + side] * 5) for side in (0, 1)]

    examples = [pair(prompt, answer) for answer in (10, 20, 30) for prompt in (1, 2)]
    assert MicroBatcher(None, 100).cut(examples) == [[0, 2, 4], [1, 3, 5]]


def test_parts_are_even():
    assert list(map(len, MicroBatcher(None, 100).cut([[np.full(10, row)] for row in range(12)]))) == [6, 6]


@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_group_by_prompt_keeps_a_prompts_pairs_together_in_a_new_order_each_epoch(tmp_path, tuned, monkeypatch, kind):
    rows = [
        {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": [turn("assistant", "no " * count)]}
        for count in (1, 2, 3)
        for row in painting_rows()[:8]
    ]
    seen, examples = [], BaseTrainer.examples

    def watched(trainer, batch):
        found = examples(trainer, batch)
        if trainer.model.training:
            seen.extend(tuple(chosen) for chosen, _ in found)
        return found

    monkeypatch.setattr(BaseTrainer, "examples", watched)
    settings = {"group_by_prompt": True, "batch_size": 4, "trainer": {"learning_rate": 1e-3, "num_train_epochs": 2}}
    run(kind, settings, tmp_path, base=tuned, data=store(tmp_path / "data", train=rows))
    epochs = seen[:24], seen[24:]
    assert [[len(list(same)) for _, same in groupby(epoch)] for epoch in epochs] == [[3] * 8] * 2
    assert epochs[0] != epochs[1]
