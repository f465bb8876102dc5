"""The one training routine: load, adapt, resume, train, save, and check what was saved."""

import gc
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedModel, PrinterCallback, TrainingArguments, set_seed

from burnish.engine.vllm_base import VllmFailure
from burnish.errors import BurnishError, Interrupted, SettingError, UserError, under
from burnish.models import lora
from burnish.models.hardware import keep_freed_memory
from burnish.models.liger import use_liger
from burnish.models.loading import fit_to_tokenizer, load_config, load_model
from burnish.models.merging import merge, save_for_merging
from burnish.models.outputs import WITNESS_TOKENS, outputs_on, tolerance
from burnish.models.saving import Expected, check_saved, has_tied_embeddings, save_adapter, save_model
from burnish.storage import write_json
from burnish.training.adapter import Adapter
from burnish.training.checkpoints import Checkpoints
from burnish.training.job import Job
from burnish.training.keeping import Keeper
from burnish.training.options import build_config
from burnish.training.progress import Progress, curves


def train(
    job: Job,
    method: type[Adapter],
    dataset: Dataset,
    witness: Sequence[int],
    check_batches: Callable[[Adapter], None] | None = None,
    **arguments: Any,
) -> dict[str, float]:
    """`witness` is a real row's tokens, on which models are compared. `arguments` go to the trainer."""
    metrics, expected = _train_and_save(job, method, dataset, witness[-WITNESS_TOKENS:], check_batches, arguments)
    gc.collect()
    folder = job.out / "model"
    if job.saves_adapter_alone:
        shutil.rmtree(folder := job.checkpoints.with_name("as-merged"), ignore_errors=True)
        merge(job.out / "adapter", job.source, job.base[1], folder)
    saved = replace(job.source, location=str(folder), commit=None)
    check_saved(saved, "language" if method.model_head == "language" else "score", expected, job.hardware.device)
    return metrics


def verify(method: type[Adapter], batch_size: int, trainer: dict[str, Any], adapter: dict[str, Any] | None) -> None:
    """Refuse the settings that can be seen to be wrong without a model."""
    config_for(method, trainer, batch_size, use_cpu=True, bf16=False)
    if adapter is not None:
        with under("lora"):
            lora.checked_options(adapter)


def config_for(method: type[Adapter], options: dict[str, Any], batch_size: int, **ours: Any) -> TrainingArguments:
    with under("trainer"):
        return build_config(method.config_class, options, **method.own_fields(options, batch_size), **ours)


def build_trainer(
    job: Job, method: type[Adapter], model: PreTrainedModel, dataset: Dataset, **arguments: Any
) -> Adapter:
    checkpointing = job.resources.gradient_checkpointing
    config = config_for(
        method,
        job.trainer,
        job.batch_size,
        output_dir=str(job.checkpoints),
        seed=job.seed,
        use_cpu=job.hardware.device.type == "cpu",
        bf16=job.hardware.bfloat16,
        activation_checkpointing=job.hardware.checkpointing if checkpointing is None else checkpointing,
    )
    with under("lora"):
        peft_config = None if job.lora is None else lora.lora_config(job.lora, model, job.encoder.added_token_ids)
    try:
        trainer = method(
            model=model,
            args=config,
            train_dataset=dataset,
            processing_class=job.encoder.tokenizer,
            peft_config=peft_config,
            **arguments,
        )
    except (ValueError, NotImplementedError) as error:
        raise SettingError((), f"has settings that TRL or PEFT refuses for this model: {error}") from error
    trainer.remove_callback(PrinterCallback)
    return trainer


def _train_and_save(
    job: Job,
    method: type[Adapter],
    dataset: Dataset,
    witness: Sequence[int],
    check_batches: Callable[[Adapter], None] | None,
    arguments: dict[str, Any],
) -> tuple[dict[str, float], Expected]:
    """A function of its own, so that the model and the optimiser are freed before the reload."""
    set_seed(job.seed)
    keep_freed_memory()
    if getattr(load_config(job.source), "quantization_config", None):
        raise UserError(
            f"The model {job.source.location} is quantised, and what training learns cannot be merged into such "
            "weights. Name its full-precision original."
        )
    # Small updates vanish in half precision, so weights that are trained stay in float32.
    dtype = torch.float32 if job.lora is None else job.hardware.dtype
    model = load_model(job.source, method.model_head, dtype, job.hardware.device)
    fit_to_tokenizer(model, job.encoder)
    if job.resources.liger:
        use_liger(model, witness)
    before, tied = outputs_on(model, witness), has_tied_embeddings(model)
    limit = tolerance(exact=not job.hardware.bfloat16)

    trainer = build_trainer(job, method, model, dataset, **arguments)
    if job.lora is not None:
        with under("lora"):
            lora.check_starts_unchanged(trainer.model, witness, before, limit)
    if check_batches:
        check_batches(trainer)
    with ExitStack() as undo:
        trainer.set_up(job, undo)
        if job.validation:
            trainer.prepare_validation(job.held_out)
        keeper = _run(trainer, job)
    history = curves(trainer.state)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    for step in keeper.kept_steps():
        _save_as_it_is(job, model, job.out / "checkpoints" / f"step-{step}")
    metrics = {"steps": trainer.state.global_step, **_ending(history), **keeper.metrics(), **trainer.finish()}

    after = outputs_on(model, witness)
    # In two steps a warm-up or tied rewards may leave it as it was.
    if torch.equal(after, before) and not job.is_smoke:
        raise BurnishError(
            "Training did not change the model. Check `trainer.learning_rate` and `trainer.warmup_steps`, "
            "and that rewards differ between answers to one prompt."
        )
    if job.lora is None or job.saves_adapter_alone:
        _save_as_it_is(job, model, job.out / ("model" if job.lora is None else "adapter"))
    else:
        save_adapter(model, job.source.path or job.source.location, job.out / "adapter")
        _save_as_it_is(job, model.to("cpu", torch.float32).merge_and_unload(safe_merge=True), job.out / "model")
    if job.keep_checkpoints:
        (job.out / "checkpoints").mkdir(exist_ok=True)
    write_json(job.out / "curves.json", history)
    return metrics, Expected(witness, after, limit, tied)


def _save_as_it_is(job: Job, model: Any, folder: Path) -> None:
    # Trainers set the tokenizer's stop token in place of ours.
    fit_to_tokenizer(model.get_base_model() if isinstance(model, PeftModel) else model, job.encoder)
    if isinstance(model, PeftModel):
        save_for_merging(model, job.encoder, *job.base, folder)
    else:
        save_model(model, job.encoder, folder)


def _run(trainer: Adapter, job: Job) -> Keeper:
    checkpoints = Checkpoints(trainer)
    trainer.add_callback(checkpoints)
    trainer.add_callback(keeper := Keeper(trainer, checkpoints))
    trainer.add_callback(Progress(job.reporter, trainer.headline))
    for make in job.callbacks:
        trainer.add_callback(make())
    job.watch.start_working()
    with job.watch.deferring():
        try:
            trainer.train(resume_from_checkpoint=checkpoints.newest())
        except (Interrupted, VllmFailure):
            checkpoints.save()
            raise
        job.watch.has_read_all = True
    return keeper


def _ending(history: list[dict[str, float]]) -> dict[str, float]:
    """Each figure's mean over the last tenth of the steps, since one step's is mostly noise."""
    names = sorted(
        {name for step in history for name in step if not name.startswith("validation/")}
        - {"step", "epoch", "learning_rate"}
    )
    series = {name: [step[name] for step in history if name in step] for name in names}
    return {f"final/{name}": fmean(values[-max(1, len(values) // 10) :]) for name, values in series.items()}
