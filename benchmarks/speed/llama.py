"""llama.cpp's side of sampling: its server, with float32 weights and a slot for each of the prompts at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from meter import Meter, Options, Task
from peers import ALLOCATOR

from burnish.gguf.convert import convert
from burnish.models.source import GGUF_FILE
from burnish.sampling.llama_cpp import find_program, post
from burnish.system.servers import HOST, free_port, started


def run(task: Task, meter: Meter, folder: Path, options: Options) -> dict:
    began = time.perf_counter()
    convert(Path(task.model), folder / "gguf", "f32", folder)
    meter.paused += time.perf_counter() - began
    port, slots = free_port(), options.micro_batch
    longest = max(len(row["prompt_ids"]) for row in task.rows) + task.max_new_tokens
    command = [find_program("llama-server"), "--model", str(folder / "gguf" / GGUF_FILE), "--host", HOST]
    command += ["--port", str(port), "--parallel", str(slots), "--ctx-size", str(slots * longest)]
    command += ["--threads", str(torch.get_num_threads()), "--threads-http", str(slots + 2), "--cache-ram", "0"]
    with started("llama.cpp", port, command, ALLOCATOR, folder / "log") as server, ThreadPoolExecutor(slots) as pool:
        server.wait_until_up("/health", lambda: False)

        def answer(row: dict) -> list[int]:
            request = {"n_predict": task.max_new_tokens, "temperature": 0, "samplers": ["top_k"], "top_k": 1}
            return post(server, "/completion", request | {"prompt": row["prompt_ids"], "return_tokens": True})["tokens"]

        answers = meter.answering(lambda rows: list(pool.map(answer, rows)))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    return meter.figures() | {"answers": answers, "memory": int(status.partition("VmHWM:")[2].split()[0]) * 1024}
