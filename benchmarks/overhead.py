"""Time what the pipeline itself costs.

    python benchmarks/overhead.py

A stage's cost is what four more one-step SFT stages of a tiny model add to a run, over four, less the time that
Python takes to import torch and TRL. Each follows the one before, so none of their start-ups can overlap.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from burnish.system.environment import turn_off_usage_reports

BURNISH = [sys.executable, "-m", "burnish"]
IMPORTS = [sys.executable, "-c", "import os, torch; from trl import SFTTrainer; os._exit(0)"]
MORE_STAGES = 4


def seconds(command: list[str], folder: Path, times: int = 1) -> float:
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        taken.append(time.perf_counter() - started)
    return round(median(taken), 2)


def write_chain(workspace: Path, stages: int, rows: int) -> None:
    """Another number of rows makes every SFT stage stale."""
    lines = [
        "model: tiny",
        "stages:",
        "  tiny: {kind: command, cmd: python params/smoke/make_model.py, output: model}",
        "  data: {kind: prepare, sources: [{path: params/smoke/requests.jsonl}]}",
    ]
    for index in range(stages):
        model = f"sft{index - 1}" if index else "base"
        lines.append(f"  sft{index}: {{kind: sft, model: {model}, data: data, limit: {rows}}}")
    (workspace / "params" / "smoke.yaml").write_text("\n".join(lines) + "\n")


def main() -> None:
    turn_off_usage_reports()
    with tempfile.TemporaryDirectory() as folder:
        seconds([*BURNISH, "init", "chain", "--recipe", "smoke"], Path(folder))
        workspace, runs = Path(folder, "chain"), []
        # The first run makes the model, the data and the stores.
        for rows, stages in ((6, 1), (7, 1), (8, 1 + MORE_STAGES)):
            write_chain(workspace, stages, rows)
            runs.append(seconds([*BURNISH, "run"], workspace))
        imports, stage = seconds(IMPORTS, workspace, 3), (runs[2] - runs[1]) / MORE_STAGES
        report = {
            "help": seconds([*BURNISH, "--help"], workspace, 5),
            "status": seconds([*BURNISH, "status"], workspace, 5),
            "run_with_nothing_to_do": seconds([*BURNISH, "run"], workspace, 5),
            "importing_torch_and_trl": imports,
            "stage_beyond_imports": round(stage - imports, 2),
            "flow_beyond_its_stages": round(runs[1] - stage, 2),
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
