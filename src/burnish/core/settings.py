"""The base of everything that a recipe can set."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator


class Settings(BaseModel):
    """Frozen, and strict about keys, so that a typo is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class Shorthand(Settings):
    """Settings for which a recipe may write the value of one field alone."""

    bare_field: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _from_bare_value(cls, value: Any) -> Any:
        return {cls.bare_field: value} if isinstance(value, str) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        described = handler(schema)
        handler.resolve_ref_schema(described)["type"] = ["object", "string"]
        return described


Precision = Literal["auto", "bfloat16", "float32"]
SaveDtype = Literal["auto", "bfloat16", "float32"]


class Resources(Settings):
    """How a stage uses the machine. None of it is part of the stage's identity."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Precision = "auto"  # of the arithmetic. By default bfloat16 on a GPU that has it, else float32.
    devices: PositiveInt = 1  # of each node
    strategy: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    context_parallel: PositiveInt = 1  # how many ranks share the tokens of each pass
    launcher: Literal["local", "ray"] = "local"
    nodes: PositiveInt = 1
    storage: str | None = Field(None, min_length=1)  # a folder or URL, for nodes that do not see the workspace
    micro_batch: PositiveInt | None = None
    gradient_checkpointing: bool | None = None
    activation_offloading: bool = False
    shared_prefix: bool = True
    checkpoint_minutes: PositiveFloat = 10  # counts only if it is set. Otherwise the cost of a save decides.
    checkpoint_steps: PositiveInt | None = None
    keep_checkpoints: NonNegativeInt = 0
    reward_timeout: PositiveFloat = 300
    liger: bool = False
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    sampler_devices: NonNegativeInt = 0
    sampler_memory: float | None = Field(None, gt=0, le=1)
    sampler_timeout: PositiveFloat = 300
    tensor_parallel: PositiveInt = 1  # over how many devices vLLM splits a model that is not being trained

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    def chosen_precision(self) -> list[str]:
        """Return the precision as part of a cache's key. `auto` adds nothing, so older caches stay valid."""
        return [] if self.precision == "auto" else [self.precision]

    def samples_with_vllm(self, device_type: str) -> bool:
        if self.sampler != "auto":
            return self.sampler == "vllm"
        return bool(self.sampler_devices or (device_type == "cuda" and find_spec("vllm")))


class Validation(Settings):
    """How a stage measures itself on the validation split while it trains."""

    every: PositiveInt | None = None  # steps. By default, a tenth of them.
    patience: PositiveInt | None = None  # stop after this many validations without a gain
    keep: Literal["best", "last"] = "best"
    limit: PositiveInt | None = None
    data: str | None = Field(None, min_length=1)  # by default, the stage's own


def flatten(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Nested mappings as one, with joined keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[str(key)] = value
    return flat
