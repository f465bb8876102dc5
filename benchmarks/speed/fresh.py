"""Do each run in a process of its own."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from meter import Meter, Options, Task

TUNING = ("GOMP_SPINCOUNT", "THP_MEM_ALLOC_ENABLE")  # what `tune_torch_on_cpu` sets


def call(name: str, *arguments: Any) -> Any:
    """A function of `ours`."""
    return _in_new_process(_call, name, arguments)


def run(task: Task, options: Options | None, gradient_file: Path | None = None) -> dict:
    """A peer with these options, or without any, burnish."""
    if options and options.as_shipped:
        untuned = {name: value for name, value in os.environ.items() if name not in TUNING}
        with patch.dict(os.environ, untuned, clear=True):
            return _in_new_process(_run, task, options, gradient_file, method="spawn")
    return _in_new_process(_run, task, options, gradient_file)


def _in_new_process(function: Any, *arguments: Any, method: str = "forkserver") -> Any:
    os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    # Forked from one that has done nothing but the imports, which take longer than some runs.
    # They must not start CUDA, which a fork cannot use again, so they ask NVML whether there is a GPU.
    # GRPO's trainer is left out: it imports bitsandbytes, which starts CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload([f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward")])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _call(name: str, arguments: tuple) -> Any:
    return getattr(import_module("ours"), name)(*arguments)


def _run(task: Task, options: Options | None, gradient_file: Path | None) -> dict:
    side = import_module("ours" if options is None else "llama" if options.peer == "llama.cpp" else "theirs")
    if not task.has_weights:
        # Both sides use TRL's hash of the weights as a cache key. It is outside the timed steps, and reads them all.
        import_module("trl.trainer.dpo_trainer").hash_module = lambda _: "random"
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        arguments = task, Meter(task, gradient_file), Path(folder)
        return side.run(*arguments) if options is None else side.run(*arguments, options)
