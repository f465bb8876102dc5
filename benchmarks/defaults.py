"""Train SFT once on real data, at the default settings or beside them, and print the result as a line of JSON.

    python benchmarks/defaults.py DATA snips --rows 300 [--lora] [--rate 1e-4] [--epochs 2]

DATA holds snips, truthfulqa, spider and gsm8k. The stages run in this process, without DVC or MLflow.
"""

import argparse
import json
import runpy
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from burnish.core.settings import Resources
from burnish.data.tokenization.chat import ChatFormat
from burnish.kinds.context import Context, Location
from burnish.kinds.registry import load_kind
from burnish.system.storage import read_json, read_lines, write_lines

TEST_ROWS = 500


def snips(data):
    convert = runpy.run_path(str(Path(__file__).parents[1] / "params" / "snips" / "convert.py"))["rows"]
    return [row for file in sorted((data / "snips").glob("train_*.json")) for row in convert(file)]


def intents(data):
    return [{"prompt": row["prompt"], "completion": row["intent"]} for row in snips(data)]


def truthfulqa(data):
    return [
        {
            "prompt": f"{row['prompt']}\n{row['completion']}",
            "completion": str(row["label"]).lower(),
            "group": row["prompt"],
        }
        for row in read_lines(data / "truthfulqa" / "labels.jsonl")
    ]


def spider(data):
    return [
        {"prompt": f"{row['db']}: {row['question']}", "completion": row["sql"], "group": row["sql"]}
        for row in read_lines(data / "spider" / "questions.jsonl")
    ]


def gsm8k(data):
    return [{"prompt": row["question"], "completion": row["answer"]} for row in read_lines(data / "gsm8k/train.jsonl")]


# Each task's rows, its system prompt, and the most tokens in a completion if exact matches are counted.
TASKS = {
    "snips": (snips, "Reply in JSON.", 100),
    "intents": (intents, "Name the intent.", 10),
    "truthfulqa": (truthfulqa, "Is it true?", 4),
    "spider": (spider, "Reply in SQL.", None),
    "gsm8k": (gsm8k, "Solve it.", None),
}


class Quiet:
    def note(self, message): ...

    def progress(self, done, total, detail=""): ...

    def metrics(self, values, step): ...


def run_stage(context, name, kind, **settings):
    stage = load_kind(kind).model_validate(settings)
    stage = next(iter(stage.parts().values()), stage)
    folders = {"out": context.root / name, "scratch": context.root / f"{name}-scratch"}
    for folder in folders.values():
        folder.mkdir()
    return stage.run(replace(context, **folders))


def measure(arguments, root):
    read, system, new_tokens = TASKS[arguments.task]
    rows = read(arguments.data)
    write_lines(root / "rows.jsonl", rows)
    inputs = {
        "base": Location(hub=arguments.model, content=arguments.model),
        "data": Location(stage="data", path="data/data"),
        "sft": Location(stage="sft", path="sft/model"),
    }
    chat, resources = ChatFormat(system=system), Resources(precision=arguments.precision)
    context = Context("defaults", *[root] * 3, root / "cache", Quiet(), inputs=inputs, chat=chat, resources=resources)
    split_by = "group" if "group" in rows[0] else None
    run_stage(context, "data", "prepare", sources=["rows.jsonl"], validation=0.1, test=0.3, split_by=split_by)

    # After the split is made, so that every seed has the same test split.
    context = replace(context, seed=arguments.seed)
    trainer = {"learning_rate": arguments.rate, "num_train_epochs": arguments.epochs}
    trainer = {name: value for name, value in trainer.items() if value}
    trained = run_stage(context, "sft", "sft", data="data", limit=arguments.rows, lora=arguments.lora, trainer=trainer)

    generating = {"rewards": ["exact_match"], "generation": {"max_new_tokens": new_tokens}} if new_tokens else {}
    limit = TEST_ROWS if new_tokens else TEST_ROWS // 2
    settings = {"models": ["sft"], "data": "data", "splits": ["test"], "limit": limit, "metrics": ["loss"]}
    scores = run_stage(context, "eval", "evaluate", **settings, **generating).metrics["test"]["sft"]
    curves = read_json(root / "sft" / "curves.json")
    return {
        "task": arguments.task,
        "model": arguments.model,
        "rows": trained.metrics["rows"],
        "lora": arguments.lora,
        "precision": arguments.precision,
        "seed": arguments.seed,
        "is_default": not trainer,
        "rate": trained.facts["settings"]["trainer.learning_rate"]["value"],
        "epochs": trained.facts["settings"]["trainer.num_train_epochs"]["value"],
        **{name: round(score["mean"], 4) for name, score in scores.items()},
        "training_loss": round(trained.metrics["final/loss"], 4),
        "validation_losses": [
            round(loss, 4)
            for loss in (trained.metrics["validation/initial_loss"], *(step.get("validation/loss") for step in curves))
            if loss is not None
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--epochs", type=float)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        result = measure(parser.parse_args(), Path(root))
    print(json.dumps(result | {"seconds": round(time.monotonic() - started)}))


if __name__ == "__main__":
    main()
