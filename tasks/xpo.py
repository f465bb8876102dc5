"""Exploratory preference optimisation: online DPO against the reference's completions, which explores."""

from typing import TYPE_CHECKING, ClassVar

from burnish.evaluation.comparing import RivalStage
from burnish.kinds.defaults import Defaults

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Xpo(RivalStage):
    """Train with XPO on the model's rollouts against its reference's, ranked by rewards or by a judge."""

    defaults: ClassVar = Defaults(rate=2e-6)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.xpo import JudgedXpoTrainer, XpoTrainer

        return JudgedXpoTrainer if self.judge else XpoTrainer
