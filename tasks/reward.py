"""A Bradley-Terry reward model: learn to score each chosen completion above its rejected one."""

from typing import TYPE_CHECKING, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.stage import Product
from burnish.kinds.training import PairStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class RewardModel(PairStage):
    """Train a Bradley-Terry reward model on preference pairs, from a language model or another reward model."""

    token_format: ClassVar = "scored_pairs"
    takes_images: ClassVar = True
    defaults: ClassVar = Defaults(rate=5e-6, warms_up=True)
    starts_from: ClassVar = (Product.model, Product.reward_model)

    def product(self) -> Product:
        return Product.reward_model

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.reward import RewardModelTrainer

        return RewardModelTrainer
