"""Implicit language Q-learning: offline RL on demonstrations that each have a number in the column `reward`."""

from typing import TYPE_CHECKING, ClassVar

from burnish.core.settings import Resources
from burnish.errors import SettingError
from burnish.kinds.defaults import Defaults
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Ilql(OfflineStage):
    """Train with ILQL on completions that each have a reward."""

    dataset_type: ClassVar = "demonstrations"
    token_format: ClassVar = "rewarded"
    defaults: ClassVar = Defaults(rate=5e-5, warms_up=True, repeats=True)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.ilql import IlqlTrainer

        return IlqlTrainer

    def can_monitor(self) -> bool:
        return False  # its loss moves with its heads, so that of two steps cannot be compared

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.strategy != "ddp":
            raise SettingError(("resources", "strategy"), "must be ddp for ilql, whose heads are not sharded.")
        return super().check_resources(resources, device_type)
