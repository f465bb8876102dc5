"""Check a stage's `trainer:` settings, and build the config of TRL's trainer from them."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from burnish.errors import SettingError, suggest
from burnish.models.config_fields import check_fields

# The fields that burnish sets, or that would do nothing under it, and what to do instead.
_OWNED = {
    "output_dir run_name do_* push_to_hub hub_*": "A stage's results go to out/RECIPE/STAGE.",
    "save_* resume_from_checkpoint ignore_data_skip enable_jit_checkpoint "
    "restore_callback_*": "Stages resume by themselves; see `resources.checkpoint_minutes`.",
    "report_to logging_* log_* disable_tqdm project trackio_* num_completions_to_print "
    "include_num_input_tokens_seen": "Every step is logged to MLflow, and to whatever `resources.report_to` names.",
    "eval_* *_eval per_device_eval_batch_size metric_for_best_model greater_is_better prediction_loss_only "
    "load_best_model_at_end include_for_metrics batch_eval_metrics": "Use `validation`, or an `evaluate` stage.",
    "seed data_seed": "Use the recipe's `seed`.",
    "max_length truncation_mode": "Use the stage's `max_length` and `overlong`.",
    "max_completion_length generation_kwargs cache_implementation": "Use the stage's `generation`.",
    "packing packing_strategy padding_* pad_to_multiple_of": "Padding is never computed; SFT has `packing`.",
    "completion_only_loss assistant_only_loss label_names": "Use the stage's `supervise`.",
    "label_smoothing_factor": "TRL has deprecated it, and it needs every logit.",
    "chat_template_path chat_template_kwargs eos_token pad_token": "Use the recipe's `chat_template` and "
    "`template_args`.",
    "dataset_* remove_unused_columns": "Shape the data in a `prepare` stage.",
    "model_init_kwargs trust_remote_code use_cache is_enc*": "Use the recipe's `model` and `trust_remote_code`.",
    "bf16 fp16 use_cpu": "Use `resources.precision`.",
    "use_vllm vllm_[!i]* use_transformers_* transformers_continuous_* ds3_*": "Use `resources.sampler`.",
    "per_device_train_batch_size gradient_accumulation_steps auto_find_batch_size generation_batch_size "
    "average_tokens_across_devices": "Use the stage's `batch_size`, and `resources.micro_batch` for memory.",
    "gradient_checkpointing* activation_checkpointing*": "Use `resources.gradient_checkpointing`.",
    "precompute_ref_*": "A fixed reference's log-probabilities are always computed once.",
    "teacher_model_*": "Use the stage's `teacher`.",
    "generate_during_eval num_generations_eval": "Use `validation`, or an `evaluate` stage.",
    "reward_weights": "Give each of the stage's `rewards` a `weight`.",
    "fsdp* deepspeed ddp_* parallelism_config accelerator_config local_rank": "Use `resources.devices` and "
    "`resources.strategy`.",
    "activation_offloading": "Use `resources.activation_offloading`.",
    "use_liger_kernel liger_*": "Use `resources.liger`.",
    "torch_compile* cast_lm_head_to_fp32 "
    "torch_empty_cache_steps max_tool_calling_iterations": "It does not work with burnish's training step.",
}

# Where we differ from TRL's defaults. Its three epochs would surprise someone who asked for none. With dropout, two
# passes over one completion give different log-probabilities, and their ratio is noise.
_DEFAULTS = {"num_train_epochs": 1, "disable_dropout": True}


def owned_fields(config: type[TrainingArguments]) -> dict[str, str]:
    """Return the config's fields that a recipe may not set, each with advice on what to use instead."""
    return {
        name: advice
        for patterns, advice in _OWNED.items()
        for name in config.__dataclass_fields__
        if any(fnmatch(name, pattern) for pattern in patterns.split())
    }


def checked_options(options: Mapping[str, Any], config: type[TrainingArguments]) -> dict[str, Any]:
    """Return the `trainer:` options with burnish's defaults, or raise a `SettingError`."""
    fields = {field.name: field for field in dataclasses.fields(config)}
    checked = check_fields(options, config, config.__name__.removesuffix("Config"), owned_fields(config))
    for name in ("learning_rate", "num_train_epochs"):
        if checked.get(name, 1) <= 0:
            raise SettingError((name,), "must be above 0.")
    for name in checked:
        if name.startswith("ref_model_") and not checked.get("sync_ref_model"):
            raise SettingError((name,), "does nothing without `sync_ref_model: true`.")
    if losses := checked.get("loss_type"):
        # TRL finds a wrong name only at the first step, and lists the right ones only in its help.
        metadata = fields["loss_type"].metadata
        choices = metadata.get("choices") or [word for word in metadata["help"].split("'") if word.isidentifier()]
        for loss in losses if isinstance(losses, list) else [losses]:
            if loss not in choices:
                raise SettingError(("loss_type",), f"cannot be {loss!r}.{suggest(loss, choices)}")
    return {name: value for name, value in _DEFAULTS.items() if name in fields} | checked


def require_optimizer(name: str) -> None:
    """Raise a `SettingError` if the optimiser is unknown, or needs a package that is not installed."""
    known = [choice.value for choice in OptimizerNames]
    if name not in known:
        raise SettingError(("optim",), f"is {name}, which Transformers does not have.{suggest(name, known)}")
    arguments = TrainingArguments(optim=name, use_cpu=True, report_to="none")
    try:
        # Some cannot be made without a model, and are found out only in a run.
        with suppress(ValueError, TypeError):
            Trainer.get_optimizer_cls_and_kwargs(arguments)
    except ImportError as error:
        raise SettingError(("optim",), f"is {name}, which is not installed: {' '.join(str(error).split())}") from error


def build_config(config: type[TrainingArguments], options: Mapping[str, Any], **ours: Any) -> TrainingArguments:
    """Build the trainer's config from the recipe's `options` and the fields that burnish sets (`ours`)."""
    fixed = {
        "gradient_accumulation_steps": 1,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "pad_to_multiple_of": None,
    }
    fixed = {name: value for name, value in fixed.items() if name in config.__dataclass_fields__}
    checked = checked_options(options, config)
    try:
        return config(**fixed | checked | ours)
    except (ValueError, TypeError) as error:
        who = "TRL" if config.__module__.startswith("trl.") else config.__name__
        raise SettingError((), f"is refused by {who}: {error}") from error
