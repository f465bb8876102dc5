"""Time burnish against TRL at its best, on the same model and rows, and compare their gradients.

    python benchmarks/speed --data ../shared/data --device cpu

Every run has a fresh process and empty caches. TRL's options are first tried one by one; then the fastest of them
and burnish run in turn. docs/results.md has the method. What need be done only once (a briefly tuned model for the
SNIPS answers, and the trials of TRL's options) is kept in --work: delete that folder to do it again.
"""

import argparse
import platform
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

import fresh
import torch
from arithmetic import step_arithmetic
from meter import Task, gradient_error
from theirs import Options
from workloads import ANSWERS_EACH, IMAGE_PROCESSOR, SEEING_MODEL, WORKLOADS, Workload, snips, typical

from burnish.data.images import IMAGES_FOLDER, ImageStore, image_name
from burnish.data.records import convert_record
from burnish.data.store import write_splits
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.data.tokenization.rows import RowEncoder
from burnish.system import markdown
from burnish.system.storage import digest, read_json, write_bytes, write_json

DATASETS = ("snips", "gsm8k", "pandalm", "qa_feedback", "easy_vqa")
FORMS = {"sft": "demonstrations", "dpo": "pairs", "reward": "scored_pairs"}
# Rows and batch size. Random weights have the language to learn too.
TUNING, TUNING_FROM_RANDOM = (320, 8), (12800, 128)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def make_task(workload: Workload, arguments: argparse.Namespace) -> Task:
    model, device, records = arguments.model, arguments.device, workload.rows(arguments.data, arguments.scale)
    if workload.model:
        return image_task(workload, records, arguments)
    if arguments.random_weights:
        model = str(arguments.work / f"random-{digest(model)[:8]}")
        if not Path(model, "tokenizer_config.json").exists():
            fresh.call("randomise", arguments.model, device, Path(model))
    encoder = Encoder.load(model, ChatFormat())
    rollouts = []
    if workload.kind in FORMS:
        rows = RowEncoder(encoder, FORMS[workload.kind], None, "drop", "assistant")(records).table.to_pylist()
        assert len(rows) == len(records), "some rows could not be encoded"
    else:
        # The base model never stops and never scores, which would leave GRPO nothing to learn from.
        tuned = arguments.work / f"tuned-{digest(model)[:8]}"
        if not (tuned / "out" / "curves.json").exists():
            count, batch_size = TUNING_FROM_RANDOM if arguments.random_weights else TUNING
            say(f"Tuning {model} on {count} SNIPS requests, once.")
            fresh.call("tune", model, device, typical(snips(arguments.data), count), batch_size, tuned)
        model = str(tuned / "out" / "model")
        rows = [{"prompt_ids": encoder.prompt(convert_record(record, "prompts")[0])} for record in records]
        if workload.kind == "grpo":
            rollouts = fresh.call("rollouts", model, device, [row["prompt_ids"] for row in rows])
    return Task(workload.kind, model, device, workload.batch_size, records, rows, rollouts, list(encoder.stop_ids))


def image_task(workload: Workload, records: list[dict], arguments: argparse.Namespace) -> Task:
    dataset = arguments.work / "pictures"
    for turn in (record["messages"][0] for record in records):
        (content,) = turn["images"]
        turn["images"] = [image_name(content)]
        write_bytes(dataset / IMAGES_FOLDER / image_name(content), content)
    write_splits(dataset, {"train": records})
    store = ImageStore((dataset / IMAGES_FOLDER,))
    encoder = Encoder.load(workload.model, ChatFormat(image_processor=IMAGE_PROCESSOR), images=store)
    rows = RowEncoder(encoder, "demonstrations", None, "drop", "assistant")(records).table.to_pylist()
    return Task("sft", workload.model, arguments.device, workload.batch_size, records, rows, [], [], str(dataset))


def try_options(task: Task, workload: Workload, work: Path) -> tuple[Options, dict[Options, float]]:
    """The best, and the seconds of each one tried. A micro-batch is doubled or halved for as long as that helps."""
    key = digest(asdict(task), version("trl"), version("torch"), hardware_name(task.device))
    file = work / f"trials-{key[:16]}.json"
    kept = read_json(file) if file.exists() else {}
    tried: dict[Options, float] = {}

    def seconds(options: Options) -> float:
        if str(options) not in kept:
            try:
                kept[str(options)] = fresh.run(task, options)["seconds"]
            except torch.OutOfMemoryError:
                kept[str(options)] = None
            say(f"  trial of TRL, {options}: {round(kept[str(options)] or 0, 1) or 'out of memory'}")
            write_json(file, kept)
        if kept[str(options)] is None:
            return float("inf")
        return tried.setdefault(options, kept[str(options)])

    def climb(options: Options, least: int = 1) -> Options:
        sizes = [size for size in (2**power for power in range(12)) if least <= size <= most]
        while True:
            seconds(options)
            near = [replace(options, micro_batch=n) for n in (2 * options.micro_batch, options.micro_batch // 2)]
            better = (one for one in near if one.micro_batch in sizes and seconds(one) < seconds(options))
            if (faster := next(better, None)) is None:
                return options
            options = faster

    whole = {"grpo": task.batch_size * ANSWERS_EACH, "evaluate": len(task.rows)}.get(task.kind, task.batch_size)
    most = workload.most_padded if workload.most_padded and task.device == "cpu" else whole
    seconds(Options(most, is_plain=True))
    # A pair of long rows fills a CPU's matrix products, so a second adds only padding, as the plain trial shows.
    if most < whole:
        return Options(1), tried
    first = Options({"grpo": 8, "evaluate": 32}.get(task.kind, 1))
    if task.device == "cuda":
        first = Options(whole, without_cudnn=True)
    best = climb(first)
    if task.kind == "sft" and not task.dataset:  # TRL has no padding-free pass for images
        climb(replace(first, micro_batch=max(2, first.micro_batch), padding_free=True), least=2)
    # On a GPU it would turn the weights that GRPO trains into bfloat16 for good.
    paged = replace(best, micro_batch=best.micro_batch if task.kind == "grpo" else whole, continuous_batching=True)
    if (task.kind == "evaluate" and workload.rival(paged)) or (task.kind, task.device) == ("grpo", "cpu"):
        seconds(paged)
    return min(filter(workload.rival, tried), key=tried.__getitem__), tried


def compare(task: Task, best: Options, runs: int) -> dict:
    pairs, error = [], None
    with tempfile.TemporaryDirectory() as folder:
        for index in range(runs):
            is_kept = index == 0 and task.kind != "evaluate"
            files = {side: Path(folder, side) if is_kept else None for side in ("ours", "theirs")}
            # Each goes first in turn, since a shared machine's speed drifts.
            sides = [("ours", None), ("theirs", best)][:: -1 if index % 2 else 1]
            pairs.append({side: fresh.run(task, options, files[side]) for side, options in sides})
            say(f"  burnish {pairs[-1]['ours']['seconds']:.1f} s, TRL {pairs[-1]['theirs']['seconds']:.1f} s")
            error = gradient_error(*files.values()) if is_kept else error
    ours, theirs = pairs[0]["ours"], pairs[0]["theirs"]
    result = {
        "speedup": median(pair["theirs"]["seconds"] / pair["ours"]["seconds"] for pair in pairs),
        "memory_ratio": median(pair["ours"]["memory"] / pair["theirs"]["memory"] for pair in pairs),
        "gradient_error": error,
    }
    for side, name in (("ours", "burnish"), ("theirs", "trl")):
        result[f"{name}_seconds"] = [round(pair[side]["seconds"], 2) for pair in pairs]
        result[f"{name}_gigabytes"] = round(median(pair[side]["memory"] for pair in pairs) / 2**30, 2)
    if task.kind == "evaluate":
        result["answers_that_differ"] = sum(a != b for a, b in zip(ours["answers"], theirs["answers"], strict=True))
    elif task.kind == "grpo":
        result["groups_without_variance"] = ours["groups_without_variance"]
    elif not task.dataset:
        steps = step_arithmetic(task)
        result |= {name: sum(step[name] for step in steps) for name in ("tokens", "distinct_tokens")}
        # DPO's reference makes one more forward pass.
        flops = sum(step["flops"] for step in steps) * (4 / 3 if task.kind == "dpo" else 1)
        mine = [pair["ours"] for pair in pairs]
        result["gflops"] = round(median(flops / run["seconds"] for run in mine) / 1e9, 1)
        result["peak_gflops"] = round(median(run["peak_flops"] for run in mine) / 1e9, 1)
        result["share_of_peak"] = median(flops / run["seconds"] / run["peak_flops"] for run in mine)
    return result


def measure(name: str, arguments: argparse.Namespace) -> dict:
    say(name)
    task = make_task(workload := WORKLOADS[name], arguments)
    best, tried = try_options(task, workload, arguments.work)
    result = compare(task, best, arguments.runs)
    plain = next((seconds for options, seconds in tried.items() if options.is_plain), None)
    return {
        "workload": name,
        "device": task.device,
        **result,
        "target": workload.target,
        "speedup_over_padded": plain and plain / median(result["burnish_seconds"]),
        "trl_options": str(best),
        "trl_trial_seconds": {str(options): round(seconds, 2) for options, seconds in tried.items()},
        "model": workload.model or arguments.model,
        "weights": "random" if arguments.random_weights and not workload.model else "published",
        "batch_size": task.batch_size,
        "rows": len(task.rows),
        "hardware": hardware_name(task.device),
        "versions": {library: version(library) for library in ("torch", "transformers", "trl")},
    }


def hardware_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def table(results: list[dict]) -> str:
    columns = {
        "workload": ("workload", ""),
        "target": ("target", "g"),
        "speedup": ("times TRL at its best", ".2f"),
        "speedup_over_padded": ("times TRL, padded", ".2f"),
        "memory_ratio": ("memory ratio", ".2f"),
        "gradient_error": ("gradient error", ".1e"),
        "share_of_peak": ("share of peak", ".0%"),
        "trl_options": ("TRL's best", ""),
    }
    rows = [
        ["" if one.get(key) is None else format(one[key], style) for key, (_, style) in columns.items()]
        for one in results
    ]
    return markdown.table([title for title, _ in columns.values()], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(DATASETS)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="take only the model's shape and tokenizer")
    parser.add_argument("--runs", type=int, default=3, help="paired runs of each workload")
    parser.add_argument("--scale", type=int, help="times as many steps: by default 1 on a CPU, 16 on a GPU")
    parser.add_argument("--work", type=Path, default=Path(".burnish/speed"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if missing := [name for name in DATASETS if not (arguments.data / name).is_dir()]:
        parser.error(f"{arguments.data} has no folder {missing[0]}; docs/results.md says what it holds")
    arguments.scale = arguments.scale or (1 if arguments.device == "cpu" else 16)
    arguments.work = arguments.work.absolute()
    # The results of other workloads, devices and models stay.
    earlier = read_json(arguments.out) if arguments.out.exists() else []
    results = {(one["device"], one["model"], one["workload"]): one for one in earlier}
    for name in arguments.workloads or WORKLOADS:
        results[arguments.device, WORKLOADS[name].model or arguments.model, name] = measure(name, arguments)
        write_json(arguments.out, list(results.values()))
    shown = [(arguments.device, model) for model in (arguments.model, SEEING_MODEL)]
    print(table([one for key, one in results.items() if key[:2] in shown]))


if __name__ == "__main__":
    main()
