"""A process reward model, which scores each reasoning step of a completion."""

from typing import TYPE_CHECKING, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.stage import Product
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Prm(OfflineStage):
    """Train a process reward model on reasoning steps that are labelled right or wrong."""

    dataset_type: ClassVar = "steps"
    token_format: ClassVar = "steps"
    defaults: ClassVar = Defaults(rate=1e-5, warms_up=True)
    starts_from: ClassVar = (Product.model, Product.reward_model)

    def product(self) -> Product:
        return Product.reward_model

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.prm import PrmTrainer

        return PrmTrainer
