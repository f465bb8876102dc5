"""Time burnish against the fastest correct peer, on the same model and rows.

    python benchmarks/speed --data ../shared/data --device cpu

docs/speed.md has the method. What need be done only once is kept in --work: the peers' environments, a briefly tuned
model for the SNIPS answers, the float64 gradients and the trials of the peers' options. Delete it to do those again.
"""

import argparse
from importlib.metadata import version
from pathlib import Path

import quickstart
import torch
from peers import PEERS
from race import Race, hardware_name
from report import draw, table
from workloads import SEEING_MODEL, WORKLOADS

from burnish.system.environment import shorten_spin_waits
from burnish.system.storage import read_json, write_json
from tasks import make_task, say

DATASETS = ("snips", "gsm8k", "pandalm", "qa_feedback", "easy_vqa")
NAMES = [*WORKLOADS, "quickstart"]
RESULTS = Path(__file__).parents[1] / "results.json"
CHART = Path(__file__).parents[2] / "docs" / "speed.png"


def measure(name: str, arguments: argparse.Namespace) -> dict:
    say(name)
    if name == "quickstart":
        result = quickstart.result()
    else:
        workload = WORKLOADS[name]
        task = make_task(workload, arguments)
        result = Race(task, workload, arguments.work).result(arguments.runs) | {
            "target": workload.target,
            "model": workload.model or arguments.model,
            "weights": "random"
            if workload.is_hybrid or (arguments.random_weights and not workload.model)
            else "published",
            "batch_size": task.batch_size,
            "rows": len(task.rows) - task.warm_up,
        }
    versions = {library: version(library) for library in ("torch", "transformers", "trl")}
    versions |= dict(requirement.split("==") for requirement in PEERS.values())
    hardware = hardware_name(arguments.device)
    return {"workload": name, "device": arguments.device, **result, "hardware": hardware, "versions": versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(DATASETS)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default=quickstart.MODEL)
    parser.add_argument("--random-weights", action="store_true", help="take only the model's shape and tokenizer")
    parser.add_argument("--runs", type=int, default=3, help="the most paired runs of each workload")
    parser.add_argument("--scale", type=int, help="times as many steps: by default 1 on a CPU, 16 on a GPU")
    parser.add_argument("--work", type=Path, default=Path(".burnish/speed"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(NAMES):
        parser.error(f"there is no workload {unknown.pop()}")
    if missing := [name for name in DATASETS if not (arguments.data / name).is_dir()]:
        parser.error(f"{arguments.data} has no folder {missing[0]}; docs/speed.md says what it holds")
    arguments.scale = arguments.scale or (1 if arguments.device == "cpu" else 16)
    arguments.work = arguments.work.absolute()
    shorten_spin_waits()  # as the `burnish` command does, and here for every side
    # The results of other workloads, devices and models stay.
    earlier = read_json(arguments.out) if arguments.out.exists() else []
    results = {(one["device"], one["model"], one["workload"]): one for one in earlier}
    only_on_cpu = ("evaluate-snips-llama", "quickstart") if arguments.device != "cpu" else ()
    for name in arguments.workloads or [name for name in NAMES if name not in only_on_cpu]:
        result = measure(name, arguments)
        results[arguments.device, result["model"], name] = result
        write_json(arguments.out, list(results.values()))
    models = (arguments.model, SEEING_MODEL)
    shown = [one for (device, model, _), one in results.items() if device == arguments.device and model in models]
    print(table(shown))
    if arguments.out == RESULTS and (arguments.device, arguments.model) == ("cpu", quickstart.MODEL):
        draw(shown, CHART)


if __name__ == "__main__":
    main()
