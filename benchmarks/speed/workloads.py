"""What is timed: which rows, in which order, and how many to a step."""

import json
import random
import runpy
import tarfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path

from burnish.system.storage import read_json, read_lines

SHORT_SYSTEM = "Reply in JSON."  # that of the shipped SNIPS recipe
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_PROCESSOR = {"do_image_splitting": False, "size": {"longest_edge": 512}}
QUESTIONS_EACH = 10
# Qwen3.5's design, with three layers of gated delta rule to each of attention. It has 136 million weights.
HYBRID = {
    "model_type": "qwen3_5_text",
    "hidden_size": 576,
    "intermediate_size": 1792,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [6, 5, 5]},
    "tie_word_embeddings": True,
}
LLAMA_8B = read_json(Path(__file__).parents[1] / "shapes" / "llama-3.1-8b" / "config.json")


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
    target: float  # the speed-up that we aim for on two CPU cores, or on a GPU if it runs only there
    steps: int = 1
    most_padded: int | None = None  # rows in a padded pass, where a whole batch would not fit in 24 GB
    pick: Callable[[list, int], list] = typical
    model: str | None = None  # in place of --model
    has_lora: bool = False
    design: dict | None = None  # the config of a random model, which gets the tokenizer of --model
    max_new_tokens: int = 100
    samples: bool = True  # without this, only GRPO's training pass is timed
    only_on: str | None = None  # a device
    rival: str | None = None  # the only peer to try

    def rows(self, data: Path, scale: int) -> tuple[list[dict], list[dict]]:
        """Return the rows of the warm-up step, and those that are timed.

        The warm-up has one long row, so that the memory is touched, and else the shortest, so that it is quick.
        """
        rows = self.source(data)
        timed = self.pick(rows, self.batch_size * self.steps * scale)
        taken = set(map(id, timed))
        others = sorted((row for row in rows if id(row) not in taken), key=lambda row: len(str(row)))
        count = 8 if self.kind == "evaluate" else self.batch_size
        return [others[len(others) * 15 // 16], *others[: count - 1]], timed


_PANDALM = {"source": partial(pairs, name="pandalm"), "batch_size": 8}
_QA = {"source": partial(pairs, name="qa_feedback"), "most_padded": 2}
_GRPO = {"source": snips, "batch_size": 4}
_EVALUATION = {"source": snips_held_out, "batch_size": 64}
WORKLOADS = {
    "sft-gsm8k": Workload("sft", gsm8k, batch_size=8, steps=2, target=1.6),
    "sft-gsm8k-lora": Workload("sft", gsm8k, batch_size=8, steps=2, target=1.6, has_lora=True),
    "sft-snips": Workload("sft", partial(snips, system=None), batch_size=8, steps=2, target=5),
    "sft-vqa": Workload("sft", easy_vqa, batch_size=8, steps=5, target=3, pick=first, model=SEEING_MODEL),
    "dpo-pandalm": Workload("dpo", **_PANDALM, target=2.5),
    "dpo-qa": Workload("dpo", **_QA, batch_size=4, target=3),
    "dpo-qa-grouped": Workload("dpo", **_QA, batch_size=8, target=9, pick=typical_groups),
    "reward-pandalm": Workload("reward", **_PANDALM, target=2),
    "reward-qa": Workload("reward", **_QA, batch_size=4, target=2),
    "grpo-snips": Workload("grpo", **_GRPO, target=3.5),
    # A random model never stops, so its limit is about the length of the tuned model's answers.
    "grpo-hybrid": Workload("grpo", **_GRPO, target=2, design=HYBRID, max_new_tokens=40),
    "evaluate-snips": Workload("evaluate", **_EVALUATION, target=3),
    "evaluate-snips-llama": Workload("evaluate", **_EVALUATION, target=1, rival="llama.cpp", only_on="cpu"),
}
# With full fine-tuning, this model's weights, gradients and moments alone would take 128 GB.
_LARGE = {"design": LLAMA_8B, "has_lora": True, "only_on": "cuda"}
WORKLOADS |= {
    "sft-gsm8k-lora-8b": replace(WORKLOADS["sft-gsm8k"], target=1.2, **_LARGE),
    "dpo-qa-lora-8b": replace(WORKLOADS["dpo-qa"], target=2.5, **_LARGE),
    "dpo-qa-grouped-lora-8b": replace(WORKLOADS["dpo-qa-grouped"], target=2.5, **_LARGE),
    "grpo-pass-lora-8b": replace(WORKLOADS["grpo-snips"], target=2.5, samples=False, **_LARGE),
}


def names_for(device: str) -> list[str]:
    names = [name for name, workload in WORKLOADS.items() if workload.only_on in (None, device)]
    return ["quickstart", *names] if device == "cpu" else names
