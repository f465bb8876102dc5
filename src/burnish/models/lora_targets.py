"""Choose what a LoRA adapter trains in a model, and say how much of the model that covers."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from burnish.errors import SettingError, suggest
from burnish.models.placement import backbone_of, blocks_of, is_multimodal

ALL_LINEAR = "all-linear"
# A name that other trainers' configs give a projection -> the names of the fused experts' weights that hold it.
_IN_EXPERTS = {"gate_proj": ("gate_proj", "gate_up_proj"), "up_proj": ("up_proj", "gate_up_proj")}
# A token is taken to be untrained if its row is this short beside the median, or this close to another token's.
_SHORTEST_ROW = 0.05
_MOST_ALIKE = 0.995


def targets_for(model: PreTrainedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `target_modules` and `target_parameters` for this model, or nothing if PEFT finds the right ones itself.

    PEFT would adapt a vision tower that text never reaches, leave most models' fused experts out, and refuse Mamba.
    """
    wanted = options["target_modules"]
    if isinstance(wanted, str) and wanted != ALL_LINEAR:
        return {}  # a pattern is taken as it is
    targets = [wanted] if isinstance(wanted, str) else list(wanted)
    listed = [name for name in targets if name != ALL_LINEAR]
    text_model = set(backbone_of(model).modules())
    modules = {name: module for name, module in model.named_modules() if module in text_model}
    candidates = modules if is_multimodal(model.config) else dict(model.named_modules())
    experts = _fused_experts(modules)
    require_matches("target_modules", listed, candidates, [*experts, *_unfused(experts)])

    names = [name for name in candidates if matches(name, listed)]
    # Mamba's fused kernel reads its output projection's weight itself, and so would skip an adapter.
    unreachable = {f"{name}.out_proj" for name, one in modules.items() if hasattr(one, "A_log") and hasattr(one, "D")}
    if ALL_LINEAR in targets:
        names = list(dict.fromkeys(names + [name for name in _linear_layers(modules) if name not in unreachable]))
    else:
        fused = [name for one in listed for name in _IN_EXPERTS.get(one, (one,))]
        experts = [name for name in experts if matches(name, fused)]
    adapted_experts = _adaptable(experts, options)
    if not (names or adapted_experts or options.get("target_parameters")):
        raise SettingError(
            ("target_modules",), "names only experts, which PEFT cannot adapt with `lora_dropout` or `use_dora`."
        )

    peft_can_read_targets = wanted == ALL_LINEAR or ALL_LINEAR not in targets
    is_ordinary = peft_can_read_targets and not unreachable and not is_multimodal(model.config)
    if is_ordinary and (not experts or (adapted_experts == experts and _peft_finds_experts(model, wanted))):
        return {}
    return {"target_modules": names, "target_parameters": options.get("target_parameters") or adapted_experts or None}


def _linear_layers(modules: Mapping[str, torch.nn.Module]) -> list[str]:
    # A router may be a linear layer with a forward pass of its own.
    plain = (torch.nn.Linear.forward, Conv1D.forward)
    return [name for name, module in modules.items() if type(module).forward in plain]


def _fused_experts(modules: Mapping[str, torch.nn.Module]) -> list[str]:
    """Return the names of the weights that hold a matrix for each expert."""
    return [
        f"{name}.{own}"
        for name, module in modules.items()
        for own, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and not isinstance(module, torch.nn.Conv1d)
    ]


def _adaptable(experts: list[str], options: Mapping[str, Any]) -> list[str]:
    """Return those of the experts' weights that the options let an adapter reach."""
    # PEFT's adapter for a bare weight has neither dropout nor DoRA.
    if any(options.get(name) for name in ("target_parameters", "lora_dropout", "use_dora", "lora_bias")):
        return []
    excluded = options.get("exclude_modules") or []
    if isinstance(excluded, str):
        return [name for name in experts if not re.fullmatch(excluded, name.rpartition(".")[0])]
    return [name for name in experts if not matches(name.rpartition(".")[0], excluded)]


def require_matches(
    setting: str, targets: Sequence[str], modules: Mapping[str, torch.nn.Module], others: Iterable[str] = ()
) -> None:
    """Refuse a name that matches nothing. PEFT accepts a list if any one matches, so a typo would go unnoticed."""
    names = [*modules, *others]
    for target in targets:
        if not any(matches(name, [target]) for name in names):
            weighted = {name.rpartition(".")[2] for name, module in modules.items() if hasattr(module, "weight")}
            raise SettingError(
                (setting,), f"names {target}, which matches no module of the model.{suggest(target, weighted)}"
            )


def matches(name: str, targets: Iterable[str]) -> bool:
    """Return whether one of PEFT's targets names this module, as `q_proj` names `layers.0.q_proj`."""
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _unfused(experts: Iterable[str]) -> list[str]:
    return [name.replace("gate_up_proj", part) for name in experts for part in _IN_EXPERTS]


def _peft_finds_experts(model: PreTrainedModel, wanted: str | list[str]) -> bool:
    """Return whether PEFT adapts the experts by itself, as it does in models that once had a module for each."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        try:
            adapted = get_peft_model(
                type(model)._from_config(copy.deepcopy(model.config)), LoraConfig(target_modules=wanted)
            )
        except ValueError:
            return False
    return any(weight.dim() == 3 for weight in _adapted_weights(adapted))


def _adapted_weights(model: torch.nn.Module) -> set[torch.Tensor]:
    return {
        getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
        for layer in model.modules()
        if isinstance(layer, BaseTunerLayer)
    }


def coverage(model: PeftModel) -> str:
    """Describe how much of the model's blocks the adapter reaches, and name the kinds of weights that it does not."""
    adapted = _adapted_weights(model)
    blocks = blocks_of(model.get_base_model()) or [model]
    reached = total = 0
    left_out: dict[str, None] = {}
    for block in blocks:
        for name, weight in block.named_parameters():
            # A quantised weight is stored flat, and knows its real shape.
            shape = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
            if len(shape) > 1 and not weight.requires_grad:
                total += shape.numel()
                if weight in adapted:
                    reached += shape.numel()
                else:
                    left_out[".".join(name.replace(".base_layer", "").removesuffix(".weight").split(".")[-2:])] = None
    count = sum(any(weight in adapted for weight in block.parameters()) for block in blocks)
    text = f"LoRA adapts {count} of {len(blocks)} blocks, and {reached / max(total, 1):.0%} of their weights."
    if left_out:
        text += f" It leaves out {', '.join(left_out)}."
    if whole := sorted(
        {name.rpartition(".")[2] for name, one in model.named_modules() if isinstance(one, ModulesToSaveWrapper)}
    ):
        text += f" It trains {', '.join(whole)} whole."
    return text


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> list[int]:
    """Return those of the tokens that the model has never learnt, judging by their embeddings.

    Pretraining leaves the rows of reserved tokens near zero, or pushes them all the same way. No adapter on the blocks
    can then make the model choose one of them.
    """
    untrained: set[int] = set()
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table = layer.weight
        ids = torch.tensor([token for token in token_ids if token < len(table)], dtype=torch.long, device=table.device)
        if table.is_meta or not len(ids):
            continue
        lengths = torch.linalg.vector_norm(table, dim=1, dtype=torch.float32).clamp(min=1e-12)
        rows = table[ids].float()
        cosines = (
            torch.cat([rows @ chunk.float().T for chunk in table.split(8192)], dim=1) / lengths / lengths[ids, None]
        )
        cosines[torch.arange(len(ids)), ids] = 0
        untrained.update(
            ids[(lengths[ids] < _SHORTEST_ROW * lengths.median()) | (cosines.amax(dim=1) > _MOST_ALIKE)].tolist()
        )
    return sorted(untrained)
