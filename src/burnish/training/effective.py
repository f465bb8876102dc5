"""List the values with which a stage really trains, and where each comes from."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

from peft import LoraConfig
from transformers import TrainingArguments

from burnish.core.settings import BURNISH_DEFAULT, FROM_RECIPE, EffectiveSettings
from burnish.models import lora
from burnish.training.config import checked_options

# The fields that are listed even if the recipe leaves them out, where the method's config has them.
_TRAINER_FIELDS = (
    "learning_rate",
    "num_train_epochs",
    "warmup_steps",
    "lr_scheduler_type",
    "optim",
    "weight_decay",
    "max_grad_norm",
    "beta",
    "loss_type",
    "num_generations",
    "num_iterations",
    "disable_dropout",
    "kl_coef",
    "lam",
    "value_learning_rate",
    "baseline_decay",
)
_LORA_FIELDS = ("r", "lora_alpha", "lora_dropout", "target_modules")
_LIBRARIES = {"trl": "TRL's default", "transformers": "Transformers' default", "peft": "PEFT's default"}


def effective_settings(
    config: type[TrainingArguments], trainer: Mapping[str, Any], adapter: Mapping[str, Any] | None
) -> EffectiveSettings:
    """Return the main `trainer` and `lora` settings of a stage that sets these, and leaves the rest at a default."""
    # `max_steps` takes the place of epochs.
    names = [name for name in _TRAINER_FIELDS if name != "num_train_epochs" or "max_steps" not in trainer]
    settings = _section("trainer", config, names, trainer, checked_options({}, config))
    if adapter is not None:
        settings |= _section("lora", LoraConfig, list(_LORA_FIELDS), adapter, lora.checked_options({}))
    return settings


def _section(
    section: str, config: type, names: list[str], given: Mapping[str, Any], ours: Mapping[str, Any]
) -> EffectiveSettings:
    """Return one section's settings: those `given`, and of `names` those that are `ours` or the config's defaults."""
    known = {field.name: field for field in fields(config)}
    settings = {}
    for name in dict.fromkeys([*names, *given]):
        if name in given:
            value, source = given[name], FROM_RECIPE
        elif name in ours:
            value, source = ours[name], BURNISH_DEFAULT
        elif name in known:
            factory = known[name].default_factory
            value, source = known[name].default if factory is MISSING else factory(), _declared_by(config, name)
        else:
            continue
        settings[f"{section}.{name}"] = {"value": value.value if isinstance(value, Enum) else value, "source": source}
    return settings


def _declared_by(config: type, name: str) -> str:
    """Say whose default a config's field has."""
    owner = next(base for base in config.__mro__ if name in vars(base).get("__annotations__", ()))
    package = owner.__module__.partition(".")[0]
    return BURNISH_DEFAULT if package == "burnish" else _LIBRARIES.get(package, f"{owner.__name__}'s default")
