"""Implicit language Q-learning: offline RL on demonstrations that each have a number in the column `reward`."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from burnish.core.settings import Resources
from burnish.errors import SettingError
from burnish.kinds.defaults import Defaults
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.models.source import ModelSource
    from burnish.training.memory.workload import RowLengths, Workload
    from burnish.training.trainer import BaseTrainer


class Ilql(OfflineStage):
    """Train with ILQL on completions that each have a reward."""

    dataset_type: ClassVar = "demonstrations"
    token_format: ClassVar = "rewarded"
    defaults: ClassVar = Defaults(rate=5e-5, warms_up=True, repeats=True)

    @model_validator(mode="after")
    def _check_keeps_last(self) -> Self:
        if self.validation and (self.validation.keep == "best" or self.validation.patience):
            raise ValueError("ILQL's losses at two steps cannot be compared, so it needs `validation: {keep: last}`")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.ilql import IlqlTrainer

        return IlqlTrainer

    def can_monitor(self) -> bool:
        return False  # its loss moves with its heads, so that of two steps cannot be compared

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        work = super().workload(source, rows)
        # Two Q heads as large as the embeddings, each in float32 with a gradient, two moments and a target.
        return work.trained_with(head_bytes=2 * 5 * 4 * work.model.embeddings)

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.strategy != "ddp":
            raise SettingError(("resources", "strategy"), "must be ddp for ilql, whose heads are not sharded.")
        return super().check_resources(resources, device_type)
