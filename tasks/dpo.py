"""Direct preference optimisation, with any of TRL's losses. The reference is the stage's input model."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from burnish.kinds.defaults import Defaults
from burnish.kinds.training import PairStage

if TYPE_CHECKING:
    from burnish.data.tokenization.dataset import EncodedSplit
    from burnish.training.trainer import BaseTrainer


class Dpo(PairStage):
    """Train on preference pairs with direct preference optimisation (DPO)."""

    token_format: ClassVar = "pairs"
    takes_images: ClassVar = True
    defaults: ClassVar = Defaults(rate=2e-6, warms_up=True)

    @model_validator(mode="after")
    def _check_losses_are_comparable(self) -> Self:
        compares_steps = self.validation and (self.validation.keep == "best" or self.validation.patience)
        if compares_steps and self.trainer.get("sync_ref_model"):
            raise ValueError(
                "against a synced reference the losses of steps cannot be compared; use `validation: {keep: last}`"
            )
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.dpo import DpoTrainer, LiveDpoTrainer

        return LiveDpoTrainer if self.trainer.get("sync_ref_model") else DpoTrainer

    def can_monitor(self) -> bool:
        return not self.trainer.get("sync_ref_model")

    def trainer_arguments(self, encoded: "EncodedSplit") -> dict[str, Any]:
        return {} if self.trainer.get("sync_ref_model") else {"rows_digest": encoded.digest}
