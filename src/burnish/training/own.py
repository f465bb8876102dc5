"""The base of trainers that have no class of TRL's behind them."""

from abc import abstractmethod
from collections import defaultdict
from statistics import fmean
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel

from burnish.training.adapter import Adapter


class OwnTrainer(Adapter):
    """A subclass gives `config_class`, `collate` and `compute_loss`, which is a mean over the batch's units."""

    def __init__(self, model: PreTrainedModel, peft_config: LoraConfig | None, **arguments: Any) -> None:
        adapted = model if peft_config is None else get_peft_model(model, peft_config)
        super().__init__(model=adapted, data_collator=self.collate, **arguments)
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}

    @classmethod
    def own_fields(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": batch_size}

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> Any: ...

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs |= {name: fmean(values) for name, values in self._metrics["train"].items() if values}
        super().log(logs, start_time)
        self._metrics["train"].clear()
