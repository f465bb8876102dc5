"""Turn a stage's `lora:` settings into a PEFT config, and check the adapter that it gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel

from burnish.errors import SettingError, suggest
from burnish.models.config_fields import check_fields
from burnish.models.outputs import distance, outputs_on

OWNED = dict.fromkeys(
    (
        "task_type",
        "peft_type",
        "peft_version",
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
    ),
    "It follows from the stage's kind and model.",
)


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the LoRA options with burnish's defaults, or raise a `SettingError`. This needs no model."""
    checked = {"target_modules": "all-linear", **check_fields(options, LoraConfig, "LoRA", OWNED)}
    if checked.get("r", 1) < 1:
        raise SettingError(("r",), "must be at least 1.")
    if checked.get("lora_alpha", 1) <= 0:
        raise SettingError(("lora_alpha",), "must be above 0.")
    try:
        LoraConfig(**checked)
    except (ValueError, TypeError, ImportError) as error:
        raise SettingError((), f"is refused by PEFT: {error}") from error
    return checked


def lora_config(options: Mapping[str, Any], model: PreTrainedModel, new_token_ids: Sequence[int]) -> LoraConfig:
    """Build the PEFT config for `model`. The embeddings of `new_token_ids` are trained too."""
    checked = checked_options(options)
    names = {module: name for name, module in model.named_modules()}
    # PEFT accepts a list if any one of its names matches, so a typo in another would go unnoticed.
    for setting in ("target_modules", "modules_to_save", "exclude_modules"):
        if isinstance(checked.get(setting), list):
            _require_modules(setting, checked[setting], names)
    if new_token_ids and "trainable_token_indices" not in checked:
        tables = [model.get_input_embeddings()]
        head = model.get_output_embeddings()
        if head is not None and head.weight is not tables[0].weight:
            tables.append(head)
        checked["trainable_token_indices"] = {names[table]: list(new_token_ids) for table in tables}
    return LoraConfig(task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS", **checked)


def _require_modules(setting: str, targets: Sequence[str], names: Mapping[torch.nn.Module, str]) -> None:
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names.values()):
            weighted = {name.rpartition(".")[2] for module, name in names.items() if hasattr(module, "weight")}
            raise SettingError(
                (setting,), f"names {target}, which matches no module of the model.{suggest(target, weighted)}"
            )


class _HeadWithNewTokens(TrainableTokensWrapper):
    @property
    def bias(self) -> torch.Tensor | None:
        return self.original_module.bias


def show_head_bias(model: PreTrainedModel) -> None:
    """Expose the LM head's bias. TRL's losses read it, and PEFT hides it when it trains new tokens' rows."""
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        head.__class__ = _HeadWithNewTokens


def check_starts_unchanged(model: PeftModel, token_ids: Sequence[int], before: torch.Tensor, limit: float) -> None:
    """Check that a new adapter leaves the outputs as they were `before`, both when it is on and when it is off.

    With the adapter off, the model serves as the reference, and it is the base on which `adapter/` will be loaded.
    """
    with model.disable_adapter():
        bare = outputs_on(model, token_ids)
    for state, outputs in (("on", outputs_on(model, token_ids)), ("off", bare)):
        if not distance(outputs, before) <= limit:
            raise SettingError(
                (),
                f"makes the model differ from the stage's input before any training, with the adapter {state}. "
                "Use an init_lora_weights that starts at zero and leaves the base weights alone, such as true.",
            )
