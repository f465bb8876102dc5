"""Group relative policy optimisation: sample answers to each prompt, and move towards the better ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from burnish.core.settings import Resources
from burnish.data.records import Record
from burnish.errors import Key, SettingError
from burnish.kinds.context import Context
from burnish.kinds.online import RewardedStage
from burnish.scoring.tools import Toolbox, result_tokens

if TYPE_CHECKING:
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.trainer import BaseTrainer

InFile = Annotated[str, Field(pattern=r"^.+\.py:\w+$")]
_TURNS = 4


class Grpo(RewardedStage):
    tools: list[InFile] = Field(default_factory=list)
    environment: InFile | None = None
    max_turns: int = Field(_TURNS, ge=2)  # of the model's, in one answer

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools or self.environment)

    @model_validator(mode="after")
    def _has_turns(self) -> Self:
        if self.max_turns != _TURNS and not self.is_multi_turn:
            raise ValueError("`max_turns` needs `tools` or an `environment`")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.grpo import GrpoTrainer
        from burnish.training.methods.grpo_multi_turn import MultiTurnGrpoTrainer

        return MultiTurnGrpoTrainer if self.is_multi_turn else GrpoTrainer

    def files(self) -> dict[Key, str]:
        named: dict[Key, str | None] = {("tools", index): one for index, one in enumerate(self.tools)}
        named["environment",] = self.environment
        return super().files() | {key: one.rpartition(":")[0] for key, one in named.items() if one}

    def needs_verifying(self) -> bool:
        return super().needs_verifying() or self.is_multi_turn

    def verify(self, root: Path) -> None:
        Toolbox(root, self.tools, self.environment, Resources().reward_timeout)
        super().verify(root)

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if self.is_multi_turn and resources.samples_with_vllm(device_type):
            raise SettingError(("resources", "sampler"), "must be builtin for `tools` or an `environment`.")
        return super().check_resources(resources, device_type)

    def records(self, context: Context, split: str = "train") -> Iterator[Record]:
        listed = {"tools": self._toolbox(context).schemas} if self.is_multi_turn else {}
        return (record | listed for record in super().records(context, split))

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        self._try_template(job)
        turns = {"toolbox": self._toolbox(context), "max_turns": self.max_turns} if self.is_multi_turn else {}
        return super().trainer_arguments(context, job, prompts) | turns

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        super().check_before_training(context, job, prompts)
        self._try_template(job)

    def _try_template(self, job: "TrainingJob") -> None:
        """The model's first call of a tool may come hours into training."""
        if self.is_multi_turn:
            result_tokens(job.encoder, [{"role": "tool", "name": "tool", "content": "result"}])

    def _toolbox(self, context: Context) -> Toolbox:
        return Toolbox(context.root, self.tools, self.environment, context.resources.reward_timeout)
