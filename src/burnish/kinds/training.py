"""The base classes of the training kinds. A kind adds only the type of its data and its trainer."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from burnish import plugins
from burnish.core.settings import (
    BURNISH_DEFAULT,
    CHOSEN,
    FROM_RECIPE,
    EffectiveSettings,
    Resources,
    SaveDtype,
    Validation,
)
from burnish.core.variant_settings import Bema
from burnish.data.records import DatasetType
from burnish.data.tokenization.chat import Supervise
from burnish.errors import SettingError, UserError, suggest, under
from burnish.kinds.context import Context, Location
from burnish.kinds.dataset import SMOKE_ROWS, DatasetStage
from burnish.kinds.defaults import REVISIONS, Choice, DataSize, Defaults, choose, count_steps
from burnish.kinds.images import image_notes
from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.resources import check_quantising, check_training
from burnish.kinds.stage import BASE, Estimate, Input, Product, Result
from burnish.system import markdown
from burnish.system.storage import read_json, write_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from burnish.data.tokenization.dataset import EncodedSplit
    from burnish.data.tokenization.encoder import Encoder
    from burnish.data.tokenization.packing import Packing
    from burnish.data.tokenization.rows import TokenFormat
    from burnish.models.source import ModelSource
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload
    from burnish.training.trainer import BaseTrainer

__all__ = ["OfflineStage", "PairStage", "TrainingStage"]

# The most tokens in a packed row, and in any row for a model that states no limit.
DEFAULT_LENGTH = 2048
# A stage fails if more than this share of its rows cannot be encoded.
MOST_REFUSED = 0.05
# How often a stage without `validation` measures its validation loss, after doing so at step 0.
_MONITORED_STEPS = 5


class TrainingStage(DatasetStage):
    """A stage that trains a model."""

    uses_device: ClassVar[bool] = True
    shares_work: ClassVar[bool] = True
    dataset_type: ClassVar[DatasetType]  # how it reads its dataset
    starts_from: ClassVar[tuple[Product, ...]] = (Product.model,)  # what `model` may be
    takes_images: ClassVar[bool] = False  # true only if its loss reads no token of a prompt as a target
    defaults: ClassVar[Defaults | None] = None  # without them, its config's own defaults and PEFT's apply

    model: str = Field(
        BASE,
        min_length=1,
        description="The model to start from. It is also the reference model, if the method has one.",
    )
    batch_size: PositiveInt = Field(
        8, description="The rows in one optimiser step, over all devices together. An online kind counts prompts."
    )
    trainer: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Fields of the method's config class in TRL or Transformers. burnish chooses `learning_rate`, "
        "`warmup_steps` and `num_train_epochs` unless they are set here.",
    )
    lora: dict[str, JsonValue] | None = Field(
        None,
        description="Train a LoRA adapter: `true`, or fields of PEFT's `LoraConfig`. Without it every weight trains.",
    )
    train_vision: bool = Field(
        False,
        description="Also train a vision-language model's vision tower and projector. Each image is then encoded "
        "again at every step. It needs data with images, and no `lora`.",
    )
    quantize: Literal["nf4", "fp4"] | None = Field(
        None, description="Hold the frozen weights in this 4-bit format while training (QLoRA). It needs `lora`."
    )
    validation: Validation | None = Field(
        None,
        description="Measure the model on the validation split while it trains, to keep the best step or stop early. "
        "`true` turns it on with its defaults.",
    )
    bema: Bema | None = Field(
        None, description="Keep a bias-corrected moving average of the weights. `true` saves it as the trained model."
    )
    keep_checkpoints: NonNegativeInt = Field(
        0,
        description="How many evenly spaced steps to keep as models, which later stages can name as `STAGE/step-N`. "
        "Checkpoints for resuming are under `resources`.",
    )
    save: Literal["model", "adapter"] = Field(
        "model",
        description="`model` stores the whole model. `adapter` stores only the LoRA adapter, which each later stage "
        "merges for itself.",
    )
    save_dtype: SaveDtype = Field(
        "auto", description="The type of the saved weights. `auto` is the type in which `model` is stored."
    )
    callbacks: list[str] = Field(default_factory=list, description="The names of trainer callbacks that plugins add.")

    @field_validator("callbacks")
    @classmethod
    def _check_callbacks_exist(cls, names: list[str]) -> list[str]:
        known = plugins.added("callback")
        for name in names:
            if name not in known:
                raise ValueError(f"no plugin adds the callback {name}.{suggest(name, known)}")
        return names

    @field_validator("lora", "validation", "bema", mode="before")
    @classmethod
    def _accept_booleans(cls, value: Any) -> Any:
        """Read `true` as the default settings, and `false` as off."""
        if isinstance(value, bool):
            return {} if value else None
        return value

    @model_validator(mode="after")
    def _check_lora_is_set(self) -> Self:
        if self.save == "adapter" and self.lora is None:
            raise ValueError("`save: adapter` needs `lora`")
        if self.quantize and self.lora is None:
            raise ValueError("`quantize` needs `lora`, since quantised weights cannot be trained")
        if self.bema and self.bema.target == "weights" and self.validation and self.validation.keep == "best":
            raise ValueError("`bema` saves the average at the last step, so it needs `validation: {keep: last}`")
        if self.bema and self.bema.target == "reference" and not self.trainer.get("sync_ref_model"):
            raise ValueError("`bema: {target: reference}` needs `trainer.sync_ref_model: true`")
        if self.train_vision and self.lora is not None:
            raise ValueError("`train_vision` trains every weight, so it cannot go with `lora`")
        return self

    @abstractmethod
    def method(self) -> "type[BaseTrainer]":
        """Import and return the kind's trainer class."""

    def trainer_class(self) -> "type[BaseTrainer]":
        """Return the trainer class to use: that of `method`, or a plugin's replacement for it."""
        for kind, replacement in plugins.added("trainer").items():
            # A stage's process has only the plugins that it uses, and so not every kind.
            if kind in kind_names() and load_kind(kind) is type(self):
                return replacement(self.method())
        return self.method()

    def plugin_uses(self) -> list[plugins.Use]:
        return [*super().plugin_uses(), *(("callback", name) for name in self.callbacks)]

    def product(self) -> Product:
        return Product.model

    def inputs(self) -> list[Input]:
        inputs = [*super().inputs(), Input(("model",), self.model, self.starts_from)]
        if self.validation and self.validation.data:
            inputs.append(Input(("validation", "data"), self.validation.data, (Product.dataset,), self.dataset_type))
        return inputs

    def outputs(self) -> list[str]:
        outputs: list[str] = [self.save]
        if self.save == "model" and self.lora is not None:
            outputs.append("adapter")
        if self.keep_checkpoints:
            outputs.append("checkpoints")
        return [*outputs, "curves.json"]

    def main_output(self) -> str:
        return self.save

    def merges_into(self, output: str) -> str | None:
        return self.model if self.lora is not None and output != "model" else None

    def default_revisions(self) -> dict[str, int]:
        left_out = self.defaults.left_out(self.trainer, self.lora) if self.defaults else []
        return {name: REVISIONS[name] for name in left_out}

    def choices(self, source: "ModelSource", size: DataSize | None) -> dict[str, Choice]:
        """Choose the settings that the recipe leaves out, for this model and this much data."""
        from burnish.models import lora
        from burnish.models.loading import empty_model

        if self.defaults is None:
            return {}
        adapter = None
        if self.lora is not None:
            with under("lora"):
                adapter = {name: value for name, value in lora.checked_options(self.lora).items() if name in self.lora}

        def width() -> int:
            return empty_model(source, self.trainer_class().model_head).get_input_embeddings().weight.shape[1]

        return choose(self.defaults, self.checked_trainer(), adapter, width, size)

    def checked_trainer(self, trainer: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return `trainer`, or else the stage's own, with each value converted to the type of its field."""
        from burnish.training.config import checked_options

        trainer = self.trainer if trainer is None else trainer
        with under("trainer"):
            checked = checked_options(trainer, self.trainer_class().config_class)
        return {name: checked[name] for name in trainer}

    def with_choices(self, source: "ModelSource", size: DataSize | None) -> tuple[Self, EffectiveSettings]:
        """Return a copy of the stage with the chosen settings filled in, and its effective settings."""
        from burnish.training.effective import effective_settings

        is_default = self.batch_size == type(self).model_fields["batch_size"].default
        settings = effective_settings(self.trainer_class().config_class, self.trainer, self.lora)
        settings["batch_size"] = {"value": self.batch_size, "source": BURNISH_DEFAULT if is_default else FROM_RECIPE}
        filled: dict[str, dict[str, Any]] = {}
        for name, (value, reason) in self.choices(source, size).items():
            settings[name] = {"value": value, "source": f"{CHOSEN} {reason}"}
            section, _, field = name.partition(".")
            if value is not None:
                filled.setdefault(section, dict(getattr(self, section)))[field] = value
        return self.model_copy(update=filled), settings

    def job_with_choices(self, job: "TrainingJob", size: DataSize) -> "tuple[TrainingJob, EffectiveSettings]":
        """Fill the chosen settings into `job`, and say what they are. Return it with the effective settings."""
        filled, settings = self.with_choices(job.source, size)
        if chosen := [f"{name} {one['value']}" for name, one in settings.items() if one["source"].startswith(CHOSEN)]:
            job.reporter.note(f"Chose {', '.join(chosen)}.")
        lora = None if job.lora is None else (filled.lora or {}) | job.lora
        return replace(job, trainer=filled.trainer | job.trainer, lora=lora), settings

    def for_smoke(self) -> Self:
        """Return the stage cut down to two steps. The batches keep their size, so that a lack of memory shows."""
        rows = 2 * self.batch_size * int(str(self.trainer.get("steps_per_generation") or 1))
        changes = {
            "limit": min(self.limit or rows, rows),
            "trainer": self.trainer | {"max_steps": 2},
            "validation": self.validation and self.validation.model_copy(update={"limit": SMOKE_ROWS}),
        }
        return super().for_smoke().model_copy(update=changes)

    def fix_reused_paths(self, out: Path, inputs: Mapping[str, Location]) -> None:
        if self.lora is not None and self.save == "model":
            base = inputs[self.model]
            file = out / "adapter" / "adapter_config.json"
            write_json(file, read_json(file) | {"base_model_name_or_path": base.path or base.hub})

    def on_validation(self, context: Context) -> Self | None:
        """Return a copy of the stage whose `data` and `limit` select the rows on which it validates.

        Return None if the stage does not validate, or if that dataset has not been made yet.
        """
        from burnish.data.store import count_rows

        if self.validation is None:
            return None
        data = self.validation.data or self.data
        if data not in context.inputs:
            return None
        if not count_rows(context.path(data), "validation"):
            raise SettingError(
                ("validation",),
                f"needs validation rows, and {data} has none. Set `validation.data` to a stage that has some.",
            )
        return self.model_copy(update={"data": data, "limit": self.validation.limit, "skip": 0})

    def needs_verifying(self) -> bool:
        return bool(self.trainer or self.lora)

    def verify(self, root: Path) -> None:
        from burnish.training.train import verify

        verify(self.trainer_class(), self.batch_size, self.trainer, self.lora)

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        check_training(resources, device_type, self.trainer.get("optim"), self.lora is not None)
        if self.quantize:
            check_quantising(self.lora or {})
        remarks = super().check_resources(resources, device_type)
        if resources.context_parallel > 1:
            remarks.append(
                f"The engine spreads each pass's tokens over {resources.context_parallel} ranks, packed or not."
            )
        return remarks

    def check_architecture(self, model: "PreTrainedModel", resources: Resources) -> None:
        """Refuse what a run would, as far as that shows in the model's structure. `model` has no weights."""
        from burnish.engine.recurrence import recurrent_layers
        from burnish.models.placement import backbone_of, blocks_of

        if resources.context_parallel > 1 and recurrent_layers(backbone_of(model)):
            raise SettingError(("resources", "context_parallel"), "cannot split a model that has recurrent layers.")
        if (self.quantize or resources.strategy == "fsdp") and blocks_of(model) is None:
            raise SettingError(("model",), "has no list of blocks, so it cannot be sharded or quantised.")

    def warm_up(self) -> None:
        self.trainer_class()

    def job(self, context: Context) -> "TrainingJob":
        """Gather the settings and the context into the `TrainingJob` that the trainer gets."""
        from burnish.data.store import read_prompt_template
        from burnish.models.loading import load_encoder
        from burnish.training.job import TrainingJob

        source = context.model(self.model)
        location = context.inputs[self.model]
        is_merged_later = self.lora is not None and (self.save == "adapter" or self.keep_checkpoints)
        # A stage goes by its name, so that the adapter's bytes do not depend on where that stage's output lies.
        base_name = self.model if location.stage else str(location.hub or location.path)
        encoder = load_encoder(source, context.chat)
        if self.data in context.inputs:
            encoder.prompt_template = read_prompt_template(context.path(self.data))
            self._check_images(context)
        return TrainingJob(
            source=source,
            encoder=encoder,
            batch_size=self.batch_size,
            trainer=self.trainer,
            lora=self.lora,
            seed=context.seed,
            resources=context.resources,
            hardware=context.hardware(),
            out=context.out,
            checkpoints=context.scratch / "checkpoints",
            cache=context.cache,
            reporter=context.reporter,
            watch=context.watch,
            validation=self.validation,
            keep_checkpoints=self.keep_checkpoints,
            saves_adapter_alone=self.save == "adapter",
            base=(base_name, context.content_id(self.model) if is_merged_later else ""),
            # In a smoke run's two steps, a warm-up or tied rewards may leave the model as it was.
            must_learn=not context.is_smoke,
            callbacks=[plugins.added("callback")[name] for name in self.callbacks],
            quantize=self.quantize,
            world=context.world,
            save_dtype=self.save_dtype,
            trains_vision=self.train_vision,
            bema=self.bema,
        )

    def _check_images(self, context: Context) -> None:
        if context.images.has_images and not self.takes_images:
            kinds = [name for name in kind_names() if getattr(load_kind(name), "takes_images", False)]
            raise SettingError(("data",), f"has images, which only these kinds train on: {', '.join(kinds)}.")
        if self.train_vision and not context.images.has_images:
            raise SettingError(("train_vision",), f"needs images, and {self.data} has none.")

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        """Describe what the stage holds in memory, apart from auxiliary models.

        If `rows` is None, each sequence is taken to have the `assumed_length`.
        """
        from burnish.models.loading import require_trainable
        from burnish.training.memory.model_dims import ModelDims, adapter_weights
        from burnish.training.memory.workload import RowLengths, TrainingWorkload, Workload
        from burnish.training.reference import LiveReference
        from burnish.training.rl.rivals import RivalTrainer
        from burnish.training.trainer import BaseTrainer

        require_trainable(source)
        trainer = self.trainer_class()
        config = self.trainer_config()
        model = ModelDims.of(source, trainer.model_head)
        assumed = trainer.sides * self.assumed_length(model.context)
        training = TrainingWorkload(
            batch=config.per_device_train_batch_size,
            rows=rows or RowLengths(assumed, assumed),
            optimiser=config.optim.value,
            adapter=None if self.lora is None else adapter_weights(source, trainer.model_head, self.lora),
            is_quantised=self.quantize is not None,
            has_reference=issubclass(trainer, RivalTrainer)
            or (issubclass(trainer, LiveReference) and bool(getattr(config, "beta", True))),
            # A trainer that does not override `head` calls the model's own, which computes all logits at once.
            logits="whole" if trainer.head is BaseTrainer.head else "chunks",
            syncs_reference=getattr(config, "sync_ref_model", False),
            save_dtype=self.save_dtype,
            is_averaged=self.bema is not None,
        )
        return Workload(model, training)

    def trainer_config(self) -> Any:
        """Return the trainer's config with its defaults filled in, built without a device."""
        from burnish.training.train import config_for

        return config_for(self.trainer_class(), self.trainer, self.batch_size, use_cpu=True, bf16=False)

    def assumed_length(self, most: int | None) -> int:
        """Return the length to assume for rows that do not exist yet. `most` is the model's context length."""
        return min(most or DEFAULT_LENGTH, DEFAULT_LENGTH)

    def estimate_from_config(self, context: Context) -> Estimate:
        from burnish.kinds.workload import with_aux_models

        source = context.model(self.model)
        _, settings = self.with_choices(source, None)
        return with_aux_models(Estimate(workload=self.workload(source, None), settings=settings), self, context)

    def estimate_without_rows(self, job: "TrainingJob") -> Estimate:
        """Estimate memory and disk for rows of the assumed length, leaving out auxiliary models."""
        from burnish.kinds.workload import with_memory_estimate

        return with_memory_estimate(Estimate(), self.workload(job.source, None), job.hardware, job.resources)

    def estimate(
        self,
        job: "TrainingJob",
        rows: int,
        tokens: int,
        longest: int,
        batches: int,
        lengths: "RowLengths | None" = None,
        completion_tokens: float = 0,
    ) -> Estimate:
        """Estimate steps, memory and disk from the size of the data. `batches` counts those of one epoch."""
        from burnish.kinds.workload import with_memory_estimate
        from burnish.training.memory.workload import RowLengths

        size = DataSize(batches, completion_tokens)
        filled, settings = self.with_choices(job.source, size)
        estimate = Estimate(rows, tokens, count_steps(filled.checked_trainer(), size), settings=settings)
        workload = self.workload(job.source, lengths or RowLengths(tokens / rows, longest))
        return with_memory_estimate(estimate, workload, job.hardware, job.resources)

    def result(self, metrics: dict[str, float], out: Path | None = None) -> Result:
        """Return the stage's result, with its card and summary, for the metrics that training gave."""
        return training_result(self, metrics, out)


class OfflineStage(TrainingStage):
    """A stage that trains on completions that the dataset already holds."""

    token_format: ClassVar["TokenFormat"]  # how its rows are encoded

    max_length: PositiveInt | None = Field(
        None,
        description="The most tokens in one sequence. By default it is the model's context length, "
        "and at most 2,048 when packing.",
    )
    overlong: Literal["drop", "truncate"] = Field(
        "drop",
        description="What happens to a row that is longer than `max_length`. `drop` leaves it out, and `truncate` "
        "cuts off its end, stop token included.",
    )
    group_by_image: bool = Field(
        False,
        description="Shuffle images instead of rows, so that an image's rows meet in one step and its tokens are "
        "computed once. That is faster, but a step sees fewer distinct images.",
    )

    @model_validator(mode="after")
    def _check_grouping(self) -> Self:
        if self.group_by_image and (self.layout()[1] or "train_sampling_strategy" in self.trainer):
            raise ValueError("`group_by_image` sets the order of rows, as `packing` and a sampling strategy do")
        return self

    def inputs(self) -> list[Input]:
        return [*super().inputs(), Input(("data",), self.data, (Product.dataset,), self.dataset_type)]

    def layout(self) -> "tuple[Supervise, Packing | None]":
        """Return which tokens are supervised, and how rows are packed."""
        return "assistant", None

    def assumed_length(self, most: int | None) -> int:
        return self.max_length or super().assumed_length(most)

    def length_limit(self, most: int | None) -> int:
        """Return the most tokens that a row may have. `most` is the model's context length, if it states one."""
        _, packing = self.layout()
        if self.max_length or packing or not most:
            return self.assumed_length(most)
        return most

    def keeps_prompts_together(self) -> bool:
        """Return whether the shuffle keeps the rows of one prompt next to each other."""
        return False

    def trainer_arguments(self, encoded: "EncodedSplit") -> dict[str, Any]:
        """Return the keyword arguments that this kind's trainer gets besides the common ones."""
        return {}

    def data_facts(self, context: Context) -> dict[str, Any]:
        """Return what the manifest should record of the training rows. See `Result.facts`."""
        return {}

    def can_monitor(self) -> bool:
        """Return whether the stage measures its validation loss even without `validation`."""
        return self.defaults is not None  # a plugin's own trainer may be unable to validate

    def run(self, context: Context) -> Result:
        from burnish.training.label_check import check_labels, first_kept
        from burnish.training.train import train

        job = self.job(context)
        encoded, max_length = context.world.main_process_first(partial(encode_rows, self, context, job.encoder))
        size = self._size_of(encoded)
        job, settings = self.job_with_choices(job, size)
        if validation_stage := self.on_validation(context):
            held_out, _ = context.world.main_process_first(
                partial(encode_rows, validation_stage, context, job.encoder, "validation")
            )
            job = replace(job, held_out=held_out)
        elif monitored := context.world.main_process_first(partial(self._monitored_rows, context, job.encoder)):
            every = ceil((count_steps(self.checked_trainer(job.trainer), size) or 1) / _MONITORED_STEPS)
            job = replace(job, held_out=monitored, validation=Validation(every=every, keep="last"))
        dataset = encoded.dataset()
        first_row = dataset[0]
        probe_ids: list[int] = []
        for column in ("prompt_ids", "chosen_ids", "input_ids"):
            probe_ids += first_row.get(column, ())
        supervise, packing = self.layout()
        check = None
        if self.trainer_class().model_head == "language":
            cuts_rows = self.overlong == "truncate" or packing == "wrapped"
            expected = first_kept(self.records(context), job.encoder, supervise, max_length, cuts_rows)
            check = partial(check_labels, expected=expected) if expected else None
        metrics = train(job, self.trainer_class(), dataset, probe_ids, check, **self.trainer_arguments(encoded))
        counts = {
            "rows": encoded.rows,
            "tokens": encoded.tokens,
            "supervised_tokens": encoded.supervised_tokens,
            "rows_dropped": sum(encoded.dropped.values()),
            "rows_truncated": encoded.truncated,
        }
        result = self.result({**counts, **metrics}, context.out)
        images = {"has_images": True} if context.images.has_images else {}
        return replace(result, facts={"settings": settings, **images, **self.data_facts(context)})

    def _size_of(self, encoded: "EncodedSplit") -> DataSize:
        return DataSize(ceil(encoded.rows / self.batch_size), encoded.supervised_tokens / encoded.rows)

    def _monitored_rows(self, context: Context, encoder: "Encoder") -> "EncodedSplit | None":
        """Encode the validation rows on which a stage without `validation` is measured. Return None if it is not."""
        from burnish.data.store import count_rows

        limit = context.resources.monitor_rows
        if context.is_smoke or not (limit and self.can_monitor() and count_rows(context.path(self.data), "validation")):
            return None
        try:
            return encode_rows(self.model_copy(update={"limit": limit, "skip": 0}), context, encoder, "validation")[0]
        except UserError as error:
            context.reporter.note(f"The validation loss is not measured. {error}")
            return None

    def estimate_on_data(self, context: Context) -> Estimate:
        from burnish.kinds.workload import row_lengths_of, with_aux_models

        job = self.job(context)
        if self.data not in context.inputs:
            return self.estimate_from_config(context)
        self.on_validation(context)  # raises if there are no validation rows
        encoded, _ = encode_rows(self, context, job.encoder)
        lengths = row_lengths_of(encoded)
        batches, completion_tokens = self._size_of(encoded)
        estimate = self.estimate(
            job, encoded.rows, encoded.tokens, lengths.longest, batches, lengths, completion_tokens
        )
        if job.encoder.images:
            estimate = replace(estimate, notes=image_notes(encoded.prompt_tokens()))
        return with_aux_models(estimate, self, context)


class PairStage(OfflineStage):
    """A stage that trains on preference pairs, each a chosen and a rejected completion of one prompt."""

    dataset_type: ClassVar = "pairs"

    group_by_prompt: bool = Field(
        False,
        description="Shuffle prompts instead of pairs, so that a prompt's pairs meet in one step and the prompt is "
        "computed once. That is faster, but a step sees fewer distinct prompts.",
    )

    @model_validator(mode="after")
    def _check_order_is_set_once(self) -> Self:
        if self.group_by_prompt and "train_sampling_strategy" in self.trainer:
            raise ValueError("`group_by_prompt` and `trainer.train_sampling_strategy` both set the order; keep one")
        return self

    def keeps_prompts_together(self) -> bool:
        return self.group_by_prompt


def encode_rows(
    stage: OfflineStage, context: Context, encoder: "Encoder", split: str = "train"
) -> "tuple[EncodedSplit, int]":
    """Tokenise a split as the stage's settings say, and report what was dropped or cut.

    Return the encoded rows and the length limit that was applied.
    """
    from burnish.data.tokenization.dataset import encode_split
    from burnish.models.loading import context_length, load_config

    supervise, packing = stage.layout()
    model_limit = context_length(load_config(context.model(stage.model)))
    if model_limit and stage.max_length and stage.max_length > model_limit:
        raise SettingError(("max_length",), f"is {stage.max_length}, and the model takes at most {model_limit} tokens.")
    max_length = stage.length_limit(model_limit)
    encoded = encode_split(
        context.path(stage.data),
        split,
        encoder,
        token_format=stage.token_format,
        cache=context.cache / "tokens",
        max_length=max_length,
        overlong=stage.overlong,
        supervise=supervise,
        packing=packing,
        limit=stage.limit,
        skip=stage.skip,
        seed=context.seed,
        keyed=stage.keeps_prompts_together() or stage.group_by_image,
        keyed_by_image=stage.group_by_image,
    )
    _check_refusals(stage, context, encoded.faults, split)
    rows = "rows" if split == "train" else f"{split} rows"
    for reason, count in encoded.dropped.items():
        context.reporter.note(f"Dropped {count} {rows}, each because {reason}.")
    if encoded.truncated:
        context.reporter.note(f"Cut {encoded.truncated} {rows} to {max_length} tokens.")
    if split == "train" and _calls_undescribed_tools(context.path(stage.data)):
        context.reporter.note(
            "Some rows call tools and have no `tools` column, so the model learns without the tools' descriptions. "
            "A stage that plays episodes will show it those. Add them to the rows."
        )
    return encoded, max_length


def _calls_undescribed_tools(dataset: Path) -> bool:
    """Return whether one of the first training rows has a tool call and no `tools`."""
    from burnish.data.store import read_split

    rows = (row for row in islice(read_split(dataset, "train"), 200) if not row.get("tools"))
    sides = ("messages", "completion", "chosen")
    return any(turn.get("tool_calls") for row in rows for side in sides for turn in row.get(side) or ())


def _check_refusals(stage: OfflineStage, context: Context, faults: dict[str, int], split: str) -> None:
    """Raise if too many rows cannot be encoded at all. Rows dropped for their length do not count."""
    from burnish.data.store import count_rows

    rows = count_rows(context.path(stage.data), split) - stage.skip
    rows = min(rows, stage.limit or rows)
    count = sum(faults.values())
    if count > max(1, MOST_REFUSED * rows):
        raise SettingError(
            ("data",),
            f"is {stage.data}, and {count} of its {rows} rows cannot be encoded for {stage.model}, most because "
            f"{next(iter(faults))}. `burnish inspect FILE --model MODEL` shows which.",
        )


def training_result(stage: TrainingStage, metrics: dict[str, float], out: Path | None) -> Result:
    """Return a training stage's result, with its card and its one-line summary."""
    if stage.lora is None:
        trained = "every weight"
    elif stage.save == "model":
        trained = "LoRA, merged into `model/`"
    else:
        trained = "LoRA"
    table = markdown.table(("metric", "value"), ((name, f"{value:.6g}") for name, value in metrics.items()))
    card = (
        f"Trained from {markdown.escape(stage.model)} on {markdown.escape(stage.data)} ({trained}). "
        f"A `final/` metric is a mean over the last tenth of the steps, on training rows.\n\n{table}"
    )

    primary_metric = stage.trainer_class().primary_metric
    summary = f"{metrics['steps']} steps, {primary_metric} {metrics[f'final/{primary_metric}']:.3f}"
    if stage.validation:
        summary += f"; kept step {metrics['kept_step']}, at {metrics[f'validation/{primary_metric}']:.3f} on validation"
    elif "validation/loss" in metrics:
        summary += f"; validation loss {metrics['validation/initial_loss']:.3f} to {metrics['validation/loss']:.3f}"

    kept_steps = [folder.name for folder in out.glob("checkpoints/*")] if out else []
    if kept_steps:
        kept_steps.sort(key=lambda name: (len(name), name))  # step-9 before step-10
        also_kept = f"Also kept: {', '.join(kept_steps)}."
        card += f"\n\n{also_kept}"
        summary += f". {also_kept}"
    return Result(metrics, card, summary)
