"""Group relative policy optimisation: sample rollouts of each prompt, and move towards the better ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from burnish.core.settings import Resources
from burnish.core.variant_settings import DynamicSampling, GroupFilter
from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.defaults import Defaults
from burnish.kinds.online import RewardedStage

if TYPE_CHECKING:
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.trainer import BaseTrainer


class Grpo(RewardedStage):
    """Train with GRPO: several scored rollouts of each prompt, which may call tools."""

    takes_images: ClassVar = True
    plays_episodes: ClassVar = True
    defaults: ClassVar = Defaults(rate=2e-6)

    dynamic_sampling: DynamicSampling | None = Field(
        None, description="Replace groups whose rewards tie, as DAPO does. `true` turns it on with its defaults."
    )
    filter: GroupFilter | None = Field(
        None, description="Sample larger groups, and train on the most concise completions of each, as GFPO does."
    )
    replay_buffer: NonNegativeInt = Field(
        0, description="How many earlier groups to keep, which take the place of groups whose rewards tie."
    )
    max_staleness: Literal[0, 1] = Field(
        0,
        description="With 1, vLLM generates the next batch of rollouts while this one trains, so they are one batch "
        "old. It needs `resources.sampler_devices`.",
    )

    @field_validator("dynamic_sampling", mode="before", json_schema_input_type=DynamicSampling | bool | None)
    @classmethod
    def _accept_boolean_sampling(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return value

    @model_validator(mode="after")
    def _check_staleness(self) -> Self:
        if self.max_staleness and self.dynamic_sampling:
            raise ValueError("`dynamic_sampling` needs a batch's rewards to go on sampling, so no `max_staleness`")
        if self.max_staleness and self.is_multi_turn and not self.isolation:
            raise ValueError("with `max_staleness`, tools run beside training, so they need `isolation`")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.grpo import GrpoTrainer

        return GrpoTrainer

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if self.max_staleness and not resources.sampler_devices:
            raise SettingError(("max_staleness",), "needs `resources.sampler_devices`, so that vLLM has its own.")
        return super().check_resources(resources, device_type)

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        from burnish.training.rl.groups import GroupOptions

        options = GroupOptions(self.dynamic_sampling, self.filter, self.replay_buffer, self.max_staleness)
        own = {} if options == GroupOptions() else {"group_options": options}
        return super().trainer_arguments(context, job, prompts) | own
