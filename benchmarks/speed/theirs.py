"""TRL's side, and for evaluation Transformers'. It gets the same tokens, and burnish's reward and allocator setting."""

from dataclasses import dataclass
from pathlib import Path

import torch
import trl
from datasets import Dataset
from meter import OPTIMISER, Meter, Task, fix_rollouts
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    set_seed,
)
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from workloads import ANSWERS_EACH, IMAGE_PROCESSOR, MAX_NEW_TOKENS

from burnish.data.image_files import read_image
from burnish.data.images import FIRST_IMAGE_TOKEN, IMAGES_FOLDER, image_token
from burnish.models.hardware import Hardware, keep_freed_memory
from burnish.scoring.builtin import json_fields


def _paged(answers: int) -> dict:
    """Left alone, continuous batching takes most of the machine's memory for its cache. This holds every answer."""
    return {"block_size": 16, "num_blocks": 20 * max(64, answers), "max_batch_tokens": 16 * max(64, answers)}


@dataclass(frozen=True)
class Options:
    micro_batch: int
    is_plain: bool = False  # as TRL ships: no grouping by length, no precomputed reference, no allocator setting
    padding_free: bool = False
    continuous_batching: bool = False
    without_cudnn: bool = False  # its attention makes a plan for each new shape

    def __str__(self) -> str:
        flags = [name.removeprefix("is_").replace("_", " ") for name, value in vars(self).items() if value is True]
        return ", ".join([f"{self.micro_batch} at a time", *flags])


def run(task: Task, meter: Meter, folder: Path, options: Options) -> dict:
    hardware = Hardware.named(task.device)
    if not options.is_plain:
        keep_freed_memory()
    set_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(not options.without_cudnn)
    dtype = hardware.dtype if task.kind == "evaluate" else torch.float32
    if task.kind == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(task.model, dtype=dtype, num_labels=1)
    elif task.dataset:
        model = AutoModelForImageTextToText.from_pretrained(task.model, dtype=dtype).requires_grad_(False)
        for trained in (model.get_decoder(), model.get_output_embeddings()):
            trained.requires_grad_(True)
    else:
        model = AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype)
    _warm_up(model.to(task.device))
    if task.kind == "evaluate":
        answers = _evaluate(task, meter, model, options)
        return meter.figures() | {"answers": answers}
    trainer = _trainer(task, meter, model, folder, options, hardware)
    meter.watch(trainer)
    trainer.train()
    return meter.figures()


def _warm_up(model) -> None:
    """burnish's probe makes a few small passes before its clock starts, which pays for the libraries' first calls."""
    input_ids = torch.arange(3, 45, device=model.device)[None]
    embedded = model.get_input_embeddings()(input_ids).detach().requires_grad_()
    torch.autograd.grad(model.get_decoder()(inputs_embeds=embedded)[0].sum(), embedded)
    with torch.no_grad():
        model(input_ids=input_ids)


def _trainer(task: Task, meter: Meter, model, folder: Path, options: Options, hardware: Hardware):
    examples = task.batch_size * (ANSWERS_EACH if task.kind == "grpo" else 1)
    common = OPTIMISER | {
        "output_dir": str(folder),
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": examples // options.micro_batch,
        "use_cpu": task.device == "cpu",
        "bf16": hardware.bfloat16,
        "activation_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "seed": 0,
    }
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    if task.kind == "grpo":
        paged = {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": _paged(examples),
        }
        config = trl.GRPOConfig(
            num_generations=ANSWERS_EACH,
            max_completion_length=MAX_NEW_TOKENS,
            shuffle_dataset=False,
            **common | (paged if options.continuous_batching else {}),
        )
        rows = [{"prompt": one["messages"][:-1], "solution": one["messages"][-1]["content"]} for one in task.records]
        trainer = trl.GRPOTrainer(model, json_fields, config, Dataset.from_list(rows), processing_class=tokenizer)
        fix_rollouts(trainer, task.rollouts)
        return trainer

    common |= {"max_length": None, "train_sampling_strategy": "sequential"}
    method, config_class, own = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, {"padding_free": options.padding_free}),
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {"precompute_ref_log_probs": not options.is_plain}),
        "reward": (trl.RewardTrainer, trl.RewardConfig, {}),
    }[task.kind]

    class OnTokens(method):
        def _prepare_dataset(self, dataset, *_):
            return dataset

        def _precompute_ref_logps(self, *arguments):
            return meter.as_reference(super()._precompute_ref_logps)(*arguments)

    if task.dataset:
        return _on_pixels(task, model, config_class(**common), OnTokens)
    rows = task.rows if options.is_plain else _grouped_by_length(task.rows, task.batch_size)
    return OnTokens(
        model, args=config_class(**common, **own), train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )


def _on_pixels(task: Task, model, config, method):
    """The processor runs before the clock does, and once for each image."""
    processor = AutoProcessor.from_pretrained(task.model, **IMAGE_PROCESSOR)
    pixels = {}
    for file in Path(task.dataset, IMAGES_FOLDER).iterdir():
        pixels[image_token(file.name)] = processor.image_processor([[read_image(file)]], return_tensors="pt")
    pad = DataCollatorForLanguageModeling(processor.tokenizer.pad_token_id)

    def collate(rows: list[dict]) -> dict:
        batch = pad(rows)
        own = [pixels[max(row["input_ids"])] for row in rows]
        batch["input_ids"][batch["input_ids"] >= FIRST_IMAGE_TOKEN] = processor.image_token_id
        return batch | {name: torch.cat([one[name] for one in own]) for name in own[0] if name.startswith("pixel_")}

    return method(model, config, collate, Dataset.from_list(task.rows), processing_class=processor.tokenizer)


def _grouped_by_length(rows: list[dict], batch_size: int) -> list[dict]:
    """Within each step, so that the steps keep their rows."""
    steps = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return [row for step in steps for row in sorted(step, key=lambda row: sum(map(len, row.values())))]


def _evaluate(task: Task, meter: Meter, model, options: Options) -> list[list[int]]:
    prompts, pad = [row["prompt_ids"] for row in task.rows], task.stop_ids[0]
    config = GenerationConfig(max_new_tokens=MAX_NEW_TOKENS, eos_token_id=task.stop_ids, pad_token_id=pad)
    order = sorted(range(len(prompts)), key=lambda index: 0 if options.is_plain else len(prompts[index]))
    answers = {}
    meter.on_train_begin()
    for start in range(0, len(order), options.micro_batch):
        batch = [prompts[index] for index in order[start : start + options.micro_batch]]
        if options.continuous_batching:
            paged = ContinuousBatchingConfig(**_paged(len(batch)))
            outputs = model.generate_batch(batch, config, continuous_batching_config=paged, progress_bar=False)
            made = [output.generated_tokens for output in outputs.values()]
        else:
            width = max(map(len, batch))
            input_ids = torch.tensor([[pad] * (width - len(ids)) + ids for ids in batch], device=task.device)
            mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch], device=task.device)
            made = model.generate(input_ids, config, attention_mask=mask)[:, width:].tolist()
        answers |= zip(order[start:], made, strict=False)
    meter.on_step_end()
    return [_up_to_stop(answers[index], task.stop_ids) for index in range(len(prompts))]


def _up_to_stop(tokens: list[int], stop_ids: list[int]) -> list[int]:
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), None)]
