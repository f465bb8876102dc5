"""Time the whole quickstart from a cold start, against a plain TRL script that trains and measures the same."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from peers import ALLOCATOR
from workloads import MODEL

from tasks import say


def seconds(command: list, folder: Path, **variables: str) -> float:
    """Run a command, and leave its output on the terminal, since it has the models' scores."""
    started = time.perf_counter()
    on_cpu = os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=folder, env=on_cpu, stdout=sys.stderr, check=True)
    return time.perf_counter() - started


def result() -> dict:
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    burnish = [sys.executable, "-m", "burnish"]
    script = [sys.executable, Path(__file__).with_name("quickstart_trl.py"), "params/quickstart/requests.jsonl"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*burnish, "init", folder, "--recipe", "quickstart"], stdout=subprocess.DEVNULL, check=True)
        ours, theirs = seconds([*burnish, "run"], Path(folder)), seconds(script, Path(folder), **ALLOCATOR)
    say(f"  burnish {ours:.0f} s, TRL {theirs:.0f} s")
    return {
        "speedup": theirs / ours,
        "fastest_peer": "TRL, a plain script",
        "burnish_seconds": [round(ours, 1)],
        "peer_seconds": [round(theirs, 1)],
        "target": 2.5,
        "model": MODEL,
    }
