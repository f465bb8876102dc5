"""Run LLaMA-Factory and ms-swift, each in a throwaway environment with our version of torch."""

import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download
from meter import Options, Task

from burnish.models import onednn
from burnish.system.storage import read_json, write_json

PEERS = {"LLaMA-Factory": "llamafactory==0.9.5", "ms-swift": "ms-swift==4.6.0"}
# What `keep_freed_memory` does for burnish.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def able_to_run(task: Task) -> list[str]:
    """LLaMA-Factory has no GRPO, and neither lists SmolVLM among its models."""
    if task.device != "cpu" or task.kind == "evaluate" or task.dataset:
        return []
    return ["ms-swift"] if task.kind == "grpo" else list(PEERS)


def python_of(peer: str, work: Path) -> Path:
    folder = work / PEERS[peer].partition("==")[0]
    if not (folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        pip = [folder / "bin" / "pip", "--quiet"]
        # ms-swift's GRPO imports msgspec without requiring it.
        subprocess.run([*pip, "install", "--no-compile", PEERS[peer], torch, "msgspec"], check=True)
        # Their usual builds do not load beside a CPU build of torch, and text needs neither.
        subprocess.run([*pip, "uninstall", "--yes", "torchvision", "torchaudio"], check=True)
        (folder / ".installed").touch()
    return folder / "bin" / "python"


def run(task: Task, options: Options, gradient_file: Path | None, work: Path) -> dict:
    if not Path(task.model).is_dir():
        task = replace(task, model=snapshot_download(task.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    order = {"task": asdict(task), "options": asdict(options), "onednn": onednn.__file__}
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "order.json"), order | {"gradient_file": gradient_file and str(gradient_file)})
        offline = {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "HF_DATASETS_CACHE": folder, "MODELSCOPE_CACHE": folder}
        done = subprocess.run(
            [python_of(options.peer, work), Path(__file__).with_name("in_peer.py")],
            cwd=folder,
            env=os.environ | ALLOCATOR | offline,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if done.returncode:
            raise RuntimeError(f"{options.peer} failed:\n{done.stdout[-3000:]}")
        return read_json(Path(folder, "figures.json"))
