"""Online DPO: the model completes each prompt twice, and rewards or a judge choose between the two rollouts."""

from typing import TYPE_CHECKING, ClassVar

from burnish.evaluation.comparing import ComparingStage
from burnish.kinds.defaults import Defaults

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class OnlineDpo(ComparingStage):
    """Train with DPO on pairs of the model's own rollouts, ranked by rewards or by a judge."""

    defaults: ClassVar = Defaults(rate=2e-6)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.online_dpo import JudgedDpoTrainer, OnlineDpoTrainer

        return JudgedDpoTrainer if self.judge else OnlineDpoTrainer
