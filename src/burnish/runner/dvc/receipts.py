"""Keep every receipt.json pointing at the current champion.

A receipt is the output of a `promote` stage, and tells later stages the champion's version and path. The champion can
change without that stage running: by a rollback, by another stage's promotion or by `git pull`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.kinds.stage import RECEIPT
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.repo import lock_files, read_lock, write_lock
from burnish.system.storage import read_json, write_json
from burnish.tracking.champions import ChampionRecord, read_record, read_records


def receipts(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each receipt of a `promote` stage, with its file."""
    for file in sorted(root.glob(f"out/[!.]*/*/{RECEIPT}")):
        if (receipt := read_receipt(file)) is not None:
            yield file, receipt


def read_receipt(file: Path) -> dict[str, Any] | None:
    """Return a receipt's content, or None if the file is missing, damaged, or in a plugin's own format.

    DVC notices a missing or damaged output by itself.
    """
    try:
        receipt = read_json(file)
    except (FileNotFoundError, ValueError):
        return None
    if isinstance(receipt, dict) and {"name", "version", "path"} <= receipt.keys():
        return receipt
    return None


def _champion_fields(record: ChampionRecord) -> dict[str, Any]:
    """Return the fields of a receipt that describe the champion."""
    champion = record.version(record.champion)
    return {
        "version": record.champion,
        "model": champion.model if champion else None,
        "path": champion.source if champion else None,
    }


def names_the_champion(root: Path, file: Path) -> bool:
    """Return whether the receipt in `file` names the record's champion. Without a receipt or a record, return True."""
    receipt = read_receipt(file)
    if receipt is None:
        return True
    record = read_record(root, receipt["name"])
    return record is None or receipt["version"] == record.champion


def point_receipts(root: Path, overrule: str | None = None) -> list[Path]:
    """Write the champion into each receipt that names another version, and return the changed files.

    Their stages are then stale. If a receipt names a version that the record lacks, it is the record that is out of
    date. Such a receipt is left alone, unless `overrule` is the record's name.
    """
    records = {record.name: record for record in read_records(root)}
    changed = []
    for file, receipt in receipts(root):
        record = records.get(receipt["name"])
        if record is None:
            continue
        is_known = receipt["version"] in (None, *record.by_number())
        if not is_known and record.name != overrule:
            continue
        updated = receipt | _champion_fields(record)
        if updated["version"] != receipt["version"]:
            updated["summary"] = f"The champion of {record.name} has changed since this verdict."
        if updated != receipt:
            write_json(file, updated)
            DvcCache(root).add(str(file))  # an output that is not in the cache counts as an edit by the user
            changed.append(file)
    return changed


def lock_receipts(root: Path, files: list[Path]) -> list[Path]:
    """Record changed receipts in dvc.lock, and return the lock files that changed.

    Otherwise `dvc checkout` would bring back the previous champion. The jobs' dependencies are removed from dvc.lock,
    so that the jobs stay stale. No job may be running.
    """
    rewritten = []
    hashes = {file.relative_to(root).as_posix(): DvcCache(root).hash_of(file) for file in files}
    for lock in lock_files(root):
        entries = read_lock(lock)
        changed = [(entry, out) for entry in entries.values() for out in entry["outs"] if out["path"] in hashes]
        for entry, out in changed:
            out.update(md5=hashes[out["path"]], size=(root / out["path"]).stat().st_size)
            entry.pop("deps", None)
        if changed:
            write_lock(lock, entries)
            rewritten.append(lock)
    return rewritten
