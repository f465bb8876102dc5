"""Turn film reviews into openings to continue, and people's rewrites of them into preference pairs.

    python params/sentiment/convert.py FOLDER --out OUT

FOLDER holds train.tsv, dev.tsv and test.tsv from sentiment/orig, and train_paired.tsv from sentiment/combined/paired,
of https://github.com/acmi-lab/counterfactually-augmented-data.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

OPENING_WORDS = 5
CONTINUATION_WORDS = 16  # about 20 tokens


def read(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines, delimiter="\t"))


def words_of(row: dict[str, str]) -> list[str]:
    return row["Text"].replace("<br />", " ").split()


def continuation(words: list[str], start: int) -> list[dict[str, Any]]:
    """Return the words from `start` as a completion. The review goes on after them, so it is `unfinished`."""
    text = " ".join(words[start : start + CONTINUATION_WORDS])
    return [{"role": "assistant", "content": f" {text}", "unfinished": True}]


def prompt(words: list[str]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": " ".join(words)}]


def openings(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each review's first words, with the reviewer's own continuation, on which perplexity is measured."""
    for words in map(words_of, read(file)):
        if len(words) > OPENING_WORDS:
            yield {"messages": prompt(words[:OPENING_WORDS]) + continuation(words, OPENING_WORDS)}


def pairs(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the first passage in which a review and its rewrite differ, with the positive side as the chosen one."""
    reviews: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for row in read(file):
        reviews[row["batch_id"]][row["Sentiment"]] = words_of(row)
    for sides in reviews.values():
        positive, negative = sides["Positive"], sides["Negative"]
        differing = [index for index, (a, b) in enumerate(zip(positive, negative, strict=False)) if a != b]
        if differing and differing[0] > 0:
            start = differing[0]
            yield {
                "prompt": prompt(positive[max(0, start - 2 * OPENING_WORDS) : start]),
                "chosen": continuation(positive, start),
                "rejected": continuation(negative, start),
            }


def write(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(lines), encoding="utf-8")
    print(f"{file}: {len(lines)} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for split in ("train", "dev", "test"):
        write(arguments.out / f"{split}.jsonl", openings(arguments.folder / f"{split}.tsv"))
    write(arguments.out / "pairs.jsonl", pairs(arguments.folder / "train_paired.tsv"))


if __name__ == "__main__":
    main()
