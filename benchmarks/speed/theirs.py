"""TRL's side, and for evaluation Transformers'. It gets the same tokens, and burnish's reward and process settings."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import trl
from datasets import Dataset, concatenate_datasets
from flash import use_flash_attention
from meter import ANSWERS_EACH, LORA, OPTIMISER, Meter, Options, Task, fix_rollouts
from peft import LoraConfig
from peft.helpers import disable_input_dtype_casting
from torch.overrides import TorchFunctionMode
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
from workloads import IMAGE_PROCESSOR

from burnish.data.image_files import read_image
from burnish.data.images import FIRST_IMAGE_TOKEN, IMAGES_FOLDER, image_token
from burnish.models.hardware import Hardware, keep_freed_memory
from burnish.models.onednn import set_up_onednn
from burnish.scoring.builtin import json_fields


def _paged(answers: int) -> dict:
    """Left alone, continuous batching takes most of the machine's memory for its cache. This holds every answer."""
    return {"block_size": 16, "num_blocks": 20 * max(64, answers), "max_batch_tokens": 16 * max(64, answers)}


class _Float64(TorchFunctionMode):
    """Turn each cast to float32, such as those in norms and losses, into one to float64."""

    def __torch_function__(self, function, _types, arguments=(), options=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, arguments), **{name: widened(value) for name, value in (options or {}).items()})


def run(task: Task, meter: Meter, folder: Path, options: Options) -> dict:
    hardware = Hardware.named(task.device)
    if not options.as_shipped:
        keep_freed_memory()
        set_up_onednn()
        torch.backends.cuda.enable_cudnn_sdp(False)
    set_seed(0)
    dtype = hardware.dtype if task.kind == "evaluate" or task.has_lora else torch.float32
    if not task.has_weights:
        model = task.drawn_model()
    elif task.kind == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(task.model, dtype=dtype, num_labels=1)
    elif task.dataset:
        model = AutoModelForImageTextToText.from_pretrained(task.model, dtype=dtype).requires_grad_(False)
        for trained in (model.get_decoder(), model.get_output_embeddings()):
            trained.requires_grad_(True)
    else:
        model = AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype)
    model.to(task.device)
    if task.kind == "evaluate":
        answers = meter.answering(partial(_evaluate, task, model, options))
        return meter.figures() | {"answers": answers}
    if options.flash_attention:
        use_flash_attention(model)
    trainer = _trainer(task, meter, model, folder, options, hardware)
    meter.watch(trainer)
    with ExitStack() as settings:
        if options.exact:
            for held in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
                held.to(torch.float64 if task.device == "cpu" else torch.float32)
            if task.device == "cpu":
                settings.enter_context(_Float64())
        elif not options.as_shipped:
            # PEFT would copy each adapter's input to float32, and autocast would then copy it back.
            settings.enter_context(disable_input_dtype_casting(trainer.model))
        trainer.train()
    return meter.figures()


def _trainer(task: Task, meter: Meter, model, folder: Path, options: Options, hardware: Hardware):
    common = OPTIMISER | {
        "output_dir": str(folder),
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": task.examples // options.micro_batch,
        "use_cpu": task.device == "cpu",
        "bf16": hardware.bfloat16 and not options.exact,
        "activation_checkpointing": options.exact and task.device != "cpu",
        "use_liger_kernel": options.liger,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "seed": 0,
    }
    if not options.as_shipped:
        common["pad_to_multiple_of"] = None  # TRL would pad for cuDNN's attention, which is off
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    adapter = LoraConfig(**LORA, task_type="CAUSAL_LM") if task.has_lora else None
    if task.kind == "grpo":
        paged = {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": _paged(task.examples),
        }
        config = trl.GRPOConfig(
            num_generations=ANSWERS_EACH,
            max_completion_length=task.max_new_tokens,
            shuffle_dataset=False,
            **common | (paged if options.continuous_batching else {}),
        )
        rows = [{"prompt": one["messages"][:-1], "solution": one["messages"][-1]["content"]} for one in task.records]
        trainer = trl.GRPOTrainer(
            model, json_fields, config, Dataset.from_list(rows), processing_class=tokenizer, peft_config=adapter
        )
        if options.exact or not task.samples:
            trainer._generate_single_turn = lambda prompts, *_: (prompts,)
        fix_rollouts(trainer, task.rollouts)
        return trainer

    common |= {"max_length": None, "train_sampling_strategy": "sequential"}
    method, config_class, own = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, {"padding_free": options.padding_free}),
        "dpo": (
            trl.DPOTrainer,
            trl.DPOConfig,
            {"precompute_ref_log_probs": not (options.as_shipped or options.exact)},
        ),
        "reward": (trl.RewardTrainer, trl.RewardConfig, {}),
    }[task.kind]

    class OnTokens(method):
        def _prepare_dataset(self, dataset, *_):
            return dataset

        def _precompute_ref_logps(self, dataset, *arguments):
            precompute = super()._precompute_ref_logps
            return concatenate_datasets(meter.reference_pass(lambda rows: precompute(rows, *arguments), dataset))

    if task.dataset:
        return _on_pixels(task, model, config_class(**common), OnTokens)
    return OnTokens(
        model,
        args=config_class(**common, **own),
        train_dataset=Dataset.from_list(task.rows if options.as_shipped else task.grouped_by_length()),
        processing_class=tokenizer,
        peft_config=adapter,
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


def _evaluate(task: Task, model, options: Options, rows: list[dict]) -> list[list[int]]:
    prompts, pad = [row["prompt_ids"] for row in rows], task.stop_ids[0]
    config = GenerationConfig(max_new_tokens=task.max_new_tokens, eos_token_id=task.stop_ids, pad_token_id=pad)
    order = sorted(range(len(prompts)), key=lambda index: 0 if options.as_shipped else len(prompts[index]))
    answers = {}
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
    return [_up_to_stop(answers[index], task.stop_ids) for index in range(len(prompts))]


def _up_to_stop(tokens: list[int], stop_ids: list[int]) -> list[int]:
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), None)]
