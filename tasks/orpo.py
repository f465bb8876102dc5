"""Odds-ratio preference optimisation: SFT and preferences in one loss, without a reference model."""

from typing import TYPE_CHECKING, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.training import PairStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Orpo(PairStage):
    """Train on preference pairs with ORPO, which does SFT in the same loss and needs no reference model."""

    token_format: ClassVar = "pairs"
    defaults: ClassVar = Defaults(rate=1e-5, warms_up=True)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.orpo_cpo import OrpoTrainer

        return OrpoTrainer
