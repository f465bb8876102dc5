"""Turn a stage's `lora:` settings into a PEFT config, and check the adapter that it gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel

from burnish.errors import SettingError
from burnish.models.config_fields import check_fields
from burnish.models.lora_targets import ALL_LINEAR, matches, require_matches, targets_for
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
    checked = {"target_modules": ALL_LINEAR, **check_fields(options, LoraConfig, "LoRA", OWNED)}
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
    modules = dict(model.named_modules())
    for setting in ("modules_to_save", "exclude_modules"):
        if isinstance(checked.get(setting), list):
            require_matches(setting, checked[setting], modules)
    names = {module: name for name, module in modules.items()}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head is not None and head.weight is table.weight
    tables = [table] if head is None else [table, head]

    def named(setting: str) -> list[torch.nn.Module]:
        wanted = checked.get(setting)
        return [layer for layer in tables if isinstance(wanted, list) and matches(names[layer], wanted)]

    # TRL's losses read the head's weight itself, and would skip an adapter on it. So the head is trained whole, and so
    # are embeddings that are the same tensor.
    if whole := [names[layer] for layer in named("target_modules") if is_tied or layer is head]:
        others = [name for name in checked["target_modules"] if not any(matches(one, [name]) for one in whole)]
        if not others:
            raise SettingError(("target_modules",), "names no layer that can have an adapter. Use `modules_to_save`.")
        checked |= {"target_modules": others, "modules_to_save": [*(checked.get("modules_to_save") or ()), *whole]}
    trained = named("target_modules") + named("modules_to_save")
    checked |= targets_for(model, checked)
    if is_tied and trained:
        # Otherwise the two would part in training, and could not be saved as the one tensor that they are.
        checked.setdefault("ensure_weight_tying", True)
    rest = [] if is_tied and trained else [layer for layer in tables[: 1 if is_tied else 2] if layer not in trained]
    if new_token_ids and rest:
        checked.setdefault("trainable_token_indices", {names[layer]: list(new_token_ids) for layer in rest})
    return LoraConfig(task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS", **checked)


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
