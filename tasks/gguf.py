"""Convert a model for llama.cpp and Ollama, and refuse the result unless it behaves as its original does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PositiveInt

from burnish.core.settings import Resources
from burnish.data.records import prompt_key
from burnish.errors import UserError
from burnish.evaluation.lookup import evaluation_of
from burnish.gguf.convert import Quantization, convert, require_programs, write_settings
from burnish.kinds.context import Context, Location
from burnish.kinds.generating import InferenceStage
from burnish.kinds.releases import model_inputs, with_champion
from burnish.kinds.stage import Estimate, Input, Product, Result, Stage
from burnish.metrics.measurement import Series, row_id
from burnish.metrics.tables import as_change, changes, comparison, with_interval
from burnish.models.source import GGUF_FILE
from burnish.sampling.generation import Generation
from burnish.scoring.settings import SOLUTION, Reward
from burnish.system import markdown

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder
    from burnish.models.hardware import Hardware
    from burnish.scoring.completions import Prompt

# The name of the converted model among the stage's inputs, while it is checked.
_CONVERTED = "the GGUF file"


class Gguf(InferenceStage):
    """Convert a model to GGUF, with a Modelfile for Ollama. The stage fails if the result is significantly worse."""

    shares_work: ClassVar[bool] = False
    plays_episodes: ClassVar[bool] = False
    default_temperature: ClassVar[float] = 0.0

    model: str = Field(min_length=1, description="The model to convert, or a `promote` stage for its champion.")
    quantization: Quantization = Field("q8_0", description="llama.cpp's type for the weights.")
    data: str = Field(
        "", description="The dataset on whose test rows it is checked. By default it is that of the model's evaluation."
    )
    rewards: list[Reward] = Field(
        default_factory=list,
        description="The rewards by which it is compared with its original. The first decides. By default they are "
        "those of the model's evaluation.",
    )
    limit: PositiveInt | None = Field(300, description="The most rows on which it is checked.")

    def wired(self, name: str, stages: Mapping[str, Stage]) -> Self:
        """Take what the recipe leaves out from the evaluation of this stage, or else from that of its model."""
        evaluation = evaluation_of(name, stages) or evaluation_of(self.model, stages)
        if evaluation is None:
            return self
        unset = {setting for setting in ("data", "rewards", "generation") if setting not in self.model_fields_set}
        if self.model in stages and stages[self.model].needs_registry():
            unset.discard("generation")  # a champion has its own
        return self.model_copy(update={setting: getattr(evaluation, setting) for setting in unset})

    def product(self) -> Product:
        return Product.model

    def inputs(self) -> list[Input]:
        others = [wanted for wanted in super().inputs() if wanted.name and wanted.key != ("model",)]
        return [*model_inputs(self.model), *(replace(wanted, is_trained_on=False) for wanted in others)]

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        from burnish.sampling.llama_cpp import refuse_regex

        refuse_regex(self.generation)
        require_programs()
        return super().check_resources(resources, device_type)

    def estimate_on_data(self, context: Context) -> Estimate:
        return Estimate()

    def estimate_from_config(self, context: Context) -> Estimate:
        return Estimate()

    def hardware_for(self, context: Context, model: str) -> "Hardware":
        """Run the original as an evaluation does, whose cached completions then serve here too."""
        from burnish.models.weight_files import stored_dtype

        if model != self.model:
            return context.hardware()
        return context.hardware().for_measuring(stored_dtype(context.model(model)), context.resources.precision)

    def run(self, context: Context) -> Result:
        from burnish.gguf.prompt_check import count_differing_prompts
        from burnish.models.loading import is_reward_model, load_config, load_encoder
        from burnish.sampling.llama_cpp import refuse_regex

        context, own_generation = with_champion(context, self.model)
        source = context.model(self.model)
        if source.gguf or is_reward_model(load_config(source)):
            raise UserError(f"{self.model} is {'a GGUF model already' if source.gguf else 'a reward model'}.")
        if context.images.has_images:
            raise UserError(f"{self.data} has images, and a GGUF file would hold only the model's text part.")
        generation = own_generation if own_generation and self.generation == Generation() else self.generation
        generation = self.resolved(context, generation)
        refuse_regex(generation)
        encoder = load_encoder(source, context.chat_for(self.model))
        prompts = self._checked_prompts(context, encoder)

        folder = context.out / "model"
        context.reporter.progress(0, 1, "converting")
        convert(context.served_folder(self.model), folder, self.quantization, context.scratch)
        write_settings(folder, encoder, generation, context.reporter.note)
        differing = count_differing_prompts(folder / GGUF_FILE, prompts, encoder, context.scratch)
        megabytes = (folder / GGUF_FILE).stat().st_size / 2**20
        metrics: dict[str, Any] = {
            "megabytes": round(megabytes),
            "prompts": len(prompts),
            "prompts_differing": differing,
        }
        summary = f"{self.quantization}, {megabytes:,.0f} MB"
        blocks = [
            f"{markdown.escape(self.model)} as GGUF ({markdown.escape(summary)}). llama.cpp gives "
            f"{len(prompts) - differing} of {len(prompts)} prompts the same tokens as in training."
        ]

        rewards = self.rewards or [Reward(name="token_f1")] * all(SOLUTION in prompt.row for prompt in prompts)
        if not (self.data and rewards):
            context.reporter.note("No evaluation gives rows with rewards or solutions, so the score is not compared.")
            return Result(metrics, "\n\n".join([*blocks, "Its score was not compared with the original's."]), summary)
        content = context.file_id(str(folder / GGUF_FILE))
        converted = Location(path=str(folder), content=content, has_own_format=True)
        context = replace(context, inputs={**context.inputs, _CONVERTED: converted})
        stage = self.model_copy(update={"generation": generation, "rewards": rewards})
        scores = stage._scores(context, encoder, prompts)
        metric = rewards[0].metric
        change = self._judged_change(metric, scores)
        summaries = {name: {key: series.summary() for key, series in one.items()} for name, one in scores.items()}
        metrics |= {"original": summaries[self.model], "gguf": summaries[_CONVERTED], "change": {metric: change}}
        blocks += [markdown.table(*comparison(summaries)), markdown.table(*changes(scores))]
        summary += f"; {metric} {with_interval(summaries[_CONVERTED][metric])}, a change of {as_change(change)}"
        return Result(metrics, "\n\n".join(blocks), summary)

    def _checked_prompts(self, context: Context, encoder: "Encoder") -> "list[Prompt]":
        """Return the test prompts, or else the validation prompts. Without a dataset, make one up."""
        from burnish.data.store import count_rows
        from burnish.scoring.completions import Prompt

        if not self.data:
            row = {"prompt": [{"role": "user", "content": "Hello! What is 2 + 2?"}]}
            return [Prompt(row, encoder.prompt(row))]
        split = "test" if count_rows(context.path(self.data), "test") else "validation"
        return self.prompts(context, self.model, encoder, split)

    def _scores(
        self, context: Context, encoder: "Encoder", prompts: "Sequence[Prompt]"
    ) -> dict[str, dict[str, Series]]:
        """Return the scores of the original and then of the converted model, by reward."""
        scorer = self.scorer(context, prompts, encoder)
        costs = [reward.metric for reward in self.rewards if reward.weight < 0]
        scores: dict[str, dict[str, Series]] = {}
        for name in (self.model, _CONVERTED):
            by_reward = scores[name] = {}
            for rollouts in self.answers(context, name, encoder, prompts, 1):
                for rollout, score in zip(rollouts, scorer(rollouts), strict=True):
                    for metric, value in score.parts.items():
                        if value is not None:
                            by_reward.setdefault(metric, Series(is_cost=metric in costs)).add(
                                row_id(rollout.row), prompt_key(rollout.row), value
                            )
        scorer.report(context.reporter)
        return scores

    def _judged_change(self, metric: str, scores: dict[str, dict[str, Series]]) -> dict[str, Any]:
        """Return the converted model's paired change in the metric. Raise if it is significantly worse."""
        original, converted = (scores[name].get(metric, Series()) for name in (self.model, _CONVERTED))
        change = converted.minus(original)
        if change is None:
            raise UserError(f"The GGUF file is refused: {metric} scored no row for both it and its original.")
        if change["high"] is not None and (change["low"] > 0 if original.is_cost else change["high"] < 0):
            raise UserError(
                f"The GGUF file is refused: its {metric} is {converted.mean():.3f}, against {original.mean():.3f} for "
                f"{self.model}. That is a change of {as_change(change)} on {change['n']} rows. Choose a larger type "
                f"than {self.quantization}, such as {'f32' if self.quantization == 'q8_0' else 'q8_0'}."
            )
        return change
