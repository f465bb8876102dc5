"""Kill the smoke pipeline at seeded random moments, restart it each time, and compare the weights at the end.

    python benchmarks/faults.py --kills 50

Each run takes one kill for each of its steps. The victim is the flow, the step's `dvc` or its stage process, and
the signal is SIGKILL, SIGTERM or SIGINT. Prints JSON, and fails if any run's weights differ from an unbroken run's
or a process outlives a kill.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from burnish.flows.server import prefect_api
from burnish.system.environment import turn_off_usage_reports

BURNISH = [sys.executable, "-m", "burnish"]
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
# A tiny stage spends most of its life importing, which is the dullest time to kill it.
SHARE_WHILE_STARTING, STARTING_SECONDS = 0.2, 3


@dataclass(frozen=True)
class Kill:
    step: str
    is_at_work: bool  # whether the delay counts from the start of the work, or of the process
    delay: float
    victim: str
    signal: signal.Signals


def new_workspace(folder: Path) -> Path:
    subprocess.run([*BURNISH, "init", folder, "--recipe", "smoke"], check=True, capture_output=True)
    with (folder / "params" / "smoke.yaml").open("a") as recipe:
        recipe.write("resources: {checkpoint_steps: 3}\n")
    return folder


def manifests(workspace: Path) -> list[dict]:
    found = [json.loads(file.read_text()) for file in workspace.glob("out/smoke/**/manifest.json")]
    return sorted(found, key=lambda manifest: manifest["finished"])


def weights(workspace: Path) -> dict[str, str]:
    files = workspace.glob("out/smoke/*/model/*.safetensors")
    return {file.parts[-3]: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def outputs(workspace: Path) -> dict[str, str]:
    """Less the manifests, which hold ids and times, and the plan, which holds the resources."""
    files = [file for file in workspace.glob("out/smoke/**/*") if file.is_file() and file.name != "manifest.json"]
    hashes = {str(file.relative_to(workspace)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    return {name: digest for name, digest in hashes.items() if "/plan/" not in name}


def processes(workspace: Path) -> list[psutil.Process]:
    every = psutil.process_iter(["cwd", "cmdline"])
    return [one for one in every if one.info["cwd"] == str(workspace) and one.info["cmdline"]]


def draw(chance: random.Random, step: str, seconds: float) -> Kill:
    is_at_work = chance.random() > SHARE_WHILE_STARTING
    delay = chance.uniform(0, seconds + 0.5 if is_at_work else STARTING_SECONDS)
    return Kill(step, is_at_work, delay, chance.choice(("flow", "dvc", "stage")), chance.choice(SIGNALS))


def is_due(workspace: Path, kill: Kill, since: float) -> bool:
    pattern = f"work/smoke/{kill.step}/*/out" if kill.is_at_work else f"logs/smoke/{kill.step}.log"
    with suppress(FileNotFoundError):
        return any(path.stat().st_mtime > since for path in (workspace / ".burnish").glob(pattern))
    return False


def strike(workspace: Path, flow: subprocess.Popen, kills: list[Kill]) -> Kill | None:
    """Deal the kill of whichever step starts first, unless the run ends before it lands."""
    started = time.time()
    while not (kill := next((one for one in kills if is_due(workspace, one, started)), None)):
        if flow.poll() is not None:
            return None
        time.sleep(0.02)
    time.sleep(kill.delay)
    ending = {"flow": "never", "dvc": f"dvc.yaml:{kill.step}", "stage": f"/{kill.step}.json"}[kill.victim]
    victims = [one for one in processes(workspace) if one.info["cmdline"][-1].endswith(ending)]
    if flow.poll() is not None:
        return None
    # If the step has just ended, the flow takes the blow.
    try:
        (victims[-1] if victims else flow).send_signal(kill.signal)
    except psutil.NoSuchProcess:
        flow.send_signal(kill.signal)
    return kill


def run_with_kills(workspace: Path, command: list[str], kills: list[Kill]) -> tuple[list[Kill], str]:
    """The kills that landed, and all that the runs printed."""
    landed, log = [], workspace.with_suffix(".log")
    with log.open("w") as output:
        while True:
            flow = subprocess.Popen(command, cwd=workspace, stdout=output, stderr=output, start_new_session=True)
            if kill := strike(workspace, flow, [one for one in kills if one not in landed]):
                landed.append(kill)
            elif flow.wait():
                sys.exit(f"A run failed without being killed:\n{log.read_text()[-3000:]}")
            flow.wait()
            if left := psutil.wait_procs(processes(workspace), timeout=150)[1]:
                sys.exit(f"After {kill} these are left: {left}")
            if kill is None:
                return landed, log.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stage", help="run only up to this stage, and kill only it")
    parser.add_argument("--unbroken", type=Path, help="a workspace in which the smoke recipe has run")
    arguments = parser.parse_args()
    turn_off_usage_reports()
    command = [*BURNISH, "run", *(["--stage", arguments.stage] if arguments.stage else [])]
    chance = random.Random(arguments.seed)
    landed: list[Kill] = []
    same, printed, differing = [], "", Counter()
    with tempfile.TemporaryDirectory() as folder, prefect_api(Path(folder), lambda: False) as url:
        os.environ["PREFECT_API_URL"] = url
        scratch = Path(folder).resolve()
        if not (unbroken := arguments.unbroken):
            run_with_kills(unbroken := new_workspace(scratch / "unbroken"), command, [])
        seconds = {manifest["spec"]["step"]: manifest["seconds"] for manifest in manifests(unbroken)}
        steps = [arguments.stage] * arguments.kills if arguments.stage else list(seconds)
        while len(landed) < arguments.kills:
            workspace = new_workspace(scratch / f"run-{len(same)}")
            kills = [draw(chance, step, seconds[step]) for step in steps][: arguments.kills - len(landed)]
            hits, output = run_with_kills(workspace, command, kills)
            landed, printed = landed + hits, printed + output
            same.append(bool(weights(workspace)) and weights(workspace).items() <= weights(unbroken).items())
            differing.update(name for name, _ in outputs(workspace).items() - outputs(unbroken).items())
            print(f"run {len(same)}: {len(hits)} kills, the same weights: {same[-1]}", file=sys.stderr)
    report = {
        "kills": len(landed),
        "runs": len(same),
        "runs_with_the_unbroken_weights": sum(same),
        "outputs_that_differ": differing,
        "resumes_from_a_checkpoint": printed.count("Resuming from step"),
        "tracebacks": printed.count("Traceback"),
        "by_step": Counter(kill.step for kill in landed),
        "by_blow": Counter(f"{kill.signal.name} {kill.victim}" for kill in landed),
    }
    print(json.dumps(report, indent=2))
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
