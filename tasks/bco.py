"""Binary classifier optimisation: the log-ratio to the reference learns to tell good completions from bad ones."""

from typing import TYPE_CHECKING, Any, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.data.tokenization.dataset import EncodedSplit
    from burnish.training.trainer import BaseTrainer


class Bco(OfflineStage):
    """Train with binary classifier optimisation (BCO) on completions that are labelled good or bad."""

    dataset_type: ClassVar = "unpaired"
    token_format: ClassVar = "unpaired"
    defaults: ClassVar = Defaults(rate=2e-6, warms_up=True, also=("baseline_decay",))

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.bco import BcoTrainer

        return BcoTrainer

    def trainer_arguments(self, encoded: "EncodedSplit") -> dict[str, Any]:
        return {"rows_digest": encoded.digest}
