"""Read the rows of Parquet files, of folders that `datasets` saved, and of datasets on the Hub."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.data.readers.cells import RawRow, as_raw_row
from burnish.data.readers.text import BadFile, seekable
from burnish.data.sources import Source
from burnish.errors import suggest

_TOOL_KEYS = (
    "tools",
    "functions",
    "tool_calls",
    "function_call",
    "function_response",
    "functionCall",
    "functionResponse",
    "toolConfig",
    "toolUse",
    "toolResult",
)
_MAX_GROUP_BYTES = 250_000_000
_MAX_EXPANSION = 100  # text compresses 3 to 10 times


def parquet_rows(path: Path) -> Iterator[RawRow]:
    """Yield the rows of a Parquet file, numbered by position."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(seekable(path), buffer_size=1 << 20, pre_buffer=False) as file:
        yield from _raw_rows(_decode_parquet(file), file.schema_arrow)


def _decode_parquet(file: Any) -> Iterator[dict[str, Any]]:
    # Every group is checked before any is decoded, so that a refusal comes at once.
    batch_sizes = [_batch_size(file.metadata.row_group(group)) for group in range(file.num_row_groups)]
    for group, batch_size in enumerate(batch_sizes):
        for batch in file.iter_batches(batch_size, [group], use_threads=False):
            yield from batch.to_pylist()


def _batch_size(group: Any) -> int:
    """Return how many rows of a Parquet row group to decode at once, or refuse a group that may not fit in memory.

    Only the group's size is recorded. One cell may take all of it, and a dictionary may repeat that in every row.
    """
    columns = [group.column(index) for index in range(group.num_columns)]
    stored = sum(column.total_compressed_size for column in columns)
    size = max(1, sum(column.total_uncompressed_size + 8 * column.num_values for column in columns))
    is_highly_compressed = size > _MAX_EXPANSION * stored
    if is_highly_compressed and size > _MAX_GROUP_BYTES:
        raise BadFile(
            f"a row group of {stored:,} bytes expands to {size:,}. One that expands more than {_MAX_EXPANSION} times "
            f"is limited to {_MAX_GROUP_BYTES:,} bytes. Save the file with a smaller `row_group_size`."
        )
    fewest_rows = 1 if is_highly_compressed else 64
    return min(1024, max(fewest_rows, _MAX_GROUP_BYTES // size))


def is_saved_dataset(folder: Path) -> bool:
    """Return whether a folder was written by `save_to_disk` of the `datasets` library."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def saved_dataset_rows(folder: Path, source: Source) -> Iterator[RawRow]:
    """Yield the rows of one split of a folder that `datasets` saved."""
    import datasets

    dataset = datasets.load_from_disk(str(folder))
    if isinstance(dataset, dict):
        dataset = dataset[_chosen_split(list(dataset), source)]
    elif source.split is not None:
        raise BadFile(f"the folder holds one split, so `split: {source.split}` picks nothing. Remove it.")
    yield from _raw_rows(_decode_dataset(dataset), dataset.data.schema)


def hub_rows(source: Source, commit: str | None) -> Iterator[RawRow]:
    """Yield the rows of one split of a Hub dataset, at `commit` or else at the source's `revision`."""
    import datasets
    from datasets.exceptions import DatasetsError

    # Only Datasets can read "train[:10%]" or "train+test".
    sliced = source.split if set(source.split or "") & set("[+") else None
    try:
        splits = datasets.load_dataset(
            source.hub, source.config, data_files=source.data_files, split=sliced, revision=commit or source.revision
        )
    except (DatasetsError, OSError, ValueError, RuntimeError) as error:
        raise BadFile(
            f"the dataset cannot be loaded ({error}). Check its id, `config` and `revision`, the network "
            "and, for a private or gated one, `hf auth login`."
        ) from error
    dataset = splits if sliced else splits[_chosen_split(list(splits), source)]
    yield from _raw_rows(_decode_dataset(dataset), dataset.data.schema)


def _chosen_split(names: list[str], source: Source) -> str:
    """Return the split to read: the one that `split` names, else the one that `into` names, else train."""
    wanted = source.split or source.into or "train"
    if wanted in names:
        return wanted
    if source.split is not None:
        raise BadFile(f"there is no split `{wanted}`.{suggest(wanted, names)}")
    if len(names) == 1 and source.into is not None:
        return names[0]
    raise BadFile(f"there is no split `{wanted}`. Pick one of {', '.join(names)} with `split:`.")


def _decode_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    if "bytes: binary" in str(dataset.data.schema.types):
        # Datasets would decode the images, and fail on the first broken one.
        for table in dataset.with_format("arrow").iter(batch_size=64):
            yield from table.to_pylist()
        return
    for batch in dataset.with_format(None).iter(batch_size=1024):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _raw_rows(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[RawRow]:
    types = " ".join(f"{field.name} {field.type}" for field in schema)
    has_tools = any(word in types for word in (*_TOOL_KEYS, "input:"))
    for number, row in enumerate(rows, start=1):
        yield as_raw_row(number, _drop_tool_nulls(row, in_tool=False) if has_tools else row)


def _drop_tool_nulls(value: Any, *, in_tool: bool) -> Any:
    """Remove the nulls inside tools and tool calls.

    Arrow gives a column one schema, so each tool's arguments get the keys of all the other tools, as nulls.
    """
    if isinstance(value, list):
        return [_drop_tool_nulls(item, in_tool=in_tool) for item in value]
    if isinstance(value, dict):
        in_tool = in_tool or value.get("type") == "tool_use"  # Anthropic's call, with its arguments under `input`
        return {
            key: _drop_tool_nulls(item, in_tool=in_tool or key in _TOOL_KEYS)
            for key, item in value.items()
            if item is not None or not in_tool
        }
    return value
