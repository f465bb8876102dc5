"""Group relative policy optimisation: sample rollouts of each prompt, and move towards the better ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from burnish.core.settings import Resources
from burnish.data.records import Record
from burnish.errors import Key, SettingError
from burnish.kinds.context import Context
from burnish.kinds.defaults import Defaults
from burnish.kinds.online import RewardedStage
from burnish.scoring.responses import require_readable_calls
from burnish.scoring.tools import Toolbox, result_tokens

if TYPE_CHECKING:
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.trainer import BaseTrainer

# A function or class in one of the user's files, as file.py:name.
InFile = Annotated[str, Field(pattern=r"^.+\.py:\w+$")]
_DEFAULT_TURNS = 4


class Grpo(RewardedStage):
    """Train with GRPO: several scored rollouts of each prompt, which may call tools."""

    takes_images: ClassVar = True
    defaults: ClassVar = Defaults(rate=2e-6)

    tools: list[InFile] = Field(
        default_factory=list, description="Functions that the model may call, each as `file.py:function`."
    )
    environment: InFile | None = Field(
        None,
        description="A class, as `file.py:Class`, whose public methods the model may call. Each rollout gets a new "
        "instance.",
    )
    max_turns: int = Field(
        _DEFAULT_TURNS,
        ge=2,
        description="The most turns that the model takes in one rollout with `tools` or an `environment`.",
    )

    @property
    def is_multi_turn(self) -> bool:
        """Whether a rollout may have several turns, with the results of tools between them."""
        return bool(self.tools or self.environment)

    @model_validator(mode="after")
    def _check_max_turns(self) -> Self:
        if self.max_turns != _DEFAULT_TURNS and not self.is_multi_turn:
            raise ValueError("`max_turns` needs `tools` or an `environment`")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.grpo import GrpoTrainer
        from burnish.training.methods.grpo_multi_turn import MultiTurnGrpoTrainer

        return MultiTurnGrpoTrainer if self.is_multi_turn else GrpoTrainer

    def files(self) -> dict[Key, str]:
        references: dict[Key, str] = {("tools", index): tool for index, tool in enumerate(self.tools)}
        if self.environment:
            references[("environment",)] = self.environment
        return super().files() | {key: reference.rpartition(":")[0] for key, reference in references.items()}

    def needs_verifying(self) -> bool:
        return super().needs_verifying() or self.is_multi_turn

    def verify(self, root: Path) -> None:
        Toolbox(root, self.tools, self.environment, Resources().reward_timeout)  # raises if a tool cannot be loaded
        super().verify(root)

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if self.is_multi_turn and resources.samples_with_vllm(device_type):
            raise SettingError(("resources", "sampler"), "must be builtin for `tools` or an `environment`.")
        return super().check_resources(resources, device_type)

    def records(self, context: Context, split: str = "train") -> Iterator[Record]:
        """Return a split's rows. In a multi-turn stage, the stage's tools replace a row's own."""
        tools = {"tools": self._toolbox(context).schemas} if self.is_multi_turn else {}
        return (record | tools for record in super().records(context, split))

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        self._try_template(job)
        turns = {"toolbox": self._toolbox(context), "max_turns": self.max_turns} if self.is_multi_turn else {}
        return super().trainer_arguments(context, job, prompts) | turns

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        super().check_before_training(context, job, prompts)
        self._try_template(job)

    def _try_template(self, job: "TrainingJob") -> None:
        """Check now that the chat template suits tools. The first real call may be hours away."""
        if self.is_multi_turn:
            result_tokens(job.encoder, [{"role": "tool", "name": "tool", "content": "result"}])
            require_readable_calls(job.encoder)

    def _toolbox(self, context: Context) -> Toolbox:
        return Toolbox(context.root, self.tools, self.environment, context.resources.reward_timeout)
