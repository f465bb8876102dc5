"""Supervised fine-tuning: learn the assistant's turns of demonstrations."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, field_validator

from burnish.data.labels import count_labels
from burnish.data.tokenization.chat import Supervise
from burnish.kinds.context import Context
from burnish.kinds.defaults import Defaults
from burnish.kinds.training import OfflineStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer

Packing = Literal["bfd", "wrapped"]


class Sft(OfflineStage):
    """Fine-tune on demonstrations or raw text (SFT)."""

    dataset_type: ClassVar = "demonstrations"
    token_format: ClassVar = "demonstrations"
    takes_images: ClassVar = True
    defaults: ClassVar = Defaults(rate=5e-5, warms_up=True, repeats=True)

    supervise: Supervise = Field(
        "assistant",
        description="Which tokens are in the loss: every `assistant` turn, only the `last` one, or `all` tokens up to "
        "the end of the last one.",
    )
    packing: Packing | None = Field(
        None,
        description="Pack examples into rows of `max_length` tokens. `bfd` (or `true`) keeps each example whole, and "
        "`wrapped` joins them end to end and cuts anywhere, which suits raw text.",
    )

    @field_validator("packing", mode="before", json_schema_input_type=Packing | bool | None)
    @classmethod
    def _accept_boolean_packing(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return "bfd" if value else None
        return value

    def layout(self) -> tuple[Supervise, Packing | None]:
        return self.supervise, self.packing

    def data_facts(self, context: Context) -> dict[str, Any]:
        labels = count_labels(self.records(context))
        return {"labels": labels} if labels else {}

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.sft import SftTrainer

        return SftTrainer
