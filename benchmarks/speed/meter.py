"""A run's task, and how its time, memory and gradient are taken."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from transformers import TrainerCallback

# Both sides' trainers get these.
OPTIMISER = {"learning_rate": 1e-5, "optim": "adamw_torch_fused", "max_grad_norm": 1.0, "num_train_epochs": 1}


@dataclass(frozen=True)
class Task:
    kind: str
    model: str
    device: str
    batch_size: int
    records: list[dict]
    rows: list[dict]  # the records' tokens, in TRL's columns
    rollouts: list[list[int]]  # what GRPO trains on, whatever it has sampled
    stop_ids: list[int]
    dataset: str | None = None  # the folder that has the records' images, if they have any

    def first_step(self) -> "Task":
        return replace(self, records=self.records[: self.batch_size], rows=self.rows[: self.batch_size])


@dataclass
class Meter(TrainerCallback):
    """The clock runs through the reference's pass and the optimiser's steps, not through loading and setting up."""

    device: str
    gradient_file: Path | None
    reference: float = 0.0
    steps: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.held = 0 if self.device == "cpu" else torch.accelerator.memory_allocated()

    def now(self) -> float:
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def as_reference(self, function: Callable) -> Callable:
        def timed(*arguments):
            started = self.now()
            result = function(*arguments)
            self.reference += self.now() - started
            return result

        return timed

    def on_train_begin(self, *_, **__) -> None:
        self.started = self.now()

    def on_step_end(self, *_, **__) -> None:
        ended = self.now()
        self.steps.append(ended - self.started)
        self.started = ended

    def watch(self, trainer) -> None:
        """The first gradient is taken before clipping, which would hide an error of scale."""
        clip = trainer._clip_grad_norm

        def save_and_clip(model):
            if self.gradient_file and not self.steps:
                paused = self.now()
                with self.gradient_file.open("wb") as file:
                    for weight in model.parameters():
                        if weight.requires_grad:
                            weight.grad.float().cpu().numpy().tofile(file)
                self.started += self.now() - paused
            return clip(model)

        trainer._clip_grad_norm = save_and_clip
        trainer.add_callback(self)

    def figures(self) -> dict:
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        memory = on_host if self.device == "cpu" else torch.accelerator.max_memory_allocated() - self.held
        return {"seconds": self.reference + sum(self.steps), "steps": self.steps, "memory": memory}


def gradient_error(ours: Path, theirs: Path) -> float:
    """The length of the difference, over the length of TRL's gradient."""
    a, b = (torch.from_numpy(np.fromfile(file, np.float32)) for file in (ours, theirs))
    squares = [sum(float(part.double().square().sum()) for part in x.split(2**22)) for x in (a - b, b)]
    assert squares[1], "TRL's gradient is zero, so nothing was learnt or compared"
    return (squares[0] / squares[1]) ** 0.5


def peak_flops(device: str, dtype: torch.dtype) -> float:
    """The fastest of ten products of large square matrices."""
    size, meter = 2048 if device == "cpu" else 8192, Meter(device, None)
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    times = []
    for _ in range(10):
        started = meter.now()
        torch.mm(a, b, out=out)
        times.append(meter.now() - started)
    return 2 * size**3 / min(times)


def fix_rollouts(trainer, fixed: list[list[int]]) -> None:
    """The trainer samples, with the clock running, and then learns from the same answers as the other side."""
    sample, left = trainer._generate_single_turn, iter(fixed)
    trainer._generate_single_turn = lambda *arguments: ([next(left) for _ in sample(*arguments)[0]], None, None)
