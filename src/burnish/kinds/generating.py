"""The base classes of the kinds that generate completions for prompts, and score them with rewards."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from burnish.core.settings import Resources
from burnish.data.records import Record, episode_opening
from burnish.errors import Key, SettingError, suggest, under
from burnish.kinds import constraints
from burnish.kinds.context import Context
from burnish.kinds.dataset import DatasetStage
from burnish.kinds.images import image_notes
from burnish.kinds.resources import check_tensor_parallel
from burnish.kinds.stage import BASE, Estimate, Input, Product, Stage
from burnish.plugins import Use
from burnish.sampling.endpoint import Endpoint, ModelOrEndpoint
from burnish.sampling.generation import Generation, Sampler
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.settings import Judge, Reward
from burnish.system.storage import digest

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder
    from burnish.models.hardware import Hardware
    from burnish.sampling.vllm.start import VllmLauncher
    from burnish.scoring.completions import Prompt
    from burnish.scoring.functions import Rollout
    from burnish.scoring.reward_model import ModelReward
    from burnish.scoring.scorer import RewardFunction, Score, Scorer
    from burnish.scoring.tools import Toolbox
    from burnish.training.memory.workload import RolloutSize


# Raise this when a change of code alters completions: it is part of their cache's key.
_SAMPLING_REVISION = 1
# The length in tokens that the memory estimate assumes for prompts that do not exist yet.
ASSUMED_PROMPT = 512


def check_sampler(resources: Resources, device_type: str) -> int:
    """Refuse vLLM if it is not installed, and return how many devices the sampler needs to itself."""
    if not resources.samples_with_vllm(device_type):
        return 0
    if not find_spec("vllm"):
        key = "sampler" if resources.sampler == "vllm" else "sampler_devices"
        raise SettingError(("resources", key), "needs vLLM, which is not installed. Install the `vllm` extra.")
    return resources.sampler_devices


class GeneratingStage(AgentSettings, DatasetStage):
    """A stage that reads its dataset as prompts, and generates completions for them."""

    uses_device: ClassVar[bool] = True
    default_temperature: ClassVar[float] = 1.0
    plays_episodes: ClassVar[bool] = False  # whether it honours `tools` and `environment`

    generation: Generation = Field(
        Generation(), description="How completions are sampled: length, temperature and so on."
    )

    @model_validator(mode="after")
    def _check_plays_episodes(self) -> Self:
        if self.has_episodes and self.generation.constraint():
            raise ValueError("a constraint in `generation` would rule out tool calls; remove it")
        return self

    @property
    def has_episodes(self) -> bool:
        """Whether the stage's rollouts are episodes. A plugin's kind may have a `tools` of its own."""
        return self.plays_episodes and self.is_multi_turn

    def check_wiring(self, stages: Mapping[str, Stage]) -> None:
        given = [name for name in self.agent_settings() if name not in _own_fields(type(self))]
        if given and not self.plays_episodes:
            raise SettingError((given[0],), "is not for this kind, which plays no episodes.")
        super().check_wiring(stages)

    def records(self, context: Context, split: str = "train") -> Iterator[Record]:
        """Return a split's rows. If the stage has tools, they replace a row's own."""
        records = super().records(context, split)
        if not self.has_episodes:
            return records
        schemas = self.toolbox(context.root).schemas
        return (record | {"tools": schemas} for record in records) if schemas else records

    def prompt_records(self, context: Context, split: str = "train") -> Iterator[Record]:
        """Return the rows whose prompts the model is given. A recorded episode is played again from its start."""
        records = self.records(context, split)
        if not self.has_episodes:
            return records
        is_user_played = hasattr(self.toolbox(context.root).environment, "user_reply")
        return (episode_opening(record, is_user_played) for record in records)

    def toolbox(self, root: Path) -> "Toolbox":
        """Load the stage's tools and its environment's class."""
        from burnish.scoring.tools import Toolbox

        return Toolbox.of(self, root, Resources().reward_timeout)

    def for_smoke(self) -> Self:
        short = self.generation.model_copy(update={"max_new_tokens": min(self.generation.max_new_tokens, 32)})
        return super().for_smoke().model_copy(update={"generation": short})

    def decoding(self) -> Generation:
        """Return the `generation` settings, with the kind's default temperature filled in."""
        return self.generation.at_default_temperature(self.default_temperature)

    def resolved(self, context: Context, generation: Generation) -> Generation:
        """Return `generation` with its labels read from the stage's dataset, and its schema from its file."""
        dataset = context.path(self.data) if self.data in context.inputs else None
        return constraints.resolved(generation, context.root, dataset, context.is_smoke)

    def inputs(self) -> list[Input]:
        return [*super().inputs(), Input(("data",), self.data, (Product.dataset,), "prompts")]

    def files(self) -> dict[Key, str]:
        return (
            super().files() | constraints.files_of(self.generation) | (self.tool_files() if self.has_episodes else {})
        )

    def needs_verifying(self) -> bool:
        return super().needs_verifying() or bool(self.generation.constraint()) or self.has_episodes

    def verify(self, root: Path) -> None:
        constraints.verify(self.generation, root)
        if self.has_episodes:
            self.toolbox(root).verify()
        super().verify(root)

    def extra_devices(self, resources: Resources, device_type: str) -> int:
        return super().extra_devices(resources, device_type) + check_sampler(resources, device_type)

    def hardware_for(self, context: Context, model: str) -> "Hardware":
        """Return the device and the precision in which the stage holds one of its frozen models."""
        return context.hardware()

    def vllm_launcher(self, context: Context, model: str, encoder: "Encoder") -> "VllmLauncher":
        """Return a launcher that can start vLLM for a model. Nothing is started yet."""
        from burnish.kinds.samplers import launcher_for

        return launcher_for(context, model, encoder, self.hardware_for(context, model))

    def prompts(self, context: Context, model: str, encoder: "Encoder", split: str = "train") -> "list[Prompt]":
        """Tokenise a split's prompts, dropping those that the model cannot take."""
        from burnish.models.loading import context_length, load_config
        from burnish.scoring.completions import encode_prompts

        limit = context_length(load_config(context.model(model)))
        return encode_prompts(self.prompt_records(context, split), encoder, limit, context.reporter)


def _own_fields(kind: type) -> set[str]:
    """Return the settings that a kind declares itself, or through any base but `AgentSettings`."""
    return {
        name for base in kind.__mro__ if base is not AgentSettings for name in vars(base).get("__annotations__", ())
    }


class ScoringStage(GeneratingStage):
    """A stage that scores its completions with rewards."""

    rewards: list[Reward] = Field(
        min_length=1,
        description="The reward functions and reward models that score each completion. Its reward is their "
        "weighted sum.",
    )

    @model_validator(mode="before")
    @classmethod
    def _default_to_environments_reward(cls, settings: Any) -> Any:
        if not (cls.plays_episodes and isinstance(settings, dict) and settings.get("environment")):
            return settings
        is_scored = (
            "rewards" in settings or settings.get("judge") or settings.get("metrics") or settings.get("keep") == "all"
        )
        return settings if is_scored else settings | {"rewards": ["environment"]}

    @model_validator(mode="after")
    def _check_rewards_are_distinct(self) -> Self:
        names = [reward.metric for reward in self.rewards]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two rewards are called {name}; give one a `label`")
        for index, reward in enumerate(self.rewards):
            for name in reward.all_of.keys() - names[:index]:
                raise ValueError(
                    f"`all_of` names {name}, which is not an earlier reward.{suggest(name, names[:index])}"
                )
        return self

    def inputs(self) -> list[Input]:
        models = [
            Input(("rewards", index, "model"), reward.model, (Product.reward_model,))
            for index, reward in enumerate(self.rewards)
            if reward.model
        ]
        for index, reward in enumerate(self.rewards):
            if reward.judge and reward.judge.model:
                models.append(Input(("rewards", index, "judge", "model"), reward.judge.model, (Product.model,)))
            if reward.labelled:
                key = ("rewards", index, "labelled")
                models.append(Input(key, reward.labelled, (Product.dataset,), "unpaired", is_trained_on=False))
        return [*super().inputs(), *models]

    def files(self) -> dict[Key, str]:
        reward_files: dict[Key, str] = {
            ("rewards", index): reward.file_read for index, reward in enumerate(self.rewards) if reward.file_read
        }
        return super().files() | reward_files

    def plugin_uses(self) -> list[Use]:
        return [*super().plugin_uses(), *(("reward", reward.name) for reward in self.rewards if reward.name)]

    def needs_verifying(self) -> bool:
        return super().needs_verifying() or any(reward.file or reward.args for reward in self.rewards)

    def verify(self, root: Path) -> None:
        from burnish.scoring.functions import load_function

        for index, reward in enumerate(self.rewards):
            if reward.name:
                with under("rewards", index):
                    load_function(reward, root)
        super().verify(root)

    def warm_up(self) -> None:
        import_module("burnish.scoring.reward_model")
        super().warm_up()

    def reward_model(self, context: Context, name: str) -> "ModelReward":
        """Load the reward model `name`, after freeing the models that are no longer used."""
        from burnish.models.hardware import release_unused_models
        from burnish.scoring.reward_model import ModelReward

        release_unused_models()
        return ModelReward(
            context.model(name),
            context.chat.system,
            self.hardware_for(context, name),
            context.resources.shared_prefix,
            context.reporter,
            context.world,
        )

    def grader(self, context: Context, reward: Reward) -> "RewardFunction":
        """Load a reward that is a rubric, or a classifier."""
        from burnish.kinds.rubrics import load_rubric
        from burnish.scoring.classifier import ClassifierReward

        if reward.rubric:
            return load_rubric(context, reward)
        name = str(reward.model)
        return ClassifierReward(reward, context.model(name), self.hardware_for(context, name), context.world)

    def check_labels(self, context: Context) -> None:
        """Raise a `SettingError` unless each classifier among the rewards is given a label that it has."""
        from burnish.models.loading import is_reward_model, load_config
        from burnish.scoring.classifier import label_index

        for index, reward in enumerate(self.rewards):
            if reward.model is None or reward.model not in context.inputs:
                continue
            config = load_config(context.model(reward.model))
            with under("rewards", index):
                if reward.probability_of:
                    label_index(config, reward)
                elif is_reward_model(config) and config.num_labels > 1:
                    labels = ", ".join(config.id2label.values())
                    raise SettingError((), f"is a classifier. Set `probability_of` to one of its labels: {labels}.")

    def scorer(
        self, context: Context, prompts: "Sequence[Prompt]", encoder: "Encoder", with_models: bool = True
    ) -> "Scorer":
        """Load the stage's rewards and run their self-test. Without `with_models`, only functions are loaded."""
        from burnish.kinds.rubrics import measure_agreement
        from burnish.scoring.responses import require_readable_calls
        from burnish.scoring.scorer import Scorer, check_references

        self.check_labels(context)
        rewards = [reward for reward in self.rewards if with_models or reward.name]
        rows = [prompt.row for prompt in prompts]
        check_references(self.rewards, rows)
        if context.images.has_images and (self.pairwise_judge() or any(reward.rubric for reward in rewards)):
            context.reporter.note("A judge reads only the text of a row, and does not see its images.")
        gives_reward = self.has_episodes and hasattr(self.toolbox(context.root).environment, "get_reward")
        if gives_reward and self.rewards and not any(reward.name == "environment" for reward in self.rewards):
            context.reporter.note("The environment's `get_reward` is not used, since `rewards` lacks `environment`.")
        load_model = partial(self.reward_model, context)
        graders = {
            reward.metric: self.grader(context, reward) for reward in rewards if reward.rubric or reward.probability_of
        }
        timeout = context.resources.reward_timeout
        scorer = Scorer(
            rewards, rows, context.root, timeout, load_model, context.world, lambda one: graders[one.metric]
        )
        scorer.self_test(lambda text: encoder.tokenizer.encode(text, add_special_tokens=False))
        if any(reward.name == "tool_call_match" for reward in rewards) and any("tools" in row for row in rows):
            require_readable_calls(encoder)
        for reward in rewards:
            if reward.rubric and (agreement := measure_agreement(context, reward, graders[reward.metric], self.data)):
                scorer.agreement[reward.metric] = agreement
        return scorer

    def pairwise_judge(self) -> Judge | None:
        """Return the judge that compares the stage's completions in pairs, if it has one."""
        return None

    def judging_notes(self, context: Context, prompts: "Sequence[Prompt]", completions: int) -> tuple[str, ...]:
        """Say what judging that many completions will ask of endpoints. Raise if one's key is missing."""
        from burnish.kinds.endpoints import judging_note

        questions = [(reward.judge, len(reward.rubric)) for reward in self.rewards] + [(self.pairwise_judge(), 2)]
        return tuple(
            judging_note(context, judge.as_endpoint(), prompts, count * completions, self.generation.max_new_tokens)
            for judge, count in questions
            if judge and judge.endpoint
        )


class InferenceStage(ScoringStage):
    """A stage that generates and scores the completions of one model, without training it."""

    shares_work: ClassVar[bool] = True
    plays_episodes: ClassVar[bool] = True
    checks_training_data: ClassVar[bool] = False  # whether it needs the datasets on which its model was trained

    model: ModelOrEndpoint = Field(BASE, description="The model or the endpoint that generates the completions.")

    @property
    def local_model(self) -> str:
        """The name of `model` among the inputs. An endpoint has `base` in its place, whose tokenizer counts tokens."""
        return BASE if isinstance(self.model, Endpoint) else self.model

    def inputs(self) -> list[Input]:
        if isinstance(self.model, Endpoint):
            return [*super().inputs(), Input((), BASE, (Product.model,))]
        model = Input(("model",), self.model, (Product.model,), with_training_data=self.checks_training_data)
        return [*super().inputs(), model]

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.tensor_parallel == 1 and (resources.strategy != "ddp" or resources.context_parallel > 1):
            return ["It trains nothing, so each rank holds the whole model and takes a share of the rows."]
        return []

    def extra_devices(self, resources: Resources, device_type: str) -> int:
        return super().extra_devices(resources, device_type) + check_tensor_parallel(resources, device_type)

    def vllm_launcher(self, context: Context, model: str, encoder: "Encoder") -> "VllmLauncher":
        return replace(
            super().vllm_launcher(context, model, encoder), tensor_parallel=context.resources.tensor_parallel
        )

    def splits_read(self, context: Context) -> list[str]:
        """Return the splits whose prompts the stage reads."""
        return ["train"]

    def own_prompts(self, context: Context, encoder: "Encoder", split: str) -> "list[Prompt]":
        """Return a split's prompts for the stage's own `model`. An endpoint takes them without tokens."""
        from burnish.scoring.completions import text_prompts

        if isinstance(self.model, Endpoint):
            return text_prompts(self.prompt_records(context, split))
        return self.prompts(context, self.model, encoder, split)

    def estimate_from_config(self, context: Context) -> Estimate:
        from burnish.scoring.completions import COMPLETIONS_AT_ONCE

        return self._with_workload(Estimate(), context, COMPLETIONS_AT_ONCE * context.resources.ranks, ASSUMED_PROMPT)

    def estimate_on_data(self, context: Context) -> Estimate:
        from burnish.kinds.endpoints import answering_note
        from burnish.models.loading import load_encoder

        if self.data not in context.inputs:
            return self.estimate_from_config(context)
        encoder = load_encoder(context.model(self.local_model), context.chat)
        prompts: list[Prompt] = []
        for split in self.splits_read(context):
            prompts += self.own_prompts(context, encoder, split)
        self.scorer(context, prompts, encoder, with_models=False)  # for its self-test
        generation, n = self.resolved(context, self.decoding()), getattr(self, "n", 1)
        notes = self.judging_notes(context, prompts, n * len(prompts))
        notes = (*notes, *constraints.notes_on_choices(generation, [prompt.row for prompt in prompts]))
        if isinstance(self.model, Endpoint) and self.has_episodes:
            notes += (f"Each episode may take {self.max_turns} requests. The estimate is of the first turns alone.",)
        if isinstance(self.model, Endpoint):
            return Estimate(len(prompts), notes=(answering_note(context, self.model, prompts, n, generation), *notes))
        notes += image_notes(token for prompt in prompts for token in prompt.token_ids)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        # Without the engine, the sampler takes the prompts of one length at a time.
        at_once = len(prompts) if context.resources.shared_prefix else max(Counter(lengths).values())
        return self._with_workload(Estimate(len(prompts), sum(lengths), notes=notes), context, at_once, max(lengths))

    def asked(self, prompts: int, longest: int) -> "RolloutSize | None":
        """Describe the generation for that many prompts of up to `longest` tokens. None means that there is none."""
        from burnish.training.memory.workload import RolloutSize

        per_prompt = getattr(self, "n", 1)
        return RolloutSize(prompts * per_prompt, longest, self.generation.max_new_tokens, per_prompt)

    def _with_workload(self, estimate: Estimate, context: Context, prompts: int, longest: int) -> Estimate:
        from burnish.kinds.workload import model_dims_of, with_aux_models
        from burnish.sampling.vllm.start import check_heads
        from burnish.training.memory.workload import Workload

        if isinstance(self.model, Endpoint):
            return estimate
        source = context.model(self.model)
        check_heads(source, context.resources.tensor_parallel)
        is_measured = self.product() is Product.evaluation
        workload = Workload(model_dims_of(source), answers=self.asked(prompts, longest), is_measured=is_measured)
        return with_aux_models(replace(estimate, workload=workload), self, context)

    def precision_key(self, context: Context, model: str) -> list[str]:
        """Return the model's precision as part of a cache's key. The device's default adds nothing."""
        dtype = self.hardware_for(context, model).dtype
        if dtype == context.hardware().dtype:
            return context.resources.chosen_precision()
        return [str(dtype).removeprefix("torch.")]

    def scored_rollouts(
        self, context: Context, encoder: "Encoder", prompts: "Sequence[Prompt]", scorer: "Scorer", n: int
    ) -> "Iterator[list[tuple[Rollout, Score]]]":
        """Yield, for each prompt in turn, its `n` completions with their scores."""
        for rollouts in self.answers(context, self.model, encoder, prompts, n):
            scored = list(zip(rollouts, scorer(rollouts), strict=True))
            for start in range(0, len(scored), n):
                yield scored[start : start + n]

    def answers(
        self, context: Context, model: str | Endpoint, encoder: "Encoder", prompts: "Sequence[Prompt]", n: int
    ) -> "Iterator[list[Rollout]]":
        """Generate `n` completions for each prompt, and yield them in chunks.

        They are cached without their scores, so that an edit of a reward generates nothing again.
        """
        from burnish.kinds.endpoints import endpoint_rollouts
        from burnish.kinds.episodes import EndpointPolicy, local_policy, played_episodes
        from burnish.models.loading import context_length, load_config
        from burnish.scoring.completions import generate_rollouts

        generation = self.resolved(context, self.decoding())
        if isinstance(model, Endpoint) and self.has_episodes:
            yield from played_episodes(context, self, EndpointPolicy(context, model, generation, encoder), prompts, n)
            return
        if isinstance(model, Endpoint):
            yield from endpoint_rollouts(context, model, prompts, n, generation, encoder)
            return
        key = digest(
            _SAMPLING_REVISION,
            context.content_id(model),
            encoder.stop_ids,
            generation.sampling(),
            context.device,
            context.resources.samples_with_vllm(context.device),
            *self.precision_key(context, model),
            *encoder.image_settings,
        )
        longest = max(len(prompt.token_ids) for prompt in prompts) + constraints.most_tokens(generation, encoder)
        cache_folder = context.cache / "answers" / key
        if self.has_episodes:
            limit = self.episode_length(longest, context_length(load_config(context.model(model))))
            with self.sampler(context, model, encoder, limit) as sampler:
                policy = local_policy(context, sampler, encoder, generation, limit, cache_folder)
                yield from played_episodes(context, self, policy, prompts, n)
            return
        with self.sampler(context, model, encoder, longest) as sampler:
            yield from generate_rollouts(
                prompts,
                n,
                sampler,
                generation,
                encoder,
                context.seed,
                cache_folder,
                context.reporter,
                context.watch,
                context.world,
            )

    def sampler(
        self, context: Context, model: str, encoder: "Encoder", longest: int
    ) -> AbstractContextManager[Sampler]:
        """Open a sampler for sequences of up to `longest` tokens."""
        from burnish.kinds.samplers import open_sampler

        return open_sampler(self.vllm_launcher(context, model, encoder), longest, context.watch)
