"""Do each run in a process of its own."""

import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from meter import Meter, Task


def call(name: str, *arguments: Any) -> Any:
    """A function of `ours`."""
    return _in_new_process(_call, name, arguments)


def run(task: Task, options: Any, gradient_file: Path | None = None) -> dict:
    """TRL with these options, or without any, burnish."""
    return _in_new_process(_run, task, options, gradient_file)


def _in_new_process(function: Any, *arguments: Any) -> Any:
    os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    # Forked from one that has done nothing but the imports, which take longer than some runs.
    # They must not start CUDA, which a fork cannot use again, so they ask NVML whether there is a GPU.
    # GRPO's trainer is left out: it imports bitsandbytes, which starts CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward")])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _call(name: str, arguments: tuple) -> Any:
    return getattr(import_module("ours"), name)(*arguments)


def _run(task: Task, options: Any, gradient_file: Path | None) -> dict:
    if task.device == "cuda":
        # A GPU loads or compiles each kernel on its first use, which would outweigh a short run's steps.
        _timed(task.first_step(), options, Meter(task.device, None))
        gc.collect()
        torch.accelerator.reset_peak_memory_stats()
    return _timed(task, options, Meter(task.device, gradient_file))


def _timed(task: Task, options: Any, meter: Meter) -> dict:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        if options is None:
            return import_module("ours").run(task, meter, Path(folder))
        return import_module("theirs").run(task, meter, Path(folder), options)
