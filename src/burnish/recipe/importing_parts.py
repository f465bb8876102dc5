"""The datasets and rewards of an Axolotl or a TRL config."""

from collections.abc import Callable
from typing import Any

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
