"""What is timed: which rows, in which order, and how many to a step."""

import json
import random
import runpy
import tarfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from burnish.system.storage import read_lines

SHORT_SYSTEM = "Reply in JSON."  # that of the shipped SNIPS recipe
ANSWERS_EACH, MAX_NEW_TOKENS = 8, 100
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_PROCESSOR = {"do_image_splitting": False, "size": {"longest_edge": 512}}
QUESTIONS_EACH = 10


def turn(role: str, content: str) -> list[dict]:
    return [{"role": role, "content": content}]


def snips(data: Path, pattern: str = "train_*_full.json", system: str | None = SHORT_SYSTEM) -> list[dict]:
    """`system=None` lists the intents and their slots."""
    convert = runpy.run_path(str(files("burnish.params") / "snips" / "convert.py"))
    sources = sorted((data / "snips").glob(pattern))
    if system is None:
        slots = {
            intent: sorted({span["entity"] for request in requests for span in request["data"] if "entity" in span})
            for file in sources
            for intent, requests in convert["read"](file).items()
        }
        listed = "\n".join(f"{intent}: {', '.join(names)}" for intent, names in slots.items())
        system = f"Reply with one JSON object: the request's intent, then its slots. The intents and slots:\n{listed}"
    return [
        {"messages": turn("system", system) + turn("user", row["prompt"]) + turn("assistant", row["completion"])}
        for file in sources
        for row in convert["rows"](file)
    ]


def snips_held_out(data: Path) -> list[dict]:
    return snips(data, "validate_*.json")


def gsm8k(data: Path) -> list[dict]:
    rows = read_lines(data / "gsm8k" / "train.jsonl")
    return [{"messages": turn("user", row["question"]) + turn("assistant", row["answer"])} for row in rows]


def pairs(data: Path, name: str) -> list[dict]:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = read_lines(data / name / "pairs.jsonl")
    return [{side: turn(role, row[side]) for side, role in roles.items()} for row in rows if all(map(row.get, roles))]


def easy_vqa(data: Path) -> list[dict]:
    """The pictures that have ten questions, in the file's order. A turn holds its picture's bytes."""
    with tarfile.open(data / "easy_vqa" / "data.tar.gz") as archive:
        files = {one.name: archive.extractfile(one).read() for one in archive if one.isfile()}
    by_picture = defaultdict(list)
    for question, answer, number in json.loads(files["train/questions.json"]):
        asking = {"role": "user", "content": f"<image>{question}", "images": [files[f"train/images/{number}.png"]]}
        by_picture[number].append({"messages": [asking, *turn("assistant", answer)]})
    return [row for rows in by_picture.values() if len(rows) == QUESTIONS_EACH for row in rows]


def first(rows: list[dict], count: int) -> list[dict]:
    return rows[:count]


def pictures_apart(rows: list[dict], count: int) -> list[dict]:
    """The same rows, with each picture's first question, then each one's second, and so on."""
    return [row for start in range(QUESTIONS_EACH) for row in rows[start:count:QUESTIONS_EACH]]


def typical(rows: list, count: int) -> list:
    """Evenly spaced by length, so that a small sample stands for the whole, and then shuffled."""
    ranked = sorted(rows, key=lambda row: len(str(row)))
    sample = [ranked[(2 * index + 1) * len(rows) // (2 * count)] for index in range(count)]
    random.Random(0).shuffle(sample)
    return sample


def typical_groups(rows: list[dict], count: int) -> list[dict]:
    """Whole prompts in turn, as `group_by_prompt` orders them."""
    groups = defaultdict(list)
    for row in rows:
        groups[str(row["prompt"])].append(row)
    prompts = 1
    while len(sample := [row for group in typical(list(groups.values()), prompts) for row in group]) < count:
        prompts += 1
    return sample[:count]


@dataclass(frozen=True)
class Workload:
    kind: str
    source: Callable[[Path], list[dict]]
    batch_size: int
    steps: int
    target: float | None
    most_padded: int | None = None  # rows in a padded pass, where a whole batch would not fit in 24 GB
    pick: Callable[[list, int], list] = typical
    rival: Callable[[Any], bool] = lambda options: True  # which of the options tried may be the other side
    model: str | None = None  # in place of --model

    def rows(self, data: Path, scale: int) -> list[dict]:
        return self.pick(self.source(data), self.batch_size * self.steps * scale)


WORKLOADS = {
    "sft-snips": Workload("sft", lambda data: snips(data, system=None), 8, 2, 4),
    "sft-gsm8k": Workload("sft", gsm8k, 8, 2, 1.3),
    "sft-vqa": Workload("sft", easy_vqa, 8, 5, 3, pick=first, model=SEEING_MODEL),
    "sft-vqa-apart": Workload("sft", easy_vqa, 4, 10, None, pick=pictures_apart, model=SEEING_MODEL),
    "dpo-pandalm": Workload("dpo", lambda data: pairs(data, "pandalm"), 8, 1, 2),
    "dpo-qa": Workload("dpo", lambda data: pairs(data, "qa_feedback"), 4, 1, 3, 2),
    "dpo-qa-grouped": Workload("dpo", lambda data: pairs(data, "qa_feedback"), 8, 1, 5, 2, typical_groups),
    "reward-pandalm": Workload("reward", lambda data: pairs(data, "pandalm"), 8, 1, 1.5),
    "reward-qa": Workload("reward", lambda data: pairs(data, "qa_feedback"), 4, 1, 2, 2),
    "grpo-snips": Workload("grpo", snips, 4, 1, 3),
    "evaluate-snips": Workload("evaluate", snips_held_out, 64, 1, 2, rival=lambda one: not one.continuous_batching),
    "evaluate-snips-continuous": Workload(
        "evaluate", snips_held_out, 64, 1, None, rival=lambda one: one.continuous_batching
    ),
}
