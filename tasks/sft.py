"""Supervised fine-tuning: learn the assistant's turns of demonstrations."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import field_validator

from burnish.data.tokenization.chat import Supervise
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer

Packing = Literal["bfd", "wrapped"]


class Sft(OfflineStage):
    dataset_type: ClassVar = "demonstrations"
    token_format: ClassVar = "demonstrations"

    supervise: Supervise = "assistant"
    packing: Packing | None = None

    @field_validator("packing", mode="before", json_schema_input_type=Packing | bool | None)
    @classmethod
    def _switch_packing(cls, value: Any) -> Any:
        return ("bfd" if value else None) if isinstance(value, bool) else value

    def layout(self) -> tuple[Supervise, Packing | None]:
        return self.supervise, self.packing

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.sft import SftTrainer

        return SftTrainer
