"""Kahneman-Tversky optimisation: learn from completions marked good or bad, which need not come in pairs."""

from typing import TYPE_CHECKING, Any, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.data.tokenization.dataset import EncodedSplit
    from burnish.training.trainer import BaseTrainer


class Kto(OfflineStage):
    """Train with KTO on completions that are labelled good or bad."""

    dataset_type: ClassVar = "unpaired"
    token_format: ClassVar = "unpaired"
    takes_images: ClassVar = True
    defaults: ClassVar = Defaults(rate=2e-6, warms_up=True)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.kto import KtoTrainer

        return KtoTrainer

    def trainer_arguments(self, encoded: "EncodedSplit") -> dict[str, Any]:
        return {"rows_digest": encoded.digest}
