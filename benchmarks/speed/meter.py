"""A run's task, and how its time, memory and gradient are taken. The peers' environments import this too."""

import re
import resource
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, TrainerCallback

# Every side's trainer gets these. The warm-up step has a rate of 0, so all reach the next with the same weights.
OPTIMISER = {
    "learning_rate": 1e-5,
    "warmup_steps": 1,
    "optim": "adamw_torch_fused",
    "max_grad_norm": 1.0,
    "num_train_epochs": 1,
}
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
ANSWERS_EACH = 8


@dataclass(frozen=True)
class Options:
    """How a peer runs."""

    micro_batch: int
    peer: str = "TRL"
    as_shipped: bool = False  # no grouping by length, no precomputed reference, and none of our process's settings
    padding_free: bool = False
    continuous_batching: bool = False
    flash_attention: bool = False
    liger: bool = False
    exact: bool = False  # for the gradient that the others are judged by: float64 on a CPU, and float32 on a GPU

    def __str__(self) -> str:
        flags = [name.replace("_", " ") for name, value in vars(self).items() if value is True]
        return ", ".join([self.peer, f"{self.micro_batch} at a time", *flags])


@dataclass(frozen=True)
class Task:
    """What each side is given. The first `warm_up` rows are not timed."""

    kind: str
    model: str
    device: str
    batch_size: int
    warm_up: int
    records: list[dict]
    rows: list[dict]  # the records' tokens, in TRL's columns
    has_lora: bool = False
    max_new_tokens: int = 0
    stop_ids: list[int] = field(default_factory=list)
    rollouts: list[list[int]] = field(default_factory=list)  # what GRPO trains on, whatever it has sampled
    rewards: list[float] = field(default_factory=list)  # those of the rollouts
    samples: bool = True
    dataset: str | None = None  # the folder that has the records' images, if they have any

    @property
    def examples(self) -> int:
        """The number of examples in a step. An evaluation is one step."""
        if self.kind == "evaluate":
            return len(self.rows) - self.warm_up
        return self.batch_size * (ANSWERS_EACH if self.kind == "grpo" else 1)

    @property
    def has_weights(self) -> bool:
        """Whether the model has files of weights. A large random one is quicker to draw again than to read."""
        return not Path(self.model).is_dir() or any(Path(self.model).glob("*.safetensors"))

    def drawn_model(self) -> PreTrainedModel:
        torch.manual_seed(0)
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.model), dtype=torch.bfloat16)

    def first_timed_step(self) -> "Task":
        step, answers = slice(self.warm_up, self.warm_up + self.batch_size), self.warm_up * ANSWERS_EACH
        return replace(
            self, warm_up=0, records=self.records[step], rows=self.rows[step], rollouts=self.rollouts[answers:]
        )

    def grouped_by_length(self) -> list[dict]:
        """The rows, sorted within each step, so that a micro-batch needs little padding."""
        steps = (self.rows[start : start + self.batch_size] for start in range(0, len(self.rows), self.batch_size))
        return [row for step in steps for row in sorted(step, key=lambda row: sum(map(len, row.values())))]


class Meter(TrainerCallback):
    """The clock runs through the steps after the warm-up and their reference's pass. All else is start-up."""

    def __init__(self, task: Task, gradient_file: Path | None = None) -> None:
        self.task = task
        self.gradient_file = gradient_file
        self.steps: list[float] = []
        self.reference = 0.0
        self.held = 0 if task.device == "cpu" else torch.accelerator.memory_allocated()
        self.paused = 0.0
        self.created = self.now()

    def now(self) -> float:
        if self.task.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - self.paused

    def reference_pass(self, compute: Callable, dataset) -> list:
        """Return `compute` of the warm-up rows and of the others, and time the second."""
        first = compute(dataset.select(range(self.task.warm_up)))
        started = self.now()
        rest = compute(dataset.select(range(self.task.warm_up, len(dataset))))
        self.reference += self.now() - started
        return [first, rest]

    def answering(self, answer: Callable[[list[dict]], list]) -> list:
        """Answer the warm-up rows as one step, and the others as the next. Return the answers to those."""
        self.on_train_begin()
        for rows in (self.task.rows[: self.task.warm_up], self.task.rows[self.task.warm_up :]):
            answers = answer(rows)
            self.on_step_end()
        return answers

    def on_train_begin(self, *_, **__) -> None:
        self.started = self.now()

    def on_step_end(self, *_, **__) -> None:
        ended = self.now()
        self.steps.append(ended - self.started)
        self.started = ended

    def watch(self, trainer) -> None:
        """Give new weights the same start on every side, and keep the first timed step's gradient.

        That is taken before clipping, which would hide an error of scale.
        """
        weights = {_short(name): one for name, one in trainer.model.named_parameters() if one.requires_grad}
        for name, weight in weights.items():
            if re.search(r"lora_|^score\.weight", name):
                chance = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                weight.data.copy_(torch.empty(weight.shape, dtype=torch.float32).normal_(0, 0.01, generator=chance))
        # The second is for older versions of Transformers.
        owner, name = trainer, "_clip_grad_norm"
        if not hasattr(owner, name):
            owner, name = trainer.accelerator, "clip_grad_norm_"
        clip = getattr(owner, name)

        def save_and_clip(*arguments):
            is_first_timed_step = len(self.steps) == (1 if self.task.warm_up else 0)
            if self.gradient_file and is_first_timed_step:
                paused = self.now()
                gradients = {name: one.grad.cpu().contiguous() for name, one in weights.items() if one.grad is not None}
                save_file(gradients, self.gradient_file)
                self.paused += self.now() - paused
            return clip(*arguments)

        setattr(owner, name, save_and_clip)
        trainer.add_callback(self)

    def figures(self) -> dict:
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        memory = on_host if self.task.device == "cpu" else torch.accelerator.max_memory_allocated() - self.held
        seconds = self.reference + sum(self.steps[1:])
        return {"seconds": seconds, "start_up": self.started - self.created - seconds, "memory": memory}


def _short(name: str) -> str:
    """Return a weight's name without the wrappers that each trainer puts around the model."""
    return re.sub(r"^(\w*model\.)+", "", name).replace("v_head.summary", "score")


def gradient_error(file: Path, exact: Path) -> float:
    """The length of the difference, over the length of the exact gradient."""
    difference = length = 0.0
    with safe_open(file, "pt") as ours, safe_open(exact, "pt") as theirs:
        for name in theirs.keys():  # noqa: SIM118
            wanted = theirs.get_tensor(name).double()
            difference += float((ours.get_tensor(name) - wanted).square().sum())
            length += float(wanted.square().sum())
    assert length, "the gradient is zero, so nothing was learnt or compared"
    return (difference / length) ** 0.5


def peak_flops(task: Task, dtype: torch.dtype) -> float:
    """The fastest of ten products of large square matrices, with the kernel that training uses."""
    size, meter = 2048 if task.device == "cpu" else 8192, Meter(task)
    a, b = torch.randn(2, size, size, device=task.device, dtype=dtype)
    times = []
    for _ in range(10):
        started = meter.now()
        torch.mm(a, b)
        times.append(meter.now() - started)
    return 2 * size**3 / min(times)


def fix_rollouts(trainer, fixed: list[list[int]]) -> None:
    """The trainer samples, with the clock running, and then learns from the same answers as the other side."""
    sample, left = trainer._generate_single_turn, iter(fixed)
    trainer._generate_single_turn = lambda *arguments: ([next(left) for _ in sample(*arguments)[0]], None, None)
