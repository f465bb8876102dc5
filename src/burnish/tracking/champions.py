"""The record of a model's champion and its other versions, which git tracks as champions/NAME.json."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from burnish.errors import UserError
from burnish.system.storage import write_json, write_text
from burnish.tracking.versions import REJECTED, REPLACED, Version

FOLDER = "champions"
# Each version's files are checked out of DVC's cache into a folder here.
CHECKOUTS = "out/.champions"
# The two folders of a version.
WEIGHTS = "model"  # the plain model
ATTACHMENTS = "attachments"  # its card, per-row scores, lineage and adapter


class RecordedVersion(BaseModel):
    """One version in a `ChampionRecord`. `burnish.tracking.versions` explains its tags."""

    model_config = ConfigDict(extra="forbid")

    number: int
    tags: dict[str, str]
    scores: dict[str, dict[str, Any]] = Field(default_factory=dict)  # at its promotion, by split and metric
    files: dict[str, str] = Field(default_factory=dict)  # DVC's hash of each folder


class ChampionRecord(BaseModel):
    """The content of champions/NAME.json: every released version of one model, and which is the champion."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    name: str
    recipe: str
    champion: int | None = None
    # The number of promotions and rollbacks so far. MLflow keeps a copy, which shows whether it is behind or ahead.
    revision: int = 0
    versions: list[RecordedVersion] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_its_champion(self) -> Self:
        if self.champion is not None and self.champion not in self.by_number():
            raise ValueError(f"the champion, {self.champion}, is not among its versions")
        return self

    def by_number(self) -> dict[int, RecordedVersion]:
        """Return the versions by their numbers."""
        return {version.number: version for version in self.versions}

    def folder(self, number: int, part: str) -> str:
        """Return where a version's `WEIGHTS` or `ATTACHMENTS` are checked out, relative to the workspace."""
        return f"{CHECKOUTS}/{self.name}-v{number}/{part}"

    def version(self, number: int | None) -> Version | None:
        """Return the version `number`, or None if there is none. Its `source` is empty if its weights are lost."""
        recorded = self.by_number()
        if number is None or number not in recorded:
            return None
        source = self.folder(number, WEIGHTS) if WEIGHTS in recorded[number].files else ""
        return Version(self.name, number, None, source, dict(recorded[number].tags))

    def hashes(self) -> set[str]:
        """Return DVC's hashes of the folders of all versions."""
        return {md5 for version in self.versions for md5 in version.files.values()}

    def set_champion(self, number: int) -> None:
        """Make version `number` the champion, and count the change in `revision`."""
        self.champion = number
        self.revision += 1

    def roll_back(self, to: int | None) -> None:
        """Reject the champion, and make version `to` the champion. By default that is the one before."""
        if self.champion is None:
            raise UserError(f"{self.name} has no champion, so there is nothing to roll back.")
        known = self.by_number()
        if to is not None and to not in known:
            raise UserError(f"--to {to}: {self.name} has the versions {', '.join(map(str, sorted(known)))}.")
        if to == self.champion:
            raise UserError(f"Version {to} of {self.name} is the champion already.")
        target = known[to] if to is not None else self._previous_champion(known[self.champion])
        known[self.champion].tags[REJECTED] = f"rolled back on {datetime.now(UTC):%Y-%m-%d}"
        target.tags.pop(REJECTED, None)
        self.set_champion(target.number)

    def _previous_champion(self, champion: RecordedVersion) -> RecordedVersion:
        """Return the version that `champion` replaced, or else the newest older one. Rejected versions are skipped."""
        known = self.by_number()
        for number in (int(champion.tags.get(REPLACED, 0)), *range(champion.number - 1, 0, -1)):
            if number in known and REJECTED not in known[number].tags:
                return known[number]
        problem = f"Version {champion.number} of {self.name} has no earlier champion to go back to."
        if rejected := [str(number) for number, version in known.items() if REJECTED in version.tags]:
            problem += f" `--to` brings back a version that was rolled back: {', '.join(rejected)}."
        raise UserError(problem)


def record_path(name: str) -> str:
    """Return the path of the record of the model `name`, relative to the workspace."""
    return f"{FOLDER}/{name}.json"


def read_record(root: Path, name: str) -> ChampionRecord | None:
    """Return the record of the model `name`, or None if there is none. Raise a `UserError` if it is damaged."""
    path = record_path(name)
    try:
        record = ChampionRecord.model_validate_json((root / path).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{path} is damaged ({' '.join([*map(str, fault['loc']), fault['msg']])}). Restore it from git. "
            "After a merge conflict, take one side's file whole."
        ) from error
    if record.name != name:
        raise UserError(f"{path} is the record of {record.name}. Move it back to {record_path(record.name)}.")
    return record


def read_records(root: Path) -> list[ChampionRecord]:
    """Return every record in champions/. A JSON file without a .dvc file beside it is not a record."""
    names = sorted(file.stem for file in (root / FOLDER).glob("*.json") if file.with_suffix(".dvc").exists())
    return [record for name in names if (record := read_record(root, name))]


def write_record(root: Path, record: ChampionRecord) -> None:
    """Write the record, and beside it a .dvc file that tells `dvc push`, `pull` and `gc` about the versions' files."""
    outs = [
        {"path": f"../{record.folder(version.number, part)}", "hash": "md5", "md5": md5}
        for version in record.versions
        for part, md5 in version.files.items()
    ]
    lines = [f"# Generated by burnish from {record_path(record.name)}.", "outs:" if outs else "outs: []"]
    lines += [f"  - {json.dumps(out)}" for out in outs]  # JSON is valid YAML
    write_text(root / FOLDER / f"{record.name}.dvc", "\n".join(lines) + "\n")
    write_json(root / record_path(record.name), record.model_dump())
