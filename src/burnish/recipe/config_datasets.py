"""Turn the datasets of an Axolotl, TRL or alignment-handbook config into the sources of a `prepare` stage."""

import re
from collections.abc import Iterator
from typing import Any

from burnish.data.readers.expressions import as_variable
from burnish.data.readers.masks import DETAIL_KEYS
from burnish.data.readers.messages import REASONING_KEYS, SPEAKER_KEYS
from burnish.recipe.config_keys import Keys, Local, without_none

# A config's name for a column comes first, and the recipe's second.
_COLUMNS = {
    **{
        f"field_{name}": name
        for name in ("messages", "prompt", "chosen", "rejected", "completion", "label", "system", "tools", "input")
    },
    "field_instruction": "prompt",
    "field_output": "completion",
    "field": "text",
    "text_column": "text",
}
# The settings that name a key of a message, each with the names that burnish reads anyway.
_MESSAGE_KEYS = {
    "message_field_role": SPEAKER_KEYS,
    "message_field_content": ("content", "value", "text"),
    "message_field_training": ("train", "training", "weight", "loss"),
    "message_field_training_detail": DETAIL_KEYS,
    "field_thinking": REASONING_KEYS,
    "template_thinking_key": REASONING_KEYS,
}
# Axolotl's types whose rows are written as burnish writes them.
_SAME_TYPES = ("chat_template", "completion", "pretrain", "bradley_terry.chat_template", "stepwise_supervised")
# The file loaders of Datasets, which a config may give as a dataset's `path`.
_FORMATS = ("json", "csv", "parquet", "arrow", "text")
_FIRST_ROWS = re.compile(r"train\[0?:(\d+)(%?)\]")


def sources_of(keys: Keys, local: Local) -> list[dict[str, Any]]:
    """Take the config's datasets from `keys`, and return them as the sources of a `prepare` stage."""
    sources = []
    for place, dataset in _datasets(keys):
        dataset_keys = Keys(without_none(dataset))
        into = {"into": "validation"} if place.startswith("test_datasets") else {}
        sources += [source | into for source in _sources_of_dataset(dataset_keys, local)]
        if "columns" in dataset:
            dataset_keys.refuse("columns", "burnish picks the columns itself. `burnish inspect` shows which.")
        keys.refuse_rest_of(place, dataset_keys, "A source has no such setting.")
    return sources


def _datasets(keys: Keys) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each dataset in Axolotl's form, after its place in the config."""
    for key in ("datasets", "pretraining_dataset", "test_datasets"):
        listed = keys.take(key, default=[])
        for index, dataset in enumerate([{"path": listed}] if isinstance(listed, str) else listed):
            yield f"{key}.{index}", dataset

    columns = {"field_prompt": keys.take("dataset_prompt_column"), "field": keys.take("dataset_text_field")}
    if path := keys.take("dataset_name"):
        train = {"path": path, "name": keys.take("dataset_config"), "split": keys.take("dataset_train_split")} | columns
        yield "dataset_name", train
        if test_split := keys.take("dataset_test_split"):
            yield "test_datasets", train | {"split": test_split}

    if mixture := keys.take("dataset_mixture"):
        mixture_keys = Keys(without_none(mixture))
        for index, dataset in enumerate(mixture_keys.take("datasets", default=[])):
            names = {"id": "path", "config": "name", "weight": "fraction"}
            renamed = {names.get(name, name): value for name, value in dataset.items()}
            yield f"dataset_mixture.datasets.{index}", renamed | columns
        if size := mixture_keys.take("test_split_size"):
            keys.left["test_split_size"] = size
        keys.refuse_rest_of("dataset_mixture", mixture_keys, "The recipe has one `seed` for everything.")

    for path, fraction in keys.take("dataset_mixer", default={}).items():
        for split in keys.left.get("dataset_splits", ["train"]):
            is_test = "test" in split
            dataset = {"path": path, "split": split, "fraction": None if is_test else fraction}
            yield "test_datasets" if is_test else "dataset_mixer", dataset | columns
    keys.take("dataset_splits")


def _sources_of_dataset(dataset: Keys, local: Local) -> list[dict[str, Any]]:
    """Return a source for each file of a local dataset, or the one source of a Hub dataset."""
    path = str(dataset.take("path"))
    settings = _columns_and_roles(dataset)
    if (fraction := dataset.take("fraction", default=1)) < 1:
        settings["fraction"] = fraction
    if fraction == 0:
        dataset.refuse("weight", "It is 0, so the dataset is left out.")
        return []
    if fraction > 1:
        dataset.refuse("weight", "burnish repeats no row. All of the rows are read once.")
    files = dataset.take("data_files")
    if isinstance(files, dict):  # by split
        wanted = dataset.left.get("split", "train").partition("[")[0]
        for other in sorted(files.keys() - {wanted}):
            dataset.refuse(f"data_files.{other}", f"Only the split {wanted} is read.")
        files = files.get(wanted)
        dataset.left["split"] = dataset.left.get("split", "train").replace(wanted, "train", 1)
    files = [files] if isinstance(files, str) else files
    suffixes = (".jsonl", *(f".{name}" for name in _FORMATS))
    if not (path in _FORMATS or local(path) or path.endswith(suffixes)):
        config = dataset.take("name")
        hub = {"hub": path, "config": None if config == "default" else config, "revision": dataset.take("revision")}
        return [without_none(hub | {"data_files": files, "split": dataset.take("split", default="train")}) | settings]

    dataset.take("ds_type")  # it only told Datasets how to read a file
    split = dataset.take("split", default="train")
    if first_rows := _FIRST_ROWS.fullmatch(split):
        count, percent = first_rows.groups()
        settings |= {"fraction": int(count) / 100} if percent else {"limit": int(count)}
        dataset.refuse("split", "As many rows are read, but as a seeded sample and not from the file's start.")
    elif split != "train":
        dataset.refuse("split", "All of the file is read.")
    if files and path not in _FORMATS:
        files = [file if local(file) else f"{path}/{file}" for file in files]
    return [{"path": local(file) or file, **settings} for file in files or [path]]


def _columns_and_roles(dataset: Keys) -> dict[str, Any]:
    """Return a source's `columns` and `roles`, where the dataset's names differ from burnish's."""
    style = dataset.take("type", default="chat_template")
    if isinstance(style, dict):
        dataset.left |= without_none(style)
    elif not str(style).startswith(_SAME_TYPES):
        dataset.refuse(
            "type", "The rows' shape is read from their columns, and they are written with the chat template."
        )
    columns = {}
    for key, standard_name in _COLUMNS.items():
        column = dataset.take(key)
        if column not in (None, standard_name) or (column and standard_name == "input"):
            columns[standard_name] = column
    if str(style).startswith(("completion", "pretrain")):
        columns.setdefault("text", "text")
    if prompt := dataset.take("format", "prompt_format"):
        columns["prompt"] = _as_template(prompt, columns)
        columns.pop("input", None)
    if system := dataset.take("system_prompt"):
        columns.setdefault("system", f"{{{{ {system!r} }}}}")

    dataset.left |= {
        f"message_field_{key}": name for key, name in dataset.take("message_property_mappings", default={}).items()
    }
    for key, read_anyway in _MESSAGE_KEYS.items():
        if dataset.take(key) not in (None, *read_anyway):
            dataset.refuse(key, f"burnish reads only {', '.join(read_anyway)} there. Rename that key in the data.")
    roles: dict[str, str] = {}
    for role, speakers in dataset.take("roles", default={}).items():
        roles |= {speaker: role for speaker in speakers if speaker != role}
    return without_none({"columns": columns or None, "roles": roles or None})


def _as_template(text: str, columns: dict[str, str]) -> str:
    """Turn a format such as "Q: {instruction}" into a template over the columns that its fields stand for."""

    def variable(match: re.Match[str]) -> str:
        return as_variable(columns.get({"instruction": "prompt"}.get(match[1], match[1]), match[1]))

    return re.sub(r"\{(\w+)\}", variable, text)
