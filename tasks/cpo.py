"""Contrastive preference optimisation, and SimPO: preferences without a reference model."""

from typing import TYPE_CHECKING, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.training import PairStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Cpo(PairStage):
    """Train on preference pairs with CPO or SimPO, which need no reference model."""

    token_format: ClassVar = "pairs"
    defaults: ClassVar = Defaults(rate=2e-6, warms_up=True)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.orpo_cpo import CpoTrainer

        return CpoTrainer
