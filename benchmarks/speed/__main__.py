"""Time burnish against the fastest correct peer, on the same model and rows.

    python benchmarks/speed --data ../shared/data --device cpu

docs/speed.md has the method. What need be done only once is kept in --work: the peers' environments, a briefly tuned
model for the SNIPS answers, the exact gradients and the trials of the peers' options. Delete it to do those again.
"""

import argparse
from importlib.metadata import version
from pathlib import Path

import quickstart
from options import RESULTS, parse_options
from peers import PEERS
from race import HAS_LIGER, Race, hardware_name
from report import draw, table
from workloads import MODEL, SEEING_MODEL, WORKLOADS, names_for

from burnish.system.environment import tune_torch_on_cpu
from burnish.system.storage import read_json, write_json
from tasks import make_task, say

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
            if workload.design or (arguments.random_weights and not workload.model)
            else "published",
            "batch_size": task.batch_size,
            "rows": len(task.rows) - task.warm_up,
        }
    versions = {library: version(library) for library in ("torch", "transformers", "trl")}
    if arguments.device == "cpu":
        versions |= dict(requirement.split("==") for requirement in PEERS.values())
    elif HAS_LIGER:
        versions["liger-kernel"] = version("liger-kernel")
    hardware = hardware_name(arguments.device)
    return {"workload": name, "device": arguments.device, **result, "hardware": hardware, "versions": versions}


def main() -> None:
    arguments = parse_options(__doc__)
    tune_torch_on_cpu()  # as the `burnish` command does, and here for every side but TRL as shipped
    # The results of other workloads, devices and models stay.
    earlier = read_json(arguments.out) if arguments.out.exists() else []
    results = {(one["device"], one["model"], one["workload"]): one for one in earlier}
    for name in arguments.workloads or names_for(arguments.device):
        result = measure(name, arguments)
        results[arguments.device, result["model"], name] = result
        write_json(arguments.out, list(results.values()))
    models = {arguments.model, SEEING_MODEL}
    keys = [(arguments.device, model, name) for name in names_for(arguments.device) for model in models]
    shown = [results[key] for key in keys if key in results]
    print(table(shown))
    if arguments.out == RESULTS and (arguments.device, arguments.model) == ("cpu", MODEL):
        draw(shown, CHART)


if __name__ == "__main__":
    main()
