"""Read a LLaMA-Factory config: give its keys TRL's names, and find its datasets in `dataset_info.json`."""

import json
from pathlib import Path
from typing import Any

from burnish.data.readers.messages import SPEAKER_KEYS
from burnish.errors import UserError, suggest
from burnish.recipe.config_keys import Keys, Local, without_none

_KINDS = {"sft": "sft", "pt": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
# In these, LLaMA-Factory's name comes first.
_KEYS = {
    "cutoff_len": "max_length",
    "default_system": "system_prompt",
    "pref_beta": "beta",
    "val_size": "val_set_size",
    "lora_rank": "lora_r",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "dpo_label_smoothing": "label_smoothing",
}
_COLUMNS = {"query": "input", "response": "completion", "kto_tag": "label"} | {
    name: name for name in ("prompt", "history", "system", "messages", "chosen", "rejected", "tools", "images")
}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}
_READ_ANYWAY = {"role_tag": SPEAKER_KEYS, "content_tag": ("content", "value", "text")}


def is_llama_factory(keys: Keys) -> bool:
    """Return whether the keys are those of a LLaMA-Factory config."""
    return "model_name_or_path" in keys.left and any(
        key in keys.left for key in ("stage", "finetuning_type", "dataset")
    )


def take_kind(keys: Keys, file: Path) -> str:
    """Return the kind of stage that the config asks for."""
    stage = keys.left.get("stage", "sft")
    if stage not in _KINDS:
        raise UserError(f"{file}: `stage: {stage}` cannot be imported. These can: {', '.join(_KINDS)}.")
    loss = keys.take("pref_loss") if stage == "dpo" else None
    if loss == "simpo":
        keys.left |= {"loss_type": "simpo", "cpo_alpha": 0}
    elif loss not in (None, "orpo"):
        keys.left["loss_type"] = loss
    return {"orpo": "orpo", "simpo": "cpo"}.get(loss or "", _KINDS[stage])


def rename_keys(keys: Keys) -> None:
    """Give the keys the names that TRL has for them, and write out LLaMA-Factory's defaults where they differ."""
    left = keys.left
    left |= without_none({name: keys.take(key) for key, name in _KEYS.items()})
    left.setdefault("max_length", 2048)
    left.setdefault("learning_rate", 5e-5)
    stage = keys.take("stage", default="sft")
    if stage == "pt":
        left.setdefault("packing", True)
    if stage in ("sft", "pt"):
        left |= {"completion_only_loss": False} if keys.take("train_on_prompt") else {"assistant_only_loss": True}

    template = keys.take("template", default="tokenizer_default")
    if template.endswith("_nothink") or keys.take("enable_thinking") is False:
        left["chat_template_kwargs"] = {"enable_thinking": False}
    left["chat_template"] = "qwen3_instruct_2507" if template == "qwen3_nothink" else template.removesuffix("_nothink")

    tuning = keys.take("finetuning_type", default="lora")
    if tuning not in ("lora", "full"):
        keys.refuse("finetuning_type", f"burnish has no {tuning}. LoRA stands in.")
    if tuning != "full":
        rank = left.setdefault("lora_r", 8)
        left |= {
            "use_peft": True,
            "lora_alpha": left.get("lora_alpha", 2 * rank),
            "lora_dropout": left.get("lora_dropout", 0),
        }
        targets = _listed(keys.take("lora_target", default="all"))
        left["lora_target_modules"] = ["all-linear"] if targets == ["all"] else targets
        left |= without_none({"lora_modules_to_save": _listed(keys.take("additional_target")) or None})
        if left.get("quantization_bit") == 4:
            left |= {
                "load_in_4bit": bool(keys.take("quantization_bit")),
                "bnb_4bit_quant_type": keys.take("quantization_type", default="nf4"),
            }
            if left.get("quantization_method") in ("bnb", "bitsandbytes"):
                keys.take("quantization_method")


def take_sources(keys: Keys, file: Path, local: Local) -> list[dict[str, Any]]:
    """Take the config's datasets from `keys`, and return them as the sources of a `prepare` stage."""
    folder = keys.take("dataset_dir", default="data")
    # Its configs lie some folders below the one from which it is run.
    roots = (Path.cwd(), *file.absolute().parents)
    index = next((path for root in roots if (path := root / folder / "dataset_info.json").is_file()), None)
    if index is None:
        raise UserError(f"{file} needs {folder}/dataset_info.json, which is neither here nor in a folder above it.")
    try:
        known = json.loads(index.read_bytes())
    except ValueError as error:
        raise UserError(f"{index} is not valid JSON: {error}.") from error

    is_raw_text = keys.left.get("stage") == "pt"
    most_rows = keys.take("max_samples")
    sources = []
    for key, into in (("dataset", None), ("eval_dataset", "validation")):
        for name in _listed(keys.take(key)):
            if name not in known:
                raise UserError(f"{file}: `{key}` names {name}, which {index} lacks.{suggest(name, known)}")
            entry = Keys(without_none(known[name]))
            limit = min(filter(None, (most_rows, entry.take("num_samples"))), default=None)
            source = _origin(entry, index.parent, local) | _columns_and_roles(entry, is_raw_text)
            if not source.keys() & {"path", "hub"}:
                raise UserError(f"{index}: {name} has neither a `file_name` nor an `hf_hub_url`.")
            sources.append(source | without_none({"limit": limit, "into": into}))
            keys.refuse_rest_of(f"dataset_info.{name}", entry, "A source has no such setting.")
    return sources


def _origin(entry: Keys, folder: Path, local: Local) -> dict[str, Any]:
    for key in ("formatting", "ranking"):  # the rows' shape shows in their columns
        entry.take(key)
    for key in sorted(entry.left.keys() & {"ms_hub_url", "om_hub_url"}):
        entry.refuse(key, "burnish reads only files and the Hugging Face Hub.")
    if hub := entry.take("hf_hub_url"):
        files = [f"{inside}/**"] if (inside := entry.take("folder")) else None
        split = entry.take("split", default="train")
        return without_none({"hub": hub, "config": entry.take("subset"), "data_files": files, "split": split})
    name = entry.take("file_name")
    return {"path": local(folder / name) or str(folder / name)} if name else {}


def _columns_and_roles(entry: Keys, is_raw_text: bool) -> dict[str, Any]:
    named = Keys(without_none(entry.take("columns", default={})))
    columns = without_none({ours: named.take(theirs) for theirs, ours in _COLUMNS.items()})
    if is_raw_text:
        columns["text"] = columns.pop("prompt", "instruction")
    elif columns.get("prompt", "instruction") != "instruction" and "input" not in columns:
        columns["instruction"] = columns.pop("prompt")  # under this name, a column `input` is appended to it
    entry.refuse_rest_of("columns", named, "burnish reads text and images, and rejects the rows that have more.")
    tags = Keys(without_none(entry.take("tags", default={})))
    roles = {speaker: role for key, role in _ROLE_TAGS.items() if (speaker := tags.take(key)) not in (None, role)}
    for key, names in _READ_ANYWAY.items():
        if tags.left.get(key) in names:
            tags.take(key)
    entry.refuse_rest_of("tags", tags, "burnish does not read that key of a message. Rename it in the data.")
    return without_none({"columns": columns or None, "roles": roles or None})


def _listed(names: str | list[str] | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names or []
