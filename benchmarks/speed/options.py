"""The speed benchmark's command line."""

import argparse
from pathlib import Path

from workloads import MODEL, WORKLOADS, names_for

DATASETS = ("snips", "gsm8k", "pandalm", "qa_feedback", "easy_vqa")
RESULTS = Path(__file__).parents[1] / "results.json"
MOST_SCALE = 10  # SNIPS has no more held-out requests
NAMES = [*WORKLOADS, "quickstart"]


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(DATASETS)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where every side runs")
    parser.add_argument("--model", default=MODEL, help="a causal language model with a chat template")
    parser.add_argument("--random-weights", action="store_true", help="take only the model's shape and tokenizer")
    parser.add_argument("--runs", type=int, default=3, help="the most paired runs of each workload")
    parser.add_argument("--scale", type=int, help="times as many steps: by default 1 on a CPU, 8 on a GPU")
    parser.add_argument("--work", type=Path, default=Path(".burnish/speed"), help="for what is made only once")
    parser.add_argument(
        "--out", type=Path, default=RESULTS, help="the results to update; the default also redraws the chart"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names_for(arguments.device)):
        parser.error(f"there is no workload {unknown.pop()} for --device {arguments.device}")
    if arguments.runs < 1 or not 1 <= (arguments.scale or 1) <= MOST_SCALE:
        parser.error(f"--runs must be at least 1, and --scale from 1 to {MOST_SCALE}")
    # The pictures are needed only if their workload runs.
    needed = DATASETS if "sft-vqa" in (arguments.workloads or NAMES) else DATASETS[:-1]
    if missing := [name for name in needed if not (arguments.data / name).is_dir()]:
        parser.error(f"{arguments.data} has no folder {missing[0]}; docs/speed.md says what it holds")
    arguments.scale = arguments.scale or (1 if arguments.device == "cpu" else 8)
    arguments.work = arguments.work.absolute()
    return arguments
