"""Run real stages for two steps, each in fresh processes, and set `check`'s estimate beside the measured peak.

    python benchmarks/memory.py [CASE ...] [--device cpu|cuda] [--model ID_OR_FOLDER] [--json FILE]

On a CPU the peak is the largest rank's anonymous resident memory, read every 2 ms. The pages of mapped files (weights
and libraries) are left out, since the kernel takes them back when memory is short; the JSON has the peak with them
too. On CUDA it is the most that torch reserved, and what the device holds outside torch, so use an idle device.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import tempfile
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[1]
BATCH = 8
LORA = {"lora": {"r": 16}}
QLORA = LORA | {"quantize": "nf4"}
ANSWERING = {"rewards": ["rewards.py:varied"], "generation": {"max_new_tokens": 16}}
TWO = {"devices": 2}
# The kind, its settings and its resources.
CASES = {
    "sft": ("sft", {}, {"gradient_checkpointing": False}),
    "sft-checkpointing": ("sft", {}, {"gradient_checkpointing": True}),
    "sft-lora": ("sft", LORA, {}),
    "sft-qlora": ("sft", QLORA, {}),
    "sft-adam8": ("sft", {"trainer": {"optim": "adamw_bnb_8bit"}}, {}),
    "reward": ("reward", {}, {}),
    "dpo": ("dpo", {}, {}),
    "grpo": ("grpo", ANSWERING | {"batch_size": 4, "trainer": {"beta": 0.04, "num_generations": 4}}, {}),
    "ppo": ("ppo", ANSWERING | {"train_layers": 2}, {}),
    "distill": ("distill", {"teacher": "base", "generation": ANSWERING["generation"]}, {}),
    "evaluate": ("evaluate", ANSWERING | {"splits": ["test"]}, {}),
    "ddp": ("sft", {}, TWO),
    "fsdp": ("sft", {}, TWO | {"strategy": "fsdp"}),
    "fsdp-qlora": ("sft", QLORA, TWO | {"strategy": "fsdp"}),
    "deepspeed": ("sft", {}, TWO | {"strategy": "deepspeed"}),
    "context-parallel": ("sft", {}, TWO | {"context_parallel": 2}),
}
REWARD = """\
import zlib

def varied(completions, **_):
    return [zlib.crc32(str(one).encode()) / 2**32 for one in completions]
"""

# Forked from a process that has done the imports and has not touched CUDA.
FORKING = multiprocessing.get_context("forkserver")
# Some other trainers import bitsandbytes, which asks the device what it is.
PRELOADED = ["burnish.training.train", "burnish.training.methods.sft", "transformers.models.llama.modeling_llama"]


class Silent:
    def note(self, message): ...

    def progress(self, done, total, detail=""): ...

    def metrics(self, values, step): ...


def write_rows(folder, words):
    """Each turn has about `words` words, drawn from the quickstart's requests, so that rows share only the template."""
    from burnish.data.store import write_splits
    from burnish.system.storage import read_lines

    requests = read_lines(ROOT / "params" / "quickstart" / "requests.jsonl")
    known, draw = sorted({word for row in requests for word in re.findall("[a-z]+", row["prompt"])}), random.Random(0)

    def turn(role):
        return [
            {"role": role, "content": " ".join(draw.choices(known, k=draw.randint(words * 3 // 4, words * 5 // 4)))}
        ]

    chats = [{"messages": turn("user") + turn("assistant")} for _ in range(2 * BATCH + 64)]
    pairs = [{"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")} for _ in range(16)]
    write_splits(folder / "chats", {"train": chats[: 2 * BATCH], "test": chats[2 * BATCH :]})
    write_splits(folder / "pairs", {"train": pairs})
    (folder / "rewards.py").write_text(REWARD)


def stage_in(folder, case, options, world):
    from burnish.core.settings import Resources
    from burnish.data.tokenization.chat import ChatFormat
    from burnish.kinds.context import Context, Location
    from burnish.kinds.registry import load_kind

    kind, settings, resources = CASES[case]
    if "trainer" in (made := load_kind(kind)).model_fields:
        settings = (
            {"batch_size": BATCH} | settings | {"trainer": settings.get("trainer", {}) | {"max_steps": options.steps}}
        )
    stage = made.model_validate({"data": "data", **settings})
    is_folder = Path(options.model).is_dir()
    model = Location(path=str(Path(options.model).resolve())) if is_folder else Location(hub=options.model)
    (out := folder / f"out-{world.rank}").mkdir(exist_ok=True)
    context = Context(
        recipe="memory",
        root=folder,
        out=out,
        scratch=folder / "scratch",
        cache=folder / "cache",
        reporter=Silent(),
        inputs={
            "base": model.model_copy(update={"content": "base"}),
            "data": Location(path="pairs" if getattr(made, "dataset_type", "") == "pairs" else "chats"),
        },
        chat=ChatFormat(chat_template=options.template),
        resources=Resources(**resources, sampler="builtin", shared_prefix=not options.plain),
        device=options.device,
        is_smoke=True,  # a model that is its own teacher does not change
        world=world,
    )
    return next(iter(stage.parts().values()), stage), context


def estimate(folder, case, options):
    from burnish.core.world import World
    from burnish.models.hardware import Hardware
    from burnish.training.memory.estimate import memory_for

    stage, context = stage_in(folder, case, options, World())
    # As `check --gpu-memory` does, which opens no context on the device.
    hardware = Hardware.planned() if options.device == "cuda" else Hardware.named("cpu")
    return memory_for(
        stage.estimate_on_data(replace(context, device="cpu")).workload, hardware, context.resources
    ).device


def run(folder, case, options, rank, ranks):
    """What torch knows of this rank's peak on a CUDA device."""
    import torch

    from burnish.core.world import World

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if on_cuda := options.device == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices()[rank]
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    store = torch.distributed.FileStore(str(folder / "meeting"), ranks)
    world = World(rank, ranks, store, "nccl" if on_cuda else "gloo", is_local_main_process=rank == 0)
    stage, context = stage_in(folder, case, options, world)
    stage.run(context)
    if not on_cuda:
        return {}
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    reserved, allocated = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    return {"peak": reserved + outside, "reserved": reserved, "allocated": allocated, "context": outside}


def visible_devices():
    from burnish.runner.launch.devices import find_devices

    return [device.id for device in find_devices("cuda")]


def serve(line, function, arguments):
    try:
        line.send((function(*arguments), None))
    except Exception:  # noqa: BLE001 - printed in the case's row
        line.send((None, traceback.format_exc()))
    line.recv()  # the other ranks may still need this one


def in_processes(function, calls):
    """What each call gives, with the peaks of its process."""
    lines = [FORKING.Pipe() for _ in calls]
    processes = [
        FORKING.Process(target=serve, args=(b, function, one)) for (_, b), one in zip(lines, calls, strict=True)
    ]
    found, peaks = {}, [{"RssAnon": 0, "VmRSS": 0} for _ in calls]
    try:
        for process in processes:
            process.start()
        while len(found) < len(calls):
            for process, peak in zip(processes, peaks, strict=True):
                if not process.is_alive():
                    raise RuntimeError(f"a process ended with status {process.exitcode}")
                status = Path(f"/proc/{process.pid}/status").read_text()
                for name, size in re.findall(r"(RssAnon|VmRSS):\s+(\d+)", status):
                    peak[name] = max(peak[name], 1024 * int(size))
            for line in wait([line for line, _ in lines], 0.002):
                found[line], error = line.recv()
                if error:
                    raise RuntimeError(error)
        return [(found[line], peak) for (line, _), peak in zip(lines, peaks, strict=True)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def measure(folder, case, options):
    ranks, started = CASES[case][2].get("devices", 1), time.monotonic()
    found = [
        {"peak": host["RssAnon"], "host": host["RssAnon"], "host_with_files": host["VmRSS"]} | on_device
        for on_device, host in in_processes(run, [(folder, case, options, rank, ranks) for rank in range(ranks)])
    ]
    figures = {"ranks": [one["peak"] for one in found], "seconds": round(time.monotonic() - started, 1)}
    return max(found, key=lambda one: one["peak"]) | figures


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"By default all that can run: {', '.join(CASES)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub id or a folder.")
    parser.add_argument("--template", help="A chat template, such as chatml, for a model that has none.")
    parser.add_argument("--plain", action="store_true", help="Without the engine.")
    parser.add_argument("--words", type=int, help="Of each turn: 24 on a CPU, and 400 on CUDA.")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--json", type=Path, help="Written after each case.")
    parser.add_argument("--peaks", type=Path, help="Take the peaks from an earlier --json, and only estimate.")
    parser.add_argument("--no-estimate", action="store_true", help="Only measure. --peaks needs no GPU.")
    parser.add_argument("--no-preload", action="store_true", help="Slower, for libraries whose import touches CUDA.")
    peaks = parser.parse_args().peaks
    earlier = json.loads(peaks.read_text()) if peaks else {"options": {}, "cases": {}}
    parser.set_defaults(**earlier["options"])
    options = parser.parse_args()
    options.words = options.words or (400 if options.device == "cuda" else 24)
    devices = len(visible_devices()) if options.device == "cuda" and not peaks else 2
    possible = [case for case in (earlier["cases"] if peaks else CASES) if CASES[case][2].get("devices", 1) <= devices]
    for case in set(options.cases) - set(possible):
        parser.error(f"{case} is not among the cases that can run: {', '.join(possible)}")
    options.cases = options.cases or possible
    return options, earlier["cases"]


def row_of(found):
    sizes = [f"{found[name] / 2**20:,.0f}" if name in found else "" for name in ("estimate", "peak")]
    in_use = f"  {(found['allocated'] + found['context']) / 2**20:,.0f} MB in use" if "allocated" in found else ""
    return f"{sizes[0]:>12} {sizes[1]:>9} {found.get('ratio', ''):>6}{in_use}"


def main():
    options, peaks = parse()
    # Asked through NVML, whether there is a GPU does not spoil the fork server's children.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    FORKING.set_forkserver_preload([] if options.no_preload else PRELOADED)
    results = {
        "options": {name: vars(options)[name] for name in ("device", "model", "template", "plain", "words", "steps")},
        "cases": {},
    }
    print(f"{'case':<18} {'estimate, MB':>12} {'peak, MB':>9} {'ratio':>6}", flush=True)
    has_failed = False
    for case in options.cases:
        with tempfile.TemporaryDirectory() as name:
            write_rows(folder := Path(name), options.words)
            try:
                found = results["cases"][case] = peaks.get(case) or measure(folder, case, options)
                if not options.no_estimate:
                    found["estimate"] = in_processes(estimate, [(folder, case, options)])[0][0]
                    found["ratio"] = round(found["estimate"] / found["peak"], 2)
                row = row_of(found)
            except (RuntimeError, EOFError) as error:
                row, has_failed = f"failed: {error!s}", True
        print(f"{case:<18} {row}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    return int(has_failed)


if __name__ == "__main__":
    raise SystemExit(main())
