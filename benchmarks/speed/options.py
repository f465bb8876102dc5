"""The speed benchmark's command line."""

import argparse
from pathlib import Path

import torch
from workloads import MODEL, WORKLOADS

DATASETS = ("snips", "gsm8k", "pandalm", "qa_feedback", "easy_vqa")
RESULTS = Path(__file__).parents[1] / "results.json"
NAMES = [*WORKLOADS, "quickstart"]


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(DATASETS)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random-weights", action="store_true", help="take only the model's shape and tokenizer")
    parser.add_argument("--runs", type=int, default=3, help="the most paired runs of each workload")
    parser.add_argument("--scale", type=int, help="times as many steps: by default 1 on a CPU, 8 on a GPU")
    parser.add_argument("--work", type=Path, default=Path(".burnish/speed"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"there is no workload {unknown.pop()}")
    # The pictures are needed only if their workload runs.
    needed = DATASETS if "sft-vqa" in (arguments.workloads or NAMES) else DATASETS[:-1]
    if missing := [name for name in needed if not (arguments.data / name).is_dir()]:
        parser.error(f"{arguments.data} has no folder {missing[0]}; docs/speed.md says what it holds")
    arguments.scale = arguments.scale or (1 if arguments.device == "cpu" else 8)
    arguments.work = arguments.work.absolute()
    return arguments
