"""Time preparing, encoding and packing against TRL's tokenise-and-pack, and see how they scale.

    python benchmarks/data_speed.py --data ../shared/data

The rows are GSM8K's training problems and Open-Assistant's chats, repeated, with a number before every turn
so that no two texts are the same. Their vocabulary is still that of 8,002 rows, which helps the word caches
of both sides.

Each run has a fresh process and empty caches. Its clock leaves out imports and loading the tokenizer, and
goes from a JSONL file to packed rows on disk.
"""

import argparse
import json
import os
import platform
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import psutil

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
SEED_FILES = ("gsm8k/train.jsonl", "oasst/chats.jsonl")

# A run returns a function that counts its rows and tokens once the clock has stopped.
Run = Callable[[], Callable[[], dict[str, int]]]


class Silent:
    """A reporter that says nothing."""

    def note(self, message: str) -> None: ...

    def progress(self, done: int, total: int, detail: str = "") -> None: ...


def burnish_run(file: Path, scratch: Path, model: str, max_length: int) -> Run:
    """Return a run that prepares, encodes and packs `file` with burnish."""
    import pandas  # noqa: F401  (Arrow would import it on first use, with the clock running)

    from burnish.data.prepare.prepare import prepare
    from burnish.data.prepare.settings import PrepareSettings
    from burnish.data.tokenization.chat import ChatFormat
    from burnish.data.tokenization.dataset import encode_split
    from burnish.data.tokenization.encoder import Encoder

    encoder = Encoder.load(model, ChatFormat())

    def run():
        settings = PrepareSettings(sources=[file.name], validation=0, test=0)
        prepare(settings, lambda source: (file.parent, None), scratch, 0, encoder, Silent())
        options = {"token_format": "demonstrations", "max_length": max_length, "packing": "bfd"}
        encoded = encode_split(scratch / "data", "train", encoder, cache=scratch / "cache", **options)
        return lambda: {"packed_rows": encoded.rows, "tokens": encoded.tokens}

    return run


def trl_run(file: Path, scratch: Path, model: str, max_length: int, *, masks: bool) -> Run:
    """Return a run that tokenises and packs `file` with TRL. With `masks` it also finds the assistant's tokens."""
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    # The trainer prepares its data as it is built, and for that any model will do.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stand_in = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(
        str(scratch),
        packing=True,
        max_length=max_length,
        assistant_only_loss=masks,
        dataset_num_proc=CORES,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )

    def run():
        rows = load_dataset("json", data_files=str(file), split="train", cache_dir=str(scratch / "cache"))
        packed = SFTTrainer(stand_in, config, train_dataset=rows, processing_class=tokenizer).train_dataset
        return lambda: {"packed_rows": len(packed), "tokens": sum(map(sum, packed["seq_lengths"]))}

    return run


# TRL's default trains on every token, which is less work than finding the assistant's.
RUNS = {
    "burnish": burnish_run,
    "trl_assistant_only": partial(trl_run, masks=True),
    "trl_all_tokens": partial(trl_run, masks=False),
}


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def time_run(name: str, file: Path, model: str, max_length: int) -> dict[str, float]:
    """Do one of `RUNS` in this process, and return its times and counts."""
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        run = RUNS[name](file, Path(scratch), model, max_length)
        wall_start, cpu_start = time.perf_counter(), cpu_seconds()
        count = run()
        wall, cpu = time.perf_counter() - wall_start, cpu_seconds() - cpu_start
        return {"seconds": round(wall, 2), "cpu_seconds": round(cpu, 2), **count()}


def tree_memory(process: psutil.Process) -> int:
    """Return the bytes that a process and its children hold.

    A page that forked workers share counts once on Linux (PSS), and elsewhere once for each worker.
    """
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss if psutil.LINUX else member.memory_info().rss
    return total


def measure(name: str, file: Path, arguments: argparse.Namespace) -> dict[str, float]:
    """Do one of `RUNS` in a fresh process, and return its times, counts and peak memory."""
    command = [sys.executable, __file__, "--child", name, "--data", str(file)]
    command += ["--model", arguments.model, "--max-length", str(arguments.max_length)]
    quiet = {
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_OFFLINE": "1",
    }
    child = psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | quiet)
    peak = 0
    while child.poll() is None:
        peak = max(peak, tree_memory(child))
        time.sleep(0.25)
    if child.returncode:
        sys.exit(f"The run of {name} failed.")
    return json.loads(child.stdout.readlines()[-1]) | {"peak_megabytes": round(peak / 1e6)}


def write_rows(data: Path, count: int, folder: Path) -> Path:
    """Write `count` distinct conversations to a JSONL file in `folder`, and return its path."""
    from burnish.data.readers.read import read_source
    from burnish.data.sources import Source

    chats = [row.record["messages"] for name in SEED_FILES for row in read_source(Source(path=name), data)]
    random.Random(0).shuffle(chats)
    path = folder / f"{count}.jsonl"
    with path.open("w") as file:
        for number, chat in enumerate(islice(cycle(chats), count)):
            turns = [{"role": turn["role"], "content": f"({number}) {turn['content']}"} for turn in chat]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def compare(arguments: argparse.Namespace) -> dict[str, object]:
    """Time burnish against TRL, and then burnish alone on the large file."""
    from transformers import AutoTokenizer

    # Fetched here, so that the runs can stay offline.
    AutoTokenizer.from_pretrained(arguments.model)
    results = {
        "machine": platform.platform(),
        "cores": CORES,
        "model": arguments.model,
        "rows": arguments.rows,
    }
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        file = write_rows(arguments.data, arguments.rows, Path(scratch))
        runs = {name: measure(name, file, arguments) for name in (*arguments.against, "burnish")}
        ours = runs["burnish"]
        results |= runs
        results["speedup"] = {
            name: {clock: round(run[clock] / ours[clock], 2) for clock in ("seconds", "cpu_seconds")}
            for name, run in runs.items()
            if run is not ours
        }
        if arguments.large_rows:
            large = measure("burnish", write_rows(arguments.data, arguments.large_rows, Path(scratch)), arguments)
            # A shared machine's speed drifts over minutes, so the small size is timed on both sides of the large.
            small = [ours["seconds"], measure("burnish", file, arguments)["seconds"]]
            growth = {"small_seconds": small, "time_growth": round(large["seconds"] / fmean(small), 2)}
            results["burnish_large"] = {"rows": arguments.large_rows, **large, **growth}
    return results


def main() -> None:
    """Parse the command line, and print the results as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help=f"holds {' and '.join(SEED_FILES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000, help="for the comparison with TRL")
    parser.add_argument("--large-rows", type=int, default=1_000_000, help="for the scaling run; 0 skips it")
    trl_runs = [name for name in RUNS if name != "burnish"]
    parser.add_argument("--against", nargs="*", choices=trl_runs, default=trl_runs, help="none skips TRL")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--scratch", type=Path, help="where to write; a million rows take about 5 GB")
    parser.add_argument("--child", choices=RUNS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(time_run(arguments.child, arguments.data, arguments.model, arguments.max_length)))
    else:
        print(json.dumps(compare(arguments), indent=2))


if __name__ == "__main__":
    main()
