"""Direct preference optimisation, with any of TRL's losses. The reference is the stage's input model."""

from typing import TYPE_CHECKING, Any, ClassVar

from burnish.kinds.training import PairStage

if TYPE_CHECKING:
    from burnish.data.encoding import Encoded
    from burnish.training.adapter import Adapter


class Dpo(PairStage):
    form: ClassVar = "pairs"

    def method(self) -> "type[Adapter]":
        from burnish.training.dpo import DpoTrainer

        return DpoTrainer

    def trainer_arguments(self, encoded: "Encoded") -> dict[str, Any]:
        return {"rows_digest": encoded.digest}
