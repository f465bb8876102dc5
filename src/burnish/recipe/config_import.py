"""Turn an Axolotl or a TRL config into a recipe, and account for each of its keys."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from burnish.data.tokenization.chat import named_templates
from burnish.errors import SettingError, UserError
from burnish.kinds.registry import load_kind
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace

KINDS = ("sft", "dpo", "kto", "orpo", "grpo", "reward")
# Axolotl's names for fields of TRL's configs.
_TRAINER = {
    "num_epochs": "num_train_epochs",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "warmup_ratio": "warmup_steps",
    **dict.fromkeys(("rl_beta", "dpo_beta", "orpo_alpha"), "beta"),
    **{f"dpo_{name}": name for name in ("loss_type", "label_smoothing", "use_weighting")},
    **{f"kto_{name}": name for name in ("desirable_weight", "undesirable_weight")},
}
_LORA = {
    **{f"lora_{name}": name for name in ("r", "target_modules", "target_parameters", "modules_to_save")},
    **{name: name for name in ("lora_alpha", "lora_dropout", "use_dora", "use_rslora")},
    **{f"peft_{name}": name for name in ("use_dora", "use_rslora")},
}
_GENERATION = {
    "max_completion_length": "max_new_tokens",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
}
_WORDS = {"yes": True, "on": True, "no": False, "off": False}  # as YAML 1.1, which both tools read, has them


class ConfigImport:
    def __init__(self, file: Path, workspace: Workspace, kind: str | None = None) -> None:
        self.file, self.workspace, self.keys = file, workspace, Keys(_read(file))
        self.is_axolotl = "base_model" in self.keys.left
        self.kind = kind or self._kind()
        self.remarks: list[str] = []
        top, (data, stage) = self._top(), self._stages()
        self.recipe = top | {"stages": {"data": data, self.kind: stage}}
        self.not_carried = self.keys.refused | dict.fromkeys(self.keys.left, "burnish has no such setting.")

    def text(self) -> str:
        yaml, written = YAML(), StringIO()
        yaml.width = 4096
        yaml.indent(mapping=2, sequence=4, offset=2)
        yaml.dump(self.recipe, written)
        return f"# Imported from {self.file.name}.\n{written.getvalue()}" + "".join(
            f"# {line}\n" for line in self.account()
        )

    def account(self) -> list[str]:
        lost = [f"  {key}: {why}" for key, why in self.not_carried.items()]
        return [" ".join(line.splitlines()) for line in (*self.remarks, *["Not carried over:"] * bool(lost), *lost)]

    def _kind(self) -> str:
        left = self.keys.left
        if self.is_axolotl:
            if (method := self.keys.take("rl", default="reward" if self.keys.take("reward_model") else "sft")) == "ipo":
                left.setdefault("loss_type", "ipo")
            if method not in (*KINDS, "ipo"):
                raise UserError(f"{self.file}: `rl: {method}` cannot be imported. These can: {', '.join(KINDS)}.")
            return "dpo" if method == "ipo" else method
        # A TRL config does not say which command it is for.
        named = [kind for kind in KINDS if kind in re.split(r"[^a-z]+", self.file.stem.lower())]
        signs = {
            "grpo": ("reward_funcs", "num_generations"),
            "kto": ("desirable_weight",),
            "sft": ("packing", "assistant_only_loss"),
        }
        if len(found := [kind for kind, keys in signs.items() if left.keys() & set(keys)] or named) != 1:
            raise UserError(
                f"{self.file} does not show which method it is for. Say it with --kind: {', '.join(KINDS)}."
            )
        return found[0]

    def _top(self) -> dict[str, Any]:
        keys = self.keys
        if (model := keys.take("base_model", "model_name_or_path")) is None:
            raise UserError(
                f"{self.file} names no model: it has neither Axolotl's `base_model` nor TRL's `model_name_or_path`."
            )
        revision, folder = keys.take("revision_of_model", "model_revision"), self._local(model)
        top = {
            "model": folder or (f"{model}@{revision}" if revision else model),
            "system": keys.take("default_system_message"),
        }
        template = keys.take("chat_template", "chat_template_path", default="tokenizer_default")
        if template in named_templates() or (str(template).endswith(".jinja") and self._local(template)):
            top["chat_template"] = template if template in named_templates() else self._local(template)
        else:
            if not str(template).startswith("tokenizer_default"):
                keys.refuse("chat_template", f"burnish ships no template called {template}. Give a .jinja file.")
            top["chat_template"] = (
                None
                if self._has_template(str(self.workspace.root / folder) if folder else model, revision)
                else "chatml"
            )
        return _given(top | {"seed": keys.take("seed"), "trust_remote_code": keys.take("trust_remote_code")})

    def _has_template(self, model: str, revision: str | None) -> bool:
        from burnish.data.tokenization.tokenizer import load_tokenizer

        try:
            has_one = bool(load_tokenizer(model, revision, False).chat_template)
        except UserError:
            self.remarks.append("The tokenizer could not be loaded. If it has no chat template, set `chat_template`.")
            return True
        self.remarks += ["The model has no chat template, so the recipe gives it chatml."] * (not has_one)
        return has_one

    def _stages(self) -> tuple[dict[str, Any], dict[str, Any]]:
        keys, kind = self.keys, self.kind
        sources, share = sources_of(keys, self._local), keys.take("val_set_size", default=0)
        if not sources:
            raise UserError(f"{self.file} names no dataset.")
        if share >= 1:
            keys.refuse("val_set_size", "It is a count, and `validation` is a share: 0.05 stands in.")
        data = {"kind": "prepare", "sources": sources, "validation": 0.05 if share >= 1 else share, "test": 0}
        stage: dict[str, Any] = {"kind": kind, "data": "data", "batch_size": self._batch_size()}
        stage |= {"quantize": self._quantize(), "lora": self._lora()}
        if kind == "grpo":
            stage["rewards"] = rewards_of(keys, self._local, self.remarks)
            given = _given({ours: keys.take(theirs) for theirs, ours in _GENERATION.items()})
            stage["generation"] = {"max_new_tokens": self._config().max_completion_length} | given
        else:
            stage["max_length"] = keys.take("sequence_len", "max_length", "max_seq_length")
            if not (stage["max_length"] or self.is_axolotl):
                self.remarks.append(
                    f"TRL cuts rows at {self._config().max_length} tokens, and this recipe drops those that are too "
                    "long for the model. For the former, set `max_length` and `overlong: truncate`."
                )
            cuts = keys.take("excess_length_strategy", default="drop" if self.is_axolotl else "truncate") == "truncate"
            stage["overlong"] = "truncate" if cuts and stage["max_length"] else None
        if kind == "sft":
            stage |= {"packing": keys.take("sample_packing", "packing") or None, "supervise": self._supervision()}
        if share or any(source.get("into") == "validation" for source in sources):
            every = keys.take("eval_steps") if isinstance(keys.left.get("eval_steps"), int) else None
            patience, is_best = keys.take("early_stopping_patience"), keys.take("load_best_model_at_end")
            stage["validation"] = _given(
                {"every": every, "patience": patience, "keep": "best" if is_best or patience else "last"}
            )
        resources = {"gradient_checkpointing": keys.take("gradient_checkpointing")}
        stage["resources"] = {name: bool(value) for name, value in _given(resources).items()} or None
        return data, _given(stage | {"trainer": self._trainer() or None})

    def _batch_size(self) -> int:
        keys = self.keys
        rows = keys.take("micro_batch_size", "per_device_train_batch_size", default=1 if self.is_axolotl else 8)
        rows *= (accumulated := keys.take("gradient_accumulation_steps", default=1))
        # TRL counts these in forward passes, and a recipe in optimiser steps.
        if (passes := keys.left.get("steps_per_generation", accumulated)) % accumulated:
            keys.refuse("steps_per_generation", "It is not a whole number of optimiser steps.")
        elif "steps_per_generation" in keys.left:
            keys.left["steps_per_generation"] = passes // accumulated
        self.remarks.append("batch_size is that of one device. If you trained on several, multiply it by their number.")
        return (
            max(1, rows // keys.left.get("num_generations", 8))
            if self.kind == "grpo"
            else max(rows, 1 + (self.kind == "kto"))
        )

    def _supervision(self) -> str | None:
        if self.is_axolotl:
            return "all" if self.keys.take("train_on_inputs") else None
        answers, completions = self.keys.take("assistant_only_loss"), self.keys.take("completion_only_loss")
        self.remarks += [
            "Only answers are trained on. TRL trains on all of a `messages` row: for that, set `supervise: all`."
        ] * (not answers and completions is not False)
        return "all" if completions is False and not answers else None

    def _config(self) -> Any:
        return load_kind(self.kind).model_construct().method().config_class  # type: ignore[attr-defined]

    def _quantize(self) -> str | None:
        keys = self.keys
        if not (adapter := keys.left.get("adapter") or keys.left.get("use_peft")):
            return None
        if keys.take("load_in_8bit"):
            keys.refuse("load_in_8bit", "This is LoRA on the full weights. `quantize: nf4` stores them in 4 bits.")
        is_quantised = keys.take("load_in_4bit") or adapter == "qlora"
        return keys.take("bnb_4bit_quant_type", default="nf4") if is_quantised else None

    def _lora(self) -> dict[str, Any] | bool | None:
        keys = self.keys
        if not keys.take("adapter", "use_peft"):
            return None
        defaults = {} if self.is_axolotl else {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
        lora = defaults | _given(
            {ours: keys.take(*(one for one in _LORA if _LORA[one] == ours)) for ours in dict.fromkeys(_LORA.values())}
        )
        if keys.take("lora_target_linear") or lora.get("target_modules") == ["all-linear"]:
            lora.pop("target_modules", None)
        elif "target_modules" not in lora:
            self.remarks.append(
                "LoRA targets every linear layer, where PEFT's default is a few. `lora.target_modules` narrows it."
            )
        return lora or True

    def _trainer(self) -> dict[str, Any]:
        """Whatever is left that TRL's real config takes from us."""
        from burnish.training.config import checked_options

        config = self._config()
        # Their defaults, where ours differ.
        trainer: dict[str, Any] = {"lr_scheduler_type": "cosine"} if self.is_axolotl else {"num_train_epochs": 3}
        for key, value in list(self.keys.left.items()):
            name = _TRAINER.get(key, key)
            try:
                checked_options({name: value}, config)
            except SettingError as error:
                if name in config.__dataclass_fields__:
                    self.keys.refuse(key, f"It {error.problem}")
                continue
            if name == "optim" and re.search("bit|paged", value) and not find_spec("bitsandbytes"):
                self.keys.refuse(key, "It needs bitsandbytes, which is not installed. AdamW stands in.")
            else:
                trainer[name] = self.keys.take(key)
        return trainer

    def _local(self, path: Any) -> str | None:
        """As the recipe must name it, if it is on this machine."""
        for found in (
            folder / Path(str(path)).expanduser() for folder in (Path.cwd(), self.file.parent, self.workspace.root)
        ):
            if found.exists():
                whole = found.resolve()
                return self.workspace.relative(whole) if whole.is_relative_to(self.workspace.root) else str(whole)
        return None


def _read(file: Path) -> dict[str, Any]:
    try:
        config = parse_yaml(file.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, YAMLError) as error:
        raise UserError(f"{file} cannot be read as YAML: {' '.join(str(error).split())[:200]}") from error
    if not isinstance(config, dict):
        raise UserError(f"{file} is not a config: it should be a mapping of keys to values.")
    # Axolotl keeps the settings of GRPO apart.
    config |= config.pop("trl", None) or {}
    return {
        str(key): _WORDS.get(value, value) if isinstance(value, str) else value for key, value in _given(config).items()
    }


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


# A path as the recipe must name it, or None if it is not on this machine.
Local = Callable[[Any], str | None]

_FORMATS = ("json", "csv", "parquet", "arrow", "text")
_COLUMNS = {
    f"field_{name}": name
    for name in ("messages", "prompt", "chosen", "rejected", "completion", "label", "system", "tools")
}
_REWARDS = {
    "accuracy_reward": "math_match",
    "reasoning_accuracy_reward": "math_match",
    "think_format_reward": "think_format",
}


class Keys:
    """Each key ends up taken, refused with a reason, or left."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.left = dict(config)
        self.refused: dict[str, str] = {}

    def take(self, *names: str, default: Any = None) -> Any:
        """The first of these that is given."""
        return next((self.left.pop(name) for name in names if self.left.get(name) is not None), default)

    def refuse(self, name: str, why: str) -> None:
        self.left.pop(name, None)
        self.refused[name] = why


def sources_of(keys: Keys, local: Local) -> list[dict[str, Any]]:
    listed = {
        f"{name}.{index}": one
        for name in ("datasets", "test_datasets")
        for index, one in enumerate(keys.take(name, default=[]))
    }
    if name := keys.take("dataset_name"):
        listed["dataset_name"] = one = {
            "path": name,
            "name": keys.take("dataset_config"),
            "split": keys.take("dataset_train_split"),
        }
        if split := keys.take("dataset_test_split"):
            listed["test_datasets"] = one | {"split": split}
    sources = []
    for place, dataset in listed.items():
        own = Keys({name: value for name, value in dataset.items() if value is not None})
        into = {"into": "validation"} if place.startswith("test_datasets") else {}
        sources += [source | into for source in _sources(own, local)]
        keys.refused |= {
            f"{place}.{name}": why
            for name, why in (own.refused | dict.fromkeys(own.left, "A source has no such setting.")).items()
        }
    return sources


def _sources(dataset: Keys, local: Local) -> list[dict[str, Any]]:
    path, style = str(dataset.take("path")), dataset.take("type", default="chat_template")
    if isinstance(style, dict):
        dataset.left |= {name: value for name, value in style.items() if name in _COLUMNS}
    if not str(style).startswith(("chat_template", "completion")):
        dataset.refuse(
            "type", "The rows' shape is read from their columns, and they are written with the chat template."
        )
    columns = {
        ours: column for theirs, ours in _COLUMNS.items() if (column := dataset.take(theirs)) not in (None, ours)
    }
    roles = {
        theirs: ours for ours, many in dataset.take("roles", default={}).items() for theirs in many if theirs != ours
    }
    shared = {name: value for name, value in (("columns", columns), ("roles", roles)) if value}
    if path in _FORMATS or local(path) or path.endswith((".jsonl", *(f".{name}" for name in _FORMATS))):
        # Those two only told Datasets how to read a file.
        for name in ("ds_type", *["split"] * (dataset.left.get("split") == "train")):
            dataset.take(name)
        files = dataset.take("data_files", default=path) if path in _FORMATS else path
        return [{"path": local(file) or file, **shared} for file in ([files] if isinstance(files, str) else files)]
    split, _, cut = str(dataset.take("split", default="train")).partition("[")
    hub = {"hub": path, "config": dataset.take("name"), "revision": dataset.take("revision"), "split": split}
    if cut:
        dataset.refuse("split", f"All of {split} is read. `limit` takes a seeded sample of it.")
    return [{name: value for name, value in hub.items() if value is not None} | shared]


def rewards_of(keys: Keys, local: Local, remarks: list[str]) -> list[Any]:
    model, names = keys.take("reward_model_name_or_path"), keys.take("reward_funcs", default=[])
    rewards: list[dict[str, Any] | None] = [{"model": local(model) or model}] if model else []
    for name in [names] if isinstance(names, str) else names:
        module, _, function = name.rpartition(".")
        file = local(f"{module.replace('.', '/')}.py") if module else None
        if name == "get_soft_overlong_punishment":
            rewards.append({"name": "length_penalty", "args": {"max_tokens": 1280, "ramp": 256}})
        elif name in _REWARDS or file or "/" in name:
            rewards.append(
                {"model": local(name) or name} if "/" in name else {"name": _REWARDS.get(name) or f"{file}:{function}"}
            )
        else:
            keys.refuse(f"reward_funcs.{name}", "Its file was not found. Add it to `rewards` as file.py:function.")
            rewards.append(None)
    weights = keys.take("reward_weights", default=[]) + [1] * len(rewards)
    found = [
        one | ({} if weight == 1 else {"weight": weight}) for one, weight in zip(rewards, weights, strict=False) if one
    ]
    remarks += ["No reward could be carried over, and exact_match stands in. Replace it."] * (not found)
    return [one["name"] if one.keys() == {"name"} else one for one in found] or ["exact_match"]
