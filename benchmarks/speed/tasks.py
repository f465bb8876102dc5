"""Turn a workload into the task that every side gets: the model, the rows' tokens and GRPO's rollouts."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import fresh
from meter import ANSWERS_EACH, Task
from workloads import IMAGE_PROCESSOR, Workload, snips, turn, typical

from burnish.data.images import IMAGES_FOLDER, ImageStore, image_name
from burnish.data.records import convert_record
from burnish.data.store import write_splits
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.data.tokenization.rows import RowEncoder
from burnish.scoring.builtin import json_fields
from burnish.system.storage import digest, read_json, write_bytes, write_json

FORMS = {"sft": "demonstrations", "dpo": "pairs", "reward": "scored_pairs"}
# Rows and batch size. Random weights have the language to learn too.
TUNING, TUNING_FROM_RANDOM = (320, 8), (12800, 128)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def make_task(workload: Workload, arguments: argparse.Namespace) -> Task:
    warm_up, timed = workload.rows(arguments.data, arguments.scale)
    model, records = workload.model or arguments.model, warm_up + timed
    task = Task(
        workload.kind, model, arguments.device, workload.batch_size, len(warm_up), records, [], workload.has_lora
    )
    if workload.model:
        return _with_images(task, arguments.work / "pictures")
    if arguments.random_weights:
        task = replace(task, model=_random_model(task, arguments.work, None))
    encoder = Encoder.load(task.model, ChatFormat())
    if task.kind in FORMS:
        rows = RowEncoder(encoder, FORMS[task.kind], None, "drop", "assistant")(records).table.to_pylist()
        assert len(rows) == len(records), "some rows could not be encoded"
        task = replace(task, rows=rows)
    else:
        task = replace(
            task,
            model=_tuned_model(task, arguments),
            rows=[{"prompt_ids": encoder.prompt(convert_record(record, "prompts")[0])} for record in records],
            max_new_tokens=workload.max_new_tokens,
            stop_ids=list(encoder.stop_ids),
            samples=workload.samples,
        )
    if task.kind == "grpo":
        task = _with_rollouts(task, encoder, arguments.work)
    # In GRPO, a random model learns from the tuned model's rollouts, whose rewards differ.
    return replace(task, model=_random_model(task, arguments.work, workload.design)) if workload.design else task


def _random_model(task: Task, work: Path, design: dict | None) -> str:
    folder = work / f"random-{digest(task.model, design)[:8]}"
    if not (folder / "tokenizer_config.json").exists():
        fresh.call("randomise", task.model, task.device, folder, design)
    return str(folder)


def _tuned_model(task: Task, arguments: argparse.Namespace) -> str:
    """The base model never stops and never scores, which would leave GRPO nothing to learn from."""
    folder = arguments.work / f"tuned-{digest(task.model)[:8]}"
    if not (folder / "out" / "curves.json").exists():
        count, batch_size = TUNING_FROM_RANDOM if arguments.random_weights else TUNING
        say(f"Tuning {task.model} on {count} SNIPS requests, once.")
        fresh.call("tune", task.model, task.device, typical(snips(arguments.data), count), batch_size, folder)
    return str(folder / "out" / "model")


def _with_rollouts(task: Task, encoder: Encoder, work: Path) -> Task:
    file = work / f"rollouts-{digest(task.model, task.rows, task.max_new_tokens)[:8]}.json"
    if not file.exists():
        write_json(file, fresh.call("rollouts", task))
    rollouts = read_json(file)
    answers = [turn("assistant", encoder.tokenizer.decode(ids, skip_special_tokens=True)) for ids in rollouts]
    solutions = [record["messages"][-1]["content"] for record in task.records for _ in range(ANSWERS_EACH)]
    return replace(task, rollouts=rollouts, rewards=json_fields(completions=answers, solution=solutions))


def _with_images(task: Task, dataset: Path) -> Task:
    for asking in (record["messages"][0] for record in task.records):
        (content,) = asking["images"]
        asking["images"] = [image_name(content)]
        write_bytes(dataset / IMAGES_FOLDER / image_name(content), content)
    write_splits(dataset, {"train": task.records})
    store = ImageStore((dataset / IMAGES_FOLDER,))
    encoder = Encoder.load(task.model, ChatFormat(image_processor=IMAGE_PROCESSOR), images=store)
    rows = RowEncoder(encoder, "demonstrations", None, "drop", "assistant")(task.records).table.to_pylist()
    return replace(task, rows=rows, dataset=str(dataset))
