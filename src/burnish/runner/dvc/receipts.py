"""Keep every receipt.json leading to the champion, whichever stage or command has changed it."""

from collections.abc import Iterator
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from burnish.kinds.stage import RECEIPT
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.repo import lock_files, read_lock
from burnish.system.storage import read_json, write_json, write_text
from burnish.tracking.champions import ChampionRecord, read_record, read_records


def receipts(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each receipt of a `promote` stage, with its file."""
    for file in sorted(root.glob(f"out/[!.]*/*/{RECEIPT}")):
        if (receipt := read_receipt(file)) is not None:
            yield file, receipt


def read_receipt(file: Path) -> dict[str, Any] | None:
    """Return None if it is missing, edited beyond use, or from a plugin's kind. DVC sees to the first two."""
    try:
        receipt = read_json(file)
    except (FileNotFoundError, ValueError):
        return None
    return receipt if isinstance(receipt, dict) and {"name", "version", "path"} <= receipt.keys() else None


def _champion_fields(record: ChampionRecord) -> dict[str, Any]:
    champion = record.version(record.champion)
    return {"version": record.champion, "model": champion and champion.model, "path": champion and champion.source}


def names_the_champion(root: Path, file: Path) -> bool:
    """Return False if the receipt's version is not the one that the record has as the champion."""
    receipt = read_receipt(file)
    record = receipt and read_record(root, receipt["name"])
    return not (receipt and record) or receipt["version"] == record.champion


def point_receipts(root: Path, overrule: str | None = None) -> list[Path]:
    """Write the champion into each receipt that names another, and return those. Their stages are then stale.

    A receipt with a version that the record lacks shows that the record is out of date. It stays as it is, unless
    `overrule` is the record's name.
    """
    records, changed = {record.name: record for record in read_records(root)}, []
    for file, receipt in receipts(root):
        if (record := records.get(receipt["name"])) is None:
            continue
        is_known = receipt["version"] in (None, *record.by_number()) or record.name == overrule
        if is_known and (pointed := receipt | _champion_fields(record)) != receipt:
            write_json(file, pointed)
            DvcCache(root).add(str(file))  # or it would pass for an edit of the user's
            changed.append(file)
    return changed


def lock_receipts(root: Path, files: list[Path]) -> None:
    """Record changed receipts in dvc.lock, or `dvc checkout` would bring back the champion before.

    Their stages lose their recorded inputs, and so stay stale. No stage may be running.
    """
    hashes = {file.relative_to(root).as_posix(): DvcCache(root).hash_of(file) for file in files}
    for lock in lock_files(root):
        stages = read_lock(lock)
        found = [(entry, out) for entry in stages.values() for out in entry["outs"] if out["path"] in hashes]
        for entry, out in found:
            out.update(md5=hashes[out["path"]], size=(root / out["path"]).stat().st_size)
            entry.pop("deps", None)
        if found:
            YAML().dump({"schema": "2.0", "stages": stages}, text := StringIO())
            write_text(lock, text.getvalue())
