"""The one training routine: load, adapt, resume, train, save, and check what was saved."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PrinterCallback, TrainingArguments, set_seed

from burnish.data.images import without_images
from burnish.errors import BurnishError, Interrupted, SettingError, under
from burnish.models import lora
from burnish.models.hardware import keep_freed_memory, return_freed_memory
from burnish.models.lazy_loading import load_unplaced
from burnish.models.liger import use_liger
from burnish.models.loading import fit_to_tokenizer, load_model, require_trainable
from burnish.models.lora_targets import coverage, untrained_tokens
from burnish.models.outputs import PROBE_TOKENS, distance, outputs_on, tolerance
from burnish.models.placement import place
from burnish.models.save_check import Expected
from burnish.models.saving import has_tied_embeddings
from burnish.models.vision import image_inputs_of
from burnish.sampling.vllm.base import VllmFailure
from burnish.system.storage import write_json
from burnish.training.callbacks.bema import BemaCallback
from burnish.training.callbacks.checkpoints import CheckpointCallback
from burnish.training.callbacks.early_stopping import SyncStopCallback, ValidationCallback
from burnish.training.callbacks.progress import ProgressCallback, curves
from burnish.training.config import build_config, require_optimizer
from burnish.training.distributed.deepspeed import DeepSpeedStrategy
from burnish.training.distributed.fsdp import FsdpStrategy
from burnish.training.distributed.strategy import Strategy
from burnish.training.export import ModelExporter
from burnish.training.job import TrainingJob, keeps_freed_memory
from burnish.training.trainer import BaseTrainer

_STRATEGIES = {"ddp": Strategy, "fsdp": FsdpStrategy, "deepspeed": DeepSpeedStrategy}


def train(
    job: TrainingJob,
    method: type[BaseTrainer],
    dataset: Dataset,
    probe_ids: Sequence[int],
    check_batches: Callable[[BaseTrainer], None] | None = None,
    **arguments: Any,
) -> dict[str, float]:
    """Train a model with the trainer class `method`, save it in `job.out`, and return the stage's metrics.

    `probe_ids` are a real row's tokens, on which models are compared before and after. `check_batches` may inspect the
    trainer before training starts. `arguments` go to the trainer's constructor.
    """
    probe_ids = without_images(probe_ids)[-PROBE_TOKENS:]
    metrics = _train_and_save(job, method, dataset, probe_ids, check_batches, arguments)
    # A trainer and its callbacks refer to each other, and hold the model and the optimiser.
    gc.collect()
    return metrics


def verify(method: type[BaseTrainer], batch_size: int, trainer: dict[str, Any], adapter: dict[str, Any] | None) -> None:
    """Refuse the settings that can be seen to be wrong without a model."""
    config_for(method, trainer, batch_size, use_cpu=True, bf16=False)
    if "optim" in trainer:
        with under("trainer"):
            require_optimizer(trainer["optim"])
    if adapter is not None:
        with under("lora"):
            lora.checked_options(adapter)


def config_for(method: type[BaseTrainer], options: dict[str, Any], batch_size: int, **ours: Any) -> TrainingArguments:
    """Build the config of the trainer class `method`. Errors point at the stage's `trainer:` settings."""
    with under("trainer"):
        return build_config(method.config_class, options, **method.config_overrides(options, batch_size), **ours)


def build_trainer(
    job: TrainingJob, method: type[BaseTrainer], model: PreTrainedModel, dataset: Dataset, **arguments: Any
) -> BaseTrainer:
    """Build the trainer for a loaded model, with the job's config and LoRA settings."""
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
        activation_checkpointing_kwargs={"offload": True} if job.resources.activation_offloading else None,
    )
    config.is_placed_late = job.is_placed_late
    with under("lora"):
        peft_config = None if job.lora is None else lora.lora_config(job.lora, model, _tokens_to_train(job, model))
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
    lora.show_head_bias(model)
    if peft_config is not None:
        job.reporter.note(coverage(trainer.model))
    return trainer


def _tokens_to_train(job: TrainingJob, model: PreTrainedModel) -> list[int]:
    """Return the tokens whose embeddings LoRA must train too: the template's markers that the model does not know."""
    encoder = job.encoder
    untrained = [token for token in untrained_tokens(model, encoder.marker_ids) if token not in encoder.added_token_ids]
    if untrained:
        names = ", ".join(encoder.tokenizer.convert_ids_to_tokens(untrained))
        job.reporter.note(f"The model has never learnt {names}, so LoRA trains those embeddings too.")
    return sorted([*encoder.added_token_ids, *untrained])


def _train_and_save(
    job: TrainingJob,
    method: type[BaseTrainer],
    dataset: Dataset,
    probe_ids: Sequence[int],
    check_batches: Callable[[BaseTrainer], None] | None,
    arguments: dict[str, Any],
) -> dict[str, float]:
    set_seed(job.seed)
    if keeps_freed_memory(job.resources, bool(job.quantize)):
        keep_freed_memory()
    else:
        return_freed_memory()
    require_trainable(job.source)
    with ExitStack() as whole_run:
        trainer, before, tied = _ready_trainer(job, method, dataset, probe_ids, arguments, whole_run)
        ModelExporter.rehearse(trainer.unwrapped_model, job)
        if check_batches:
            check_batches(trainer)
        with ExitStack() as undo:
            trainer.set_up(job, undo)
            # PEFT leaves a module that is trained whole, such as a reward model's head, in the base's precision.
            for weight in trainer.model.parameters():
                if weight.requires_grad and job.lora is not None:
                    weight.data = weight.data.float()
            if job.validation:
                trainer.prepare_validation(job.held_out)
            validation = _run(trainer, job)
        history = curves(trainer.state)
        exporter = ModelExporter(trainer)
        for step in validation.kept_steps():
            exporter.save_step(step)
        metrics = {
            "steps": trainer.state.global_step,
            **_final_means(history),
            **validation.metrics(),
            **trainer.finish(),
        }
        after = outputs_on(exporter.trained, probe_ids)
        _check_trained(job, before, after)
        expected = Expected(probe_ids, after, tolerance(exact=not job.hardware.bfloat16), tied)
        metrics |= exporter.save_final(expected)
    if metrics.get("rounding_gap", 0) > distance(after, before) and job.must_learn:
        job.reporter.note(
            "Rounding the weights to save them moved the model's outputs more than training did. "
            "Train more, or set `save_dtype: float32`."
        )
    if job.keep_checkpoints:
        (job.out / "checkpoints").mkdir(exist_ok=True)
    write_json(job.out / "curves.json", history)
    return metrics


def _ready_trainer(
    job: TrainingJob,
    method: type[BaseTrainer],
    dataset: Dataset,
    probe_ids: Sequence[int],
    arguments: dict[str, Any],
    undo: ExitStack,
) -> tuple[BaseTrainer, torch.Tensor, bool]:
    """Load the model, build its trainer, and put the model on the device.

    Return the trainer, the input model's outputs on `probe_ids`, and whether its embeddings are tied.
    """
    strategy = _STRATEGIES[job.resources.strategy](job, undo)
    if job.is_placed_late:
        model = load_unplaced(job.source, method.model_head, job.weights_dtype)
    else:
        model = load_model(job.source, method.model_head, job.weights_dtype, torch.device("cpu"))
    fit_to_tokenizer(model, job.encoder)
    if job.trains_vision and (images := image_inputs_of(model)):
        images.train_tower()
    if not job.is_placed_late:
        _move_to_device(model, job)
    tied = has_tied_embeddings(model)

    def first_outputs() -> torch.Tensor:
        if job.resources.liger:
            use_liger(model, probe_ids)
        return outputs_on(model, probe_ids)

    before = None if job.is_placed_late else first_outputs()
    trainer = build_trainer(job, method, model, dataset, **arguments)
    strategy.prepare_models(trainer.model, trainer.aux_models())
    trainer.strategy = strategy
    if before is None:
        with nullcontext() if job.lora is None else trainer.model.disable_adapter():
            before = first_outputs()
    if job.lora is not None:
        with under("lora"):
            lora.check_starts_unchanged(trainer.model, probe_ids, before, tolerance(exact=not job.hardware.bfloat16))
    return trainer, before, tied


def _move_to_device(model: PreTrainedModel, job: TrainingJob) -> None:
    if job.weights_dtype == job.hardware.dtype:
        model.to(job.hardware.device)
    else:
        # Autocast rounds to the nearest, which would hide an earlier stage's small updates. Saving restores the rest.
        place(model, job.weights_dtype, job.hardware.device, lambda _: None, computed_in=job.hardware.dtype)


def _check_trained(job: TrainingJob, before: torch.Tensor, after: torch.Tensor) -> None:
    """Raise if training changed nothing, or if the ranks ended with different models."""
    if torch.equal(after, before) and job.must_learn:
        raise BurnishError(
            "Training did not change the model. Check `trainer.learning_rate` and `trainer.warmup_steps`, "
            "and that rewards differ between the completions of one prompt."
        )
    last = after.flatten(0, -2)[-1].clone()
    gap = distance(last, job.world.gather(last)[0])
    if not gap <= tolerance(exact=not job.hardware.bfloat16):
        raise BurnishError(f"The ranks' models have drifted apart, by {gap:.1e} of their outputs, so none was kept.")


def _run(trainer: BaseTrainer, job: TrainingJob) -> ValidationCallback:
    """Add the callbacks and train, from the newest checkpoint if there is one."""
    if job.bema:
        trainer.add_callback(BemaCallback(trainer, job.bema))
    checkpoints = CheckpointCallback(trainer)
    trainer.add_callback(checkpoints)
    validation = ValidationCallback(trainer, checkpoints)
    trainer.add_callback(validation)
    trainer.add_callback(ProgressCallback(job.reporter, trainer.primary_metric))
    for make_callback in job.callbacks:
        trainer.add_callback(make_callback())
    trainer.add_callback(SyncStopCallback(job.world))
    job.watch.start_working()
    with job.watch.deferring():
        validation.validate_input()
        try:
            trainer.train(resume_from_checkpoint=checkpoints.newest())
        except (Interrupted, VllmFailure) as error:
            # Saving needs every rank. An interruption reaches them all, but other errors may not.
            if isinstance(error, Interrupted) or job.world.size == 1:
                checkpoints.save()
            raise
        job.watch.has_read_all = True
    return validation


def _final_means(history: list[dict[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the last tenth of the steps, since one step's value is mostly noise."""
    logged = {name for step in history for name in step if not name.startswith("validation/")}
    names = sorted(logged - {"step", "epoch", "learning_rate"})
    series = {name: [step[name] for step in history if name in step] for name in names}
    return {f"final/{name}": fmean(values[-max(1, len(values) // 10) :]) for name, values in series.items()}
