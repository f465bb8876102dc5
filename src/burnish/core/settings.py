"""The base class of all recipe settings, and the settings that many kinds of stage share."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)


class Settings(BaseModel):
    """The base class of a recipe's settings. They are frozen, and an unknown key is an error, so typos are caught."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class Shorthand(Settings):
    """Settings that a recipe may write as a plain string, which then is the value of the field `bare_field`."""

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


# A stage's settings as it really trained with them. Each dotted name has a "value", and its "source" in words.
EffectiveSettings = dict[str, dict[str, Any]]
FROM_RECIPE = "the recipe"
BURNISH_DEFAULT = "burnish's default"
CHOSEN = "chosen by burnish"  # which is followed by the reason

Precision = Literal["auto", "bfloat16", "float32"]
SaveDtype = Literal["auto", "bfloat16", "float32"]


class Resources(Settings):
    """How a stage uses the machine. Changing these settings does not make a finished stage run again."""

    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="The type of device. `auto` takes the first of `cuda`, `mps` and `cpu` that exists."
    )
    precision: Precision = Field(
        default="auto",
        description="The precision of the arithmetic. `auto` is bfloat16 on a GPU that supports it, otherwise float32.",
    )
    devices: PositiveInt = Field(
        default=1,
        description="How many GPUs to use on each node, with one process (a rank) for each. "
        "On a CPU, how many processes share its cores.",
    )
    strategy: Literal["ddp", "fsdp", "deepspeed"] = Field(
        default="ddp",
        description="How the ranks share the model. `ddp` keeps a whole copy on each, `deepspeed` shards the gradients "
        "and the optimiser's state (ZeRO stage 2), and `fsdp` shards the weights too.",
    )
    context_parallel: PositiveInt = Field(
        default=1, description="How many ranks divide the tokens of each forward pass among them, for long sequences."
    )
    launcher: Literal["local", "ray"] = Field(
        default="local", description="Where the ranks start: on this machine (`local`) or on a Ray cluster (`ray`)."
    )
    nodes: PositiveInt = Field(default=1, description="How many machines to use. More than one needs `launcher: ray`.")
    storage: str | None = Field(
        default=None,
        min_length=1,
        description="A folder or URL through which files reach nodes that do not see the workspace. "
        "Leave it unset if all nodes share the workspace's file system.",
    )
    micro_batch: PositiveInt | None = Field(
        default=None,
        description="The most examples (rows, pairs or completions) in one forward pass. If unset, a micro-batch holds "
        "up to 8,192 distinct tokens on CUDA and 768 elsewhere.",
    )
    gradient_checkpointing: bool | None = Field(
        default=None,
        description="Whether to save memory by computing activations again in the backward pass. "
        "If unset, it is on for CUDA and off elsewhere.",
    )
    activation_offloading: bool = Field(
        default=False, description="Whether to keep checkpointed activations in the host's memory. It needs CUDA."
    )
    shared_prefix: bool = Field(
        default=True,
        description="Whether to use the shared-prefix engine, which computes tokens that start several sequences once.",
    )
    checkpoint_minutes: PositiveFloat = Field(
        default=10,
        description="Minutes between checkpoints. It applies only if the recipe sets it: otherwise the interval is "
        "20 times as long as a save takes, and at least 2 minutes.",
    )
    checkpoint_steps: PositiveInt | None = Field(
        default=None, description="Also save a checkpoint after this many optimiser steps. If unset, only time counts."
    )
    keep_checkpoints: NonNegativeInt = Field(
        default=0,
        description="How many of the last checkpoints for resuming stay in `.burnish/checkpoints/` after the stage has "
        "succeeded. To keep steps as models, use the stage's own `keep_checkpoints`.",
    )
    retries: NonNegativeInt = Field(
        default=0,
        description="How many times Prefect starts a failed job again, from its last checkpoint. A mistake in the "
        "recipe or the data is not retried.",
    )
    retry_delay_seconds: NonNegativeFloat = Field(default=10, description="Seconds to wait before each retry.")
    timeout_minutes: PositiveFloat | None = Field(
        default=None,
        description="Minutes after which Prefect stops a job, which saves a checkpoint. Waiting for a device does not "
        "count, and each retry gets the whole time again. If unset, there is no limit.",
    )
    report_to: list[Literal["tensorboard", "wandb"]] = Field(
        default_factory=list,
        description="Where metrics are logged besides MLflow. Each needs the extra of its name.",
    )
    monitor_rows: NonNegativeInt = Field(
        default=64,
        description="On how many validation rows an offline stage without `validation` measures its loss, six times in "
        "all, for the diagnosis. That does not change the model. 0 turns it off.",
    )
    reward_timeout: PositiveFloat = Field(
        default=300, description="The most seconds that one call of a reward function may take."
    )
    concurrent_episodes: PositiveInt | None = Field(
        default=None,
        description="The most episodes that are open at once. If unset, it is 256, or 32 with `isolation`, which "
        "gives each a process.",
    )
    concurrent_requests: PositiveInt = Field(
        default=8, description="The most requests that a job has under way at an endpoint at once."
    )
    token_budget: PositiveInt | None = Field(
        default=None,
        description="Stop a job once it has paid endpoints for this many tokens, in prompts and completions together. "
        "Cached replies are free. If unset, there is no limit.",
    )
    image_cache_gb: NonNegativeFloat = Field(
        default=10,
        description="The most gigabytes on disk for the features that a frozen vision tower has made of images. "
        "0 encodes an image again each time that it is used.",
    )
    liger: bool = Field(
        default=False,
        description="Whether to use Liger's kernels for norms, MLPs and rotary embeddings. It needs CUDA.",
    )
    sampler: Literal["auto", "builtin", "vllm"] = Field(
        default="auto",
        description="What generates completions. `auto` takes vLLM if `sampler_devices` is set, or if vLLM is "
        "installed and the stage runs on CUDA, and otherwise the built-in sampler.",
    )
    sampler_devices: NonNegativeInt = Field(
        default=0,
        description="How many further GPUs to give to a vLLM server. With 0, vLLM runs in the stage's own process.",
    )
    sampler_memory: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The fraction of a device's memory that vLLM takes. If unset, on a GPU it is sized from the model.",
    )
    sampler_timeout: PositiveFloat = Field(
        default=300, description="Seconds after which a vLLM server that shows no sign of work is an error."
    )
    tensor_parallel: PositiveInt = Field(
        default=1, description="Over how many devices vLLM splits a model that is not being trained."
    )

    @property
    def ranks(self) -> int:
        """The world size: the number of processes on all nodes together."""
        return self.devices * self.nodes

    def chosen_precision(self) -> list[str]:
        """Return the precision as part of a cache's key. `auto` adds nothing, so older caches stay valid."""
        return [] if self.precision == "auto" else [self.precision]

    def samples_with_vllm(self, device_type: str) -> bool:
        """Return whether a stage on that type of device should try to generate with vLLM."""
        if self.sampler != "auto":
            return self.sampler == "vllm"
        return bool(self.sampler_devices or (device_type == "cuda" and find_spec("vllm")))


class Validation(Settings):
    """How a stage measures itself on the validation split while it trains."""

    every: PositiveInt | None = Field(
        default=None, description="Optimiser steps between validations. If unset, a tenth of the run's steps."
    )
    patience: PositiveInt | None = Field(
        default=None,
        description="Stop early after this many validations without an improvement. If unset, never stop early.",
    )
    keep: Literal["best", "last"] = Field(
        default="best",
        description="Whether the stage ends with the weights of the `best` validated step or the `last`.",
    )
    limit: PositiveInt | None = Field(
        default=None, description="Validate on a sample of this many rows. If unset, on all of them."
    )
    data: str | None = Field(
        default=None,
        min_length=1,
        description="The stage whose validation split is used. If unset, that of the stage's own `data`.",
    )


def flatten(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Flatten nested mappings into one, joining the keys with `separator`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()}
        else:
            flat[str(key)] = value
    return flat
