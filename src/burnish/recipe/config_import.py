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

# Takes a path from the config, and returns it as the recipe must name it, or None if it is not on this machine.
Local = Callable[[Any], str | None]

KINDS = ("sft", "dpo", "kto", "orpo", "grpo", "reward")
# Keys that show which method a TRL config is for.
_TELLTALE_KEYS = {
    "grpo": ("reward_funcs", "num_generations"),
    "kto": ("desirable_weight",),
    "sft": ("packing", "assistant_only_loss"),
}
# Axolotl's names for fields of TRL's configs.
_TRAINER = {
    "num_epochs": "num_train_epochs",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "warmup_ratio": "warmup_steps",
    "rl_beta": "beta",
    "dpo_beta": "beta",
    "orpo_alpha": "beta",
    "dpo_loss_type": "loss_type",
    "dpo_label_smoothing": "label_smoothing",
    "dpo_use_weighting": "use_weighting",
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
}
# Each field of PEFT's `LoraConfig`, with the keys that may hold it.
_LORA = {
    "r": ("lora_r",),
    "target_modules": ("lora_target_modules",),
    "target_parameters": ("lora_target_parameters",),
    "modules_to_save": ("lora_modules_to_save",),
    "lora_alpha": ("lora_alpha",),
    "lora_dropout": ("lora_dropout",),
    "use_dora": ("use_dora", "peft_use_dora"),
    "use_rslora": ("use_rslora", "peft_use_rslora"),
}
# In these three, a config's name comes first and the recipe's second.
_GENERATION = {
    "max_completion_length": "max_new_tokens",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
}
_COLUMNS = {
    f"field_{name}": name
    for name in ("messages", "prompt", "chosen", "rejected", "completion", "label", "system", "tools")
}
_REWARDS = {
    "accuracy_reward": "math_match",
    "reasoning_accuracy_reward": "math_match",
    "think_format_reward": "think_format",
}
# The file loaders of Datasets, which a config may give as a dataset's `path`.
_FORMATS = ("json", "csv", "parquet", "arrow", "text")
# Both tools read YAML 1.1, in which these words are booleans.
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


class Keys:
    """A config's keys. Each ends up taken into the recipe, refused with a reason, or left."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.left = dict(config)
        self.refused: dict[str, str] = {}

    def take(self, *names: str, default: Any = None) -> Any:
        """Remove and return the value of the first of these keys that is given."""
        for name in names:
            if self.left.get(name) is not None:
                return self.left.pop(name)
        return default

    def refuse(self, name: str, why: str) -> None:
        """Record why a key cannot be carried over."""
        self.left.pop(name, None)
        self.refused[name] = why


class ConfigImport:
    """The recipe made from one config file, with remarks on it and the keys that were not carried over."""

    def __init__(self, file: Path, workspace: Workspace, kind: str | None = None) -> None:
        self.file = file
        self.workspace = workspace
        self.keys = Keys(_read(file))
        self.is_axolotl = "base_model" in self.keys.left
        self.kind = kind or (self._axolotl_kind() if self.is_axolotl else self._trl_kind())
        self.remarks: list[str] = []
        self.recipe = self._top_level()
        data = self._prepare_stage()
        self.recipe["stages"] = {"data": data, self.kind: self._training_stage(data)}
        self.not_carried = self.keys.refused | dict.fromkeys(self.keys.left, "burnish has no such setting.")

    def text(self) -> str:
        """Return the recipe as YAML, with the `account` as comments at its end."""
        yaml = YAML()
        yaml.width = 4096
        yaml.indent(mapping=2, sequence=4, offset=2)
        written = StringIO()
        yaml.dump(self.recipe, written)
        comments = "".join(f"# {line}\n" for line in self.account())
        return f"# Imported from {self.file.name}.\n{written.getvalue()}{comments}"

    def account(self) -> list[str]:
        """Return the lines to tell the user: the remarks, and then each key that was not carried over."""
        lines = list(self.remarks)
        if self.not_carried:
            lines.append("Not carried over:")
            lines += [f"  {key}: {why}" for key, why in self.not_carried.items()]
        # A line break would end the comment in which a line is written.
        return [" ".join(line.splitlines()) for line in lines]

    def _axolotl_kind(self) -> str:
        default = "reward" if self.keys.take("reward_model") else "sft"
        method = self.keys.take("rl", default=default)
        if method == "ipo":
            self.keys.left.setdefault("loss_type", "ipo")
            return "dpo"
        if method not in KINDS:
            raise UserError(f"{self.file}: `rl: {method}` cannot be imported. These can: {', '.join(KINDS)}.")
        return method

    def _trl_kind(self) -> str:
        """Infer the method from the config's keys or else its file name, since a TRL config does not state it."""
        kinds = [kind for kind, keys in _TELLTALE_KEYS.items() if any(key in self.keys.left for key in keys)]
        if not kinds:
            words = re.split(r"[^a-z]+", self.file.stem.lower())
            kinds = [kind for kind in KINDS if kind in words]
        if len(kinds) != 1:
            raise UserError(
                f"{self.file} does not show which method it is for. Say it with --kind: {', '.join(KINDS)}."
            )
        return kinds[0]

    def _top_level(self) -> dict[str, Any]:
        keys = self.keys
        model = keys.take("base_model", "model_name_or_path")
        if model is None:
            raise UserError(
                f"{self.file} names no model: it has neither Axolotl's `base_model` nor TRL's `model_name_or_path`."
            )
        revision = keys.take("revision_of_model", "model_revision")
        folder = self._local(model)
        settings = {
            "model": folder or (f"{model}@{revision}" if revision else model),
            "system": keys.take("default_system_message"),
            "chat_template": self._chat_template(str(self.workspace.root / folder) if folder else model, revision),
            "seed": keys.take("seed"),
            "trust_remote_code": keys.take("trust_remote_code"),
        }
        return _without_none(settings)

    def _chat_template(self, model: str, revision: str | None) -> str | None:
        """Return the recipe's `chat_template`, or None to keep the model's own."""
        template = self.keys.take("chat_template", "chat_template_path", default="tokenizer_default")
        if template in named_templates():
            return template
        if str(template).endswith(".jinja") and self._local(template):
            return self._local(template)
        if not str(template).startswith("tokenizer_default"):
            self.keys.refuse("chat_template", f"burnish ships no template called {template}. Give a .jinja file.")
        return None if self._has_template(model, revision) else "chatml"

    def _has_template(self, model: str, revision: str | None) -> bool:
        from burnish.data.tokenization.tokenizer import load_tokenizer

        try:
            has_template = bool(load_tokenizer(model, revision, False).chat_template)
        except UserError:
            self.remarks.append("The tokenizer could not be loaded. If it has no chat template, set `chat_template`.")
            return True
        if not has_template:
            self.remarks.append("The model has no chat template, so the recipe gives it chatml.")
        return has_template

    def _prepare_stage(self) -> dict[str, Any]:
        sources = sources_of(self.keys, self._local)
        if not sources:
            raise UserError(f"{self.file} names no dataset.")
        share = self.keys.take("val_set_size", default=0)
        if share >= 1:
            self.keys.refuse("val_set_size", "It is a count, and `validation` is a share: 0.05 stands in.")
            share = 0.05
        return {"kind": "prepare", "sources": sources, "validation": share, "test": 0}

    def _training_stage(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return the training stage. `data` is the `prepare` stage that it reads."""
        keys = self.keys
        stage: dict[str, Any] = {"kind": self.kind, "data": "data", "batch_size": self._batch_size()}
        stage["quantize"] = self._quantize()  # before `_lora` takes the keys that both read
        stage["lora"] = self._lora()
        if self.kind == "grpo":
            stage["rewards"] = rewards_of(keys, self._local, self.remarks)
            stage["generation"] = self._generation()
        else:
            stage |= self._length_settings()
        if self.kind == "sft":
            stage["packing"] = keys.take("sample_packing", "packing") or None
            stage["supervise"] = self._supervise()
        if data["validation"] or any(source.get("into") == "validation" for source in data["sources"]):
            stage["validation"] = self._validation()
        checkpointing = keys.take("gradient_checkpointing")
        if checkpointing is not None:
            stage["resources"] = {"gradient_checkpointing": bool(checkpointing)}
        stage["trainer"] = self._trainer() or None  # last, since it takes whatever is left
        return _without_none(stage)

    def _generation(self) -> dict[str, Any]:
        given = _without_none({setting: self.keys.take(key) for key, setting in _GENERATION.items()})
        return {"max_new_tokens": self._config_class().max_completion_length} | given

    def _length_settings(self) -> dict[str, Any]:
        max_length = self.keys.take("sequence_len", "max_length", "max_seq_length")
        if not max_length and not self.is_axolotl:
            self.remarks.append(
                f"TRL cuts rows at {self._config_class().max_length} tokens, and this recipe drops those that are too "
                "long for the model. To cut them as TRL does, set `max_length` and `overlong: truncate`."
            )
        strategy = self.keys.take("excess_length_strategy", default="drop" if self.is_axolotl else "truncate")
        return {"max_length": max_length, "overlong": "truncate" if strategy == "truncate" and max_length else None}

    def _validation(self) -> dict[str, Any]:
        keys = self.keys
        # A fraction of the steps cannot be carried over.
        every = keys.take("eval_steps") if isinstance(keys.left.get("eval_steps"), int) else None
        patience = keys.take("early_stopping_patience")
        keeps_best = keys.take("load_best_model_at_end") or patience
        return _without_none({"every": every, "patience": patience, "keep": "best" if keeps_best else "last"})

    def _batch_size(self) -> int:
        keys = self.keys
        per_device = keys.take("micro_batch_size", "per_device_train_batch_size", default=1 if self.is_axolotl else 8)
        accumulated = keys.take("gradient_accumulation_steps", default=1)
        rows = per_device * accumulated
        if "steps_per_generation" in keys.left:
            # TRL counts these in forward passes, and a recipe in optimiser steps.
            steps, remainder = divmod(keys.left["steps_per_generation"], accumulated)
            if remainder:
                keys.refuse("steps_per_generation", "It is not a whole number of optimiser steps.")
            else:
                keys.left["steps_per_generation"] = steps
        self.remarks.append("batch_size is that of one device. If you trained on several, multiply it by their number.")
        if self.kind == "grpo":  # TRL counts completions, and a recipe counts prompts
            return max(1, rows // keys.left.get("num_generations", 8))
        # KTO's baseline pairs each prompt with another row's completion.
        return max(rows, 2 if self.kind == "kto" else 1)

    def _supervise(self) -> str | None:
        if self.is_axolotl:
            return "all" if self.keys.take("train_on_inputs") else None
        assistant_only = self.keys.take("assistant_only_loss")
        completion_only = self.keys.take("completion_only_loss")
        if assistant_only:
            return None
        if completion_only is False:
            return "all"
        self.remarks.append(
            "Only the assistant's turns are trained on. TRL trains on all of a `messages` row: for that, set "
            "`supervise: all`."
        )
        return None

    def _config_class(self) -> Any:
        """Return TRL's config class for the kind."""
        return load_kind(self.kind).model_construct().method().config_class  # type: ignore[attr-defined]

    def _quantize(self) -> str | None:
        keys = self.keys
        adapter = keys.left.get("adapter") or keys.left.get("use_peft")
        if not adapter:
            return None
        if keys.take("load_in_8bit"):
            keys.refuse("load_in_8bit", "This is LoRA on the full weights. `quantize: nf4` stores them in 4 bits.")
        is_quantised = keys.take("load_in_4bit") or adapter == "qlora"
        return keys.take("bnb_4bit_quant_type", default="nf4") if is_quantised else None

    def _lora(self) -> dict[str, Any] | bool | None:
        keys = self.keys
        if not keys.take("adapter", "use_peft"):
            return None
        defaults = {} if self.is_axolotl else {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05}  # TRL's
        lora = defaults | _without_none({setting: keys.take(*names) for setting, names in _LORA.items()})
        if keys.take("lora_target_linear") or lora.get("target_modules") == ["all-linear"]:
            lora.pop("target_modules", None)
        elif "target_modules" not in lora:
            self.remarks.append(
                "LoRA targets every linear layer, where PEFT's default is a few. `lora.target_modules` narrows it."
            )
        return lora or True

    def _trainer(self) -> dict[str, Any]:
        """Take every remaining key that a stage's `trainer` accepts."""
        from burnish.training.config import checked_options

        config_class = self._config_class()
        # The other tool's defaults, where ours differ.
        trainer: dict[str, Any]
        if self.is_axolotl:
            trainer = {"lr_scheduler_type": "cosine", "num_train_epochs": 1, "warmup_steps": 0.03}
        else:
            trainer = {"learning_rate": config_class.learning_rate, "num_train_epochs": 3, "warmup_steps": 0}
        for key, value in list(self.keys.left.items()):
            name = _TRAINER.get(key, key)
            try:
                checked_options({name: value}, config_class)
            except SettingError as error:
                if name in config_class.__dataclass_fields__:
                    self.keys.refuse(key, f"It {error.problem}")
                continue
            if name == "optim" and re.search("bit|paged", value) and not find_spec("bitsandbytes"):
                self.keys.refuse(key, "It needs bitsandbytes, which is not installed. AdamW stands in.")
            else:
                trainer[name] = self.keys.take(key)
        return trainer

    def _local(self, path: Any) -> str | None:
        """Return a path as the recipe must name it, or None if it is not on this machine."""
        for folder in (Path.cwd(), self.file.parent, self.workspace.root):
            candidate = folder / Path(str(path)).expanduser()
            if candidate.exists():
                real = candidate.resolve()
                return self.workspace.relative(real) if real.is_relative_to(self.workspace.root) else str(real)
        return None


def _read(file: Path) -> dict[str, Any]:
    try:
        config = parse_yaml(file.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, YAMLError) as error:
        raise UserError(f"{file} cannot be read as YAML: {' '.join(str(error).split())[:200]}") from error
    if not isinstance(config, dict):
        raise UserError(f"{file} is not a config: it should be a mapping of keys to values.")
    # Axolotl keeps the settings of GRPO under `trl`.
    config |= config.pop("trl", None) or {}
    return {
        str(key): _BOOLEANS.get(value, value) if isinstance(value, str) else value
        for key, value in _without_none(config).items()
    }


def _without_none(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def sources_of(keys: Keys, local: Local) -> list[dict[str, Any]]:
    """Take the config's datasets from `keys`, and return them as the sources of a `prepare` stage."""
    datasets = {}  # by their place in the config
    for key in ("datasets", "test_datasets"):  # Axolotl's
        for index, dataset in enumerate(keys.take(key, default=[])):
            datasets[f"{key}.{index}"] = dataset
    if path := keys.take("dataset_name"):  # TRL's
        train = {"path": path, "name": keys.take("dataset_config"), "split": keys.take("dataset_train_split")}
        datasets["dataset_name"] = train
        if test_split := keys.take("dataset_test_split"):
            datasets["test_datasets"] = train | {"split": test_split}

    sources = []
    for place, dataset in datasets.items():
        dataset_keys = Keys(_without_none(dataset))
        into = {"into": "validation"} if place.startswith("test_datasets") else {}
        sources += [source | into for source in _sources_of_dataset(dataset_keys, local)]
        not_carried = dataset_keys.refused | dict.fromkeys(dataset_keys.left, "A source has no such setting.")
        keys.refused |= {f"{place}.{name}": why for name, why in not_carried.items()}
    return sources


def _sources_of_dataset(dataset: Keys, local: Local) -> list[dict[str, Any]]:
    """Return a source for each file of a local dataset, or the one source of a Hub dataset."""
    path = str(dataset.take("path"))
    mappings = _columns_and_roles(dataset)
    suffixes = (".jsonl", *(f".{name}" for name in _FORMATS))
    if path in _FORMATS or local(path) or path.endswith(suffixes):
        # These two only told Datasets how to read a file.
        dataset.take("ds_type")
        if dataset.left.get("split") == "train":
            dataset.take("split")
        files = dataset.take("data_files", default=path) if path in _FORMATS else path
        if isinstance(files, str):
            files = [files]
        return [{"path": local(file) or file, **mappings} for file in files]
    split, _, row_slice = str(dataset.take("split", default="train")).partition("[")
    hub = {"hub": path, "config": dataset.take("name"), "revision": dataset.take("revision"), "split": split}
    if row_slice:
        dataset.refuse("split", f"All of {split} is read. `limit` takes a seeded sample of it.")
    return [_without_none(hub) | mappings]


def _columns_and_roles(dataset: Keys) -> dict[str, Any]:
    """Return a source's `columns` and `roles`, where the dataset's names differ from burnish's."""
    prompt_style = dataset.take("type", default="chat_template")
    if isinstance(prompt_style, dict):
        dataset.left |= {name: value for name, value in prompt_style.items() if name in _COLUMNS}
    if not str(prompt_style).startswith(("chat_template", "completion")):
        dataset.refuse(
            "type", "The rows' shape is read from their columns, and they are written with the chat template."
        )
    columns = {}
    for key, standard_name in _COLUMNS.items():
        column = dataset.take(key)
        if column not in (None, standard_name):
            columns[standard_name] = column
    roles: dict[str, str] = {}
    for role, speakers in dataset.take("roles", default={}).items():
        roles |= {speaker: role for speaker in speakers if speaker != role}
    return _without_none({"columns": columns or None, "roles": roles or None})


def rewards_of(keys: Keys, local: Local, remarks: list[str]) -> list[Any]:
    """Take the config's rewards from `keys`, and return them as a stage's `rewards`. It may add to `remarks`."""
    model = keys.take("reward_model_name_or_path")
    names = keys.take("reward_funcs", default=[])
    if isinstance(names, str):
        names = [names]
    # A reward that cannot be carried over stays in the list as None, so that the weights line up.
    rewards: list[dict[str, Any] | None] = [{"model": local(model) or model}] if model else []
    for name in names:
        reward = _reward(name, local)
        if reward is None:
            keys.refuse(f"reward_funcs.{name}", "Its file was not found. Add it to `rewards` as file.py:function.")
        rewards.append(reward)

    weights = keys.take("reward_weights", default=[]) + [1] * len(rewards)
    carried = []
    for reward, weight in zip(rewards, weights, strict=False):
        if reward is None:
            continue
        if weight != 1:
            reward["weight"] = weight
        carried.append(reward["name"] if reward.keys() == {"name"} else reward)
    if not carried:
        remarks.append("No reward could be carried over, and exact_match stands in. Replace it.")
        return ["exact_match"]
    return carried


def _reward(name: str, local: Local) -> dict[str, Any] | None:
    """Return the settings for one of TRL's rewards, a reward model or `module.function`. None if it is not found."""
    if name == "get_soft_overlong_punishment":
        return {"name": "length_penalty", "args": {"max_tokens": 1280, "ramp": 256}}
    if name in _REWARDS:
        return {"name": _REWARDS[name]}
    if "/" in name:
        return {"model": local(name) or name}
    module, _, function = name.rpartition(".")
    file = local(f"{module.replace('.', '/')}.py") if module else None
    return {"name": f"{file}:{function}"} if file else None
