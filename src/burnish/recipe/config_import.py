"""Turn a config of Axolotl, TRL or LLaMA-Factory into a recipe, and account for each of its keys."""

import re
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from burnish.data.tokenization.chat import named_templates
from burnish.errors import SettingError, UserError
from burnish.kinds.registry import load_kind
from burnish.recipe import llama_factory
from burnish.recipe.config_datasets import sources_of
from burnish.recipe.config_keys import Keys, Local, without_none
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace

KINDS = ("sft", "dpo", "kto", "orpo", "cpo", "grpo", "reward", "prm")
# Axolotl's methods that are another with certain settings.
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "ipo": ("dpo", {"loss_type": "ipo"}),
    "simpo": ("cpo", {"loss_type": "simpo"}),
    "gdpo": ("grpo", {"multi_objective_aggregation": "normalize_then_sum"}),
}
# Other trainers' names for the chat templates that TRL ships.
_TEMPLATES = {
    "qwen_25": "qwen2_5",
    "qwen": "qwen2_5",
    "qwen2_vl": "qwen2_5_vl",
    "phi_3": "phi3",
    "phi_35": "phi3_5",
    "mistral_v1": "mistral",
    "deepseek_v3": "deepseekv3",
    "deepseek3": "deepseekv3",
    "gpt_oss": "gptoss",
}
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
_REWARDS = {
    "accuracy_reward": "math_match",
    "reasoning_accuracy_reward": "math_match",
    "think_format_reward": "think_format",
    "accuracy": "math_match",  # these two are Open-R1's
    "format": "think_format",
}
# Both tools read YAML 1.1, in which these words are booleans.
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


class ConfigImport:
    """The recipe made from one config file, with remarks on it and the keys that were not carried over."""

    def __init__(self, file: Path, workspace: Workspace, kind: str | None = None, target: Path | None = None) -> None:
        """Import `file`. `target` is where the recipe will be written, by default in `params/`."""
        self.file = file
        self.workspace = workspace
        # A chat template that the config spells out goes into a file beside the recipe.
        self.template_file = (target or workspace.root / "params" / file.name).absolute().with_suffix(".jinja")
        self.template_text: str | None = None
        self.keys = Keys(_read(file))
        self.is_axolotl = "base_model" in self.keys.left
        self.is_llama_factory = llama_factory.is_llama_factory(self.keys)
        self.kind = kind or self._kind()
        self.remarks: list[str] = []
        sources = llama_factory.take_sources(self.keys, file, self._local) if self.is_llama_factory else []
        if self.is_llama_factory:
            llama_factory.rename_keys(self.keys)
        self.recipe = self._top_level()
        data = self._prepare_stage(sources or sources_of(self.keys, self._local))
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

    def _kind(self) -> str:
        if self.is_axolotl:
            return self._axolotl_kind()
        return llama_factory.take_kind(self.keys, self.file) if self.is_llama_factory else self._trl_kind()

    def _axolotl_kind(self) -> str:
        keys = self.keys
        default = "prm" if keys.take("process_reward_model") else "reward" if keys.take("reward_model") else "sft"
        if default != "sft":
            keys.take("num_labels")  # it follows from the kind
        method = keys.take("rl", default=default)
        if method in _VARIANTS:
            method, settings = _VARIANTS[method]
            keys.left = settings | keys.left
        if method not in KINDS:
            known = ", ".join([*KINDS, *_VARIANTS])
            raise UserError(f"{self.file}: `rl: {method}` cannot be imported. These can: {known}.")
        return method

    def _trl_kind(self) -> str:
        """Infer the method from the config's keys or else its names, since a TRL config does not state it."""
        left = self.keys.left
        clues = [[kind for kind, keys in _TELLTALE_KEYS.items() if any(key in left for key in keys)]]
        for name in (self.file.stem, self.file.absolute().parent.name, left.get("output_dir", "")):
            clues.append([kind for kind in KINDS if kind in re.split(r"[^a-z]+", name.lower())])
        # Of the methods without a telltale key, DPO is by far the commonest with a `beta`.
        clues.append(["dpo"] if "beta" in left else ["sft"] if "max_seq_length" in left else [])
        kind = next((kinds[0] for kinds in clues if len(kinds) == 1), None)
        if kind is None:
            raise UserError(
                f"{self.file} does not show which method it is for. Say it with --kind: {', '.join(KINDS)}."
            )
        return kind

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
            "system": keys.take("default_system_message", "system_prompt"),
            "chat_template": self._chat_template(str(self.workspace.root / folder) if folder else model, revision),
            "template_args": keys.take("chat_template_kwargs"),
            "stop_tokens": self._stop_tokens(model),
            "seed": keys.take("seed"),
            "trust_remote_code": keys.take("trust_remote_code"),
        }
        return without_none(settings)

    def _chat_template(self, model: str, revision: str | None) -> str | None:
        """Return the recipe's `chat_template`, or None to keep the model's own."""
        template = self.keys.take("chat_template", "chat_template_path", default="tokenizer_default")
        template = str(self.keys.take("chat_template_jinja", default=template))
        if "{%" in template or "{{" in template:
            self.template_text = template
            return self.workspace.relative(self.template_file)
        if (name := _TEMPLATES.get(template, template)) in named_templates():
            return name
        if template.endswith(".jinja") and self._local(template):
            return self._local(template)
        if not template.startswith("tokenizer_default"):
            self.keys.refuse(
                "chat_template", f"burnish ships no template called {template}, so the model's own is used."
            )
        return None if self._has_template(model, revision) else "chatml"

    def _stop_tokens(self, model: str) -> list[str] | None:
        special = Keys(self.keys.take("special_tokens", default={}))
        ends = [special.take("eos_token"), self.keys.take("eos_token"), *self.keys.take("eot_tokens", default=[])]
        self.keys.refuse_rest_of(
            "special_tokens", special, "The tokenizer's own is used, and padding is never computed."
        )
        if "<|end|>" in ends and "gpt-oss" in model:
            self.keys.refuse("eot_tokens", "<|end|> also closes gpt-oss's reasoning, so it must not end a completion.")
            ends.remove("<|end|>")
        return list(dict.fromkeys(filter(None, ends))) or None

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

    def _prepare_stage(self, sources: list[dict[str, Any]]) -> dict[str, Any]:
        if not sources:
            raise UserError(f"{self.file} names no dataset.")
        key = "test_split_size" if "test_split_size" in self.keys.left else "val_set_size"
        share = self.keys.take(key, default=0)
        if share >= 1:
            self.keys.refuse(key, "It is a count, and `validation` is a share: 0.05 stands in.")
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
        return without_none(stage)

    def _generation(self) -> dict[str, Any]:
        given = without_none({setting: self.keys.take(key) for key, setting in _GENERATION.items()})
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
        return without_none({"every": every, "patience": patience, "keep": "best" if keeps_best else "last"})

    def _batch_size(self) -> int:
        keys = self.keys
        per_device = keys.take("micro_batch_size", "per_device_train_batch_size", default=1 if self.is_axolotl else 8)
        accumulated = keys.take("gradient_accumulation_steps", default=1)
        rows = keys.take("batch_size", default=per_device * accumulated)  # Axolotl's other way to say it
        accumulated = max(1, rows // per_device)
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
        if self.keys.take("mask_history"):
            self.keys.take("assistant_only_loss")
            return "last"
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
        lora = defaults | without_none({setting: keys.take(*names) for setting, names in _LORA.items()})
        targets = lora.get("target_modules")
        if keys.take("lora_target_linear") or targets in (["all-linear"], "all-linear"):
            # A pattern cannot be joined with all-linear, and that covers a list's projections.
            others = (
                [name for name in targets if not name.endswith(("proj", "all-linear"))]
                if isinstance(targets, list)
                else []
            )
            lora["target_modules"] = ["all-linear", *others] if others else None
        elif targets is None:
            self.remarks.append(
                "LoRA targets every linear layer, where PEFT's default is a few. `lora.target_modules` narrows it."
            )
        lora = without_none(lora)
        return lora or True

    def _trainer(self) -> dict[str, Any]:
        """Take every remaining key that a stage's `trainer` accepts."""
        from burnish.training.config import checked_options, require_optimizer

        config_class = self._config_class()
        # The other tool's defaults, where ours differ.
        trainer: dict[str, Any]
        if self.is_axolotl:
            trainer = {"lr_scheduler_type": "cosine", "num_train_epochs": 1, "warmup_steps": 0.03}
        else:
            trainer = {"learning_rate": config_class.learning_rate, "num_train_epochs": 3, "warmup_steps": 0}
        synced = {"sync_ref_model": True} if self.keys.left.get("sync_ref_model") and self.kind != "sft" else {}
        for key, value in list(self.keys.left.items()):
            name = _TRAINER.get(key, key)
            if name not in config_class.__dataclass_fields__:
                continue
            if name == "tf32":
                self.keys.refuse(key, "It depends on the GPU. On Ampere or later, add `trainer: {tf32: true}`.")
                continue
            try:
                checked_options({name: value} | synced, config_class)
                if name == "optim":
                    require_optimizer(value)
            except SettingError as error:
                self.keys.refuse(key, f"It {error.problem}" + (" AdamW stands in." if name == "optim" else ""))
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
        for key, value in without_none(config).items()
    }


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
