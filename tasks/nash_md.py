"""Nash-MD: the model learns to beat a mixture of itself and its reference."""

from typing import TYPE_CHECKING, ClassVar

from burnish.evaluation.comparing import RivalStage
from burnish.kinds.defaults import Defaults

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class NashMd(RivalStage):
    """Train with Nash-MD on the model's rollouts against a rival's, ranked by rewards or by a judge."""

    defaults: ClassVar = Defaults(rate=2e-6)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.nash_md import JudgedNashMdTrainer, NashMdTrainer

        return JudgedNashMdTrainer if self.judge else NashMdTrainer
