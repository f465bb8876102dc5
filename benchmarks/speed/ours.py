"""burnish's side: its trainers and its sampler, with default resources."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from meter import ANSWERS_EACH, LORA, OPTIMISER, Meter, Task, fix_rollouts, peak_flops
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from workloads import IMAGE_PROCESSOR, LLAMA_8B

from burnish.core.settings import Resources
from burnish.data.store import write_splits
from burnish.data.tokenization.chat import ChatFormat
from burnish.kinds.context import Context, Location
from burnish.kinds.registry import load_kind
from burnish.models.hardware import Hardware, keep_freed_memory
from burnish.models.loading import fit_to_tokenizer, load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.sampler import load_sampler
from burnish.scoring.completions import encode_prompts
from burnish.training.rl.rollouts import prompt_dataset
from burnish.training.train import build_trainer


class Quiet:
    def note(self, message: str) -> None: ...

    def progress(self, done: int, total: int, detail: str = "") -> None: ...

    def metrics(self, values: dict, step: int) -> None: ...


def _context(model: str, device: str, folder: Path) -> Context:
    inputs = {"base": Location(hub=model), "data": Location(path="data")}
    out, scratch, cache = (folder / name for name in ("out", "scratch", "cache"))
    # As on TRL's side. On a CPU it is the default.
    resources = Resources(gradient_checkpointing=False)
    return Context("speed", folder, out, scratch, cache, Quiet(), inputs=inputs, device=device, resources=resources)


def randomise(model: str, device: str, folder: Path, design: dict | None) -> None:
    """The model's tokenizer with new weights, in its own shape or in that of `design`."""
    set_seed(0)
    config = AutoConfig.from_pretrained(model)
    if design:
        tokens = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
        config = AutoConfig.for_model(**{name: getattr(config, name) for name in tokens} | design)
    if design == LLAMA_8B:
        config.save_pretrained(folder)
    else:
        with torch.device(device):
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def tune(model: str, device: str, records: list[dict], batch_size: int, folder: Path) -> None:
    """A short SFT stage, into `folder`/out/model."""
    write_splits(folder / "data", {"train": records})
    stage = load_kind("sft")(
        data="data", batch_size=batch_size, trainer={"learning_rate": 4e-4, "warmup_steps": 4, "num_train_epochs": 1}
    )
    stage.run(_context(model, device, folder))


def default_sampler(model: str, device: str):
    keep_freed_memory()
    source = ModelSource(model)
    return load_sampler(source, load_encoder(source, ChatFormat()), Hardware.named(device), True, Quiet())


def rollouts(task: Task) -> list[list[int]]:
    prompts = [row["prompt_ids"] for row in task.rows]
    requests = [SampleRequest(prompt, (row, i)) for row, prompt in enumerate(prompts) for i in range(ANSWERS_EACH)]
    return default_sampler(task.model, task.device)(
        requests, Generation(max_new_tokens=task.max_new_tokens, temperature=1)
    )


def run(task: Task, meter: Meter, folder: Path) -> dict:
    figures = _evaluate(task, meter) if task.kind == "evaluate" else _train(task, meter, folder)
    return meter.figures() | figures | {"peak_flops": peak_flops(task, Hardware.named(task.device).dtype)}


def _evaluate(task: Task, meter: Meter) -> dict:
    sampler = default_sampler(task.model, task.device)
    greedy = Generation(max_new_tokens=task.max_new_tokens, temperature=0)

    def answer(rows: list[dict]) -> list[list[int]]:
        return sampler([SampleRequest(row["prompt_ids"], (0,)) for row in rows], greedy)

    return {"answers": meter.answering(answer)}


def _train(task: Task, meter: Meter, folder: Path) -> dict:
    context = _context(task.model, task.device, folder)
    if task.dataset:
        inputs = {**context.inputs, "data": Location(path=task.dataset)}
        context = replace(context, inputs=inputs, chat=ChatFormat(image_processor=IMAGE_PROCESSOR))
    settings = {"trainer": OPTIMISER | {"train_sampling_strategy": "sequential"}}
    if task.kind == "grpo":
        settings = {
            "trainer": OPTIMISER | {"num_generations": ANSWERS_EACH, "shuffle_dataset": False},
            "rewards": ["json_fields"],
            "generation": {"max_new_tokens": task.max_new_tokens},
        }
    if task.has_lora:
        settings["lora"] = LORA
    stage = load_kind(task.kind).model_validate({"data": "data", "batch_size": task.batch_size, **settings})
    job, method = stage.job(context), stage.method()
    dataset, arguments = Dataset.from_list(task.rows), {"rows_digest": "speed"} if task.kind == "dpo" else {}
    if task.kind == "grpo":
        prompts = encode_prompts(task.records, job.encoder, None, context.reporter)
        dataset, scorer = prompt_dataset(prompts), stage.scorer(context, prompts, job.encoder)
        arguments = {"prompts": prompts, "generation": stage.decoding(), "scorer": scorer}

    keep_freed_memory()
    set_seed(0)
    if task.has_weights:
        model = load_model(job.source, method.model_head, job.weights_dtype, job.hardware.device)
    else:
        model = task.drawn_model()
    fit_to_tokenizer(model, job.encoder)
    trainer = build_trainer(job, method, model, dataset, **arguments)
    meter.watch(trainer)
    if task.kind == "dpo":
        reference = trainer._reference
        trainer._reference = lambda rows: list(chain(*meter.reference_pass(reference, rows)))
    if task.kind == "grpo":
        if not task.samples:
            trainer.rollouts.generate = lambda prompts: (prompts, None)
        fix_rollouts(trainer, task.rollouts)
    with ExitStack() as undo:
        trainer.set_up(job, undo)
        assert trainer.engine is not None, "the engine does not run this model"
        trainer.train()
    flat = [step["frac_reward_zero_std"] for step in trainer.state.log_history if "frac_reward_zero_std" in step]
    return {"groups_without_variance": fmean(flat[1:])} if flat else {}
