"""What the training kinds have in common. Each declares only its data and its trainer."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from burnish import plugins
from burnish.core.settings import Resources, SaveDtype, Validation
from burnish.data.records import DatasetType
from burnish.data.store import count_rows
from burnish.data.tokenization.chat import Supervise
from burnish.data.tokenization.dataset import EncodedSplit, encode_split
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import SettingError, suggest
from burnish.kinds.context import Context, Location
from burnish.kinds.dataset import SMOKE_ROWS, DatasetStage
from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.resources import check_quantising, check_training
from burnish.kinds.stage import BASE, Estimate, Input, Product, Result
from burnish.models.loading import context_length, load_config
from burnish.system import markdown
from burnish.system.storage import read_json, write_json

if TYPE_CHECKING:
    from burnish.data.tokenization.dataset import EncodedSplit
    from burnish.data.tokenization.packing import Packing
    from burnish.data.tokenization.rows import TokenFormat
    from burnish.models.source import ModelSource
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload
    from burnish.training.trainer import BaseTrainer

# For packed rows, and for models that state no limit.
DEFAULT_LENGTH = 2048


class TrainingStage(DatasetStage):
    uses_device: ClassVar[bool] = True
    shares_work: ClassVar[bool] = True
    dataset_type: ClassVar[DatasetType]
    starts_from: ClassVar[tuple[Product, ...]] = (Product.model,)

    model: str = Field(BASE, min_length=1)
    batch_size: PositiveInt = 8
    trainer: dict[str, JsonValue] = Field(default_factory=dict)
    lora: dict[str, JsonValue] | None = None
    quantize: Literal["nf4", "fp4"] | None = None  # QLoRA: the frozen weights in 4 bits, while it trains
    validation: Validation | None = None
    keep_checkpoints: NonNegativeInt = 0  # evenly spaced steps, which stay as models
    save: Literal["model", "adapter"] = "model"
    save_dtype: SaveDtype = "auto"  # by default, that of the model from which it starts
    callbacks: list[str] = Field(default_factory=list)

    @field_validator("callbacks")
    @classmethod
    def _are_added(cls, names: list[str]) -> list[str]:
        for name in set(names) - (known := plugins.added("callback")).keys():
            raise ValueError(f"no plugin adds the callback {name}.{suggest(name, known)}")
        return names

    @field_validator("lora", "validation", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _has_an_adapter(self) -> Self:
        if self.save == "adapter" and self.lora is None:
            raise ValueError("`save: adapter` needs `lora`")
        if self.quantize and self.lora is None:
            raise ValueError("`quantize` needs `lora`, since quantised weights cannot be trained")
        return self

    @abstractmethod
    def method(self) -> "type[BaseTrainer]":
        """Import the trainer."""

    def trainer_class(self) -> "type[BaseTrainer]":
        """The kind's own, or what a plugin has made of that."""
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
        other = self.validation and self.validation.data
        held_out = [Input(("validation", "data"), other, (Product.dataset,), self.dataset_type)] if other else []
        return [*super().inputs(), Input(("model",), self.model, self.starts_from), *held_out]

    def outputs(self) -> list[str]:
        weights = ["adapter"] if self.save == "adapter" else ["model", *["adapter"] * (self.lora is not None)]
        return [*weights, *["checkpoints"] * bool(self.keep_checkpoints), "curves.json"]

    def main_output(self) -> str:
        return self.save

    def merges_into(self, output: str) -> str | None:
        return self.model if self.lora is not None and output != "model" else None

    def for_smoke(self) -> Self:
        """Whole batches, so that a lack of memory shows too."""
        rows = 2 * self.batch_size * int(str(self.trainer.get("steps_per_generation") or 1))
        changes = {
            "limit": min(self.limit or rows, rows),
            "trainer": self.trainer | {"max_steps": 2},
            "validation": self.validation and self.validation.model_copy(update={"limit": SMOKE_ROWS}),
        }
        return super().for_smoke().model_copy(update=changes)

    def moved(self, out: Path, inputs: Mapping[str, Location]) -> None:
        if self.lora is not None and self.save == "model":
            base, file = inputs[self.model], out / "adapter" / "adapter_config.json"
            write_json(file, read_json(file) | {"base_model_name_or_path": base.path or base.hub})

    def on_validation(self, context: Context) -> Self | None:
        """The stage as a reader of the rows on which it validates. None if it does not, or they are yet to be made."""
        from burnish.data.store import count_rows

        if self.validation is None or (data := self.validation.data or self.data) not in context.inputs:
            return None
        if not count_rows(context.path(data), "validation"):
            raise SettingError(
                ("validation",), f"needs validation rows, and {data} has none. Name a stage that has in `data`."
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
        if (size := resources.context_parallel) > 1:
            remarks.append(f"The engine spreads each pass's tokens over {size} ranks, packed or not.")
        return remarks

    def warm_up(self) -> None:
        self.trainer_class()

    def job(self, context: Context) -> "TrainingJob":
        from burnish.models.loading import load_encoder
        from burnish.training.job import TrainingJob

        source, found = context.model(self.model), context.inputs[self.model]
        is_merged_later = self.lora is not None and (self.save == "adapter" or self.keep_checkpoints)
        # A stage goes by its name, so that the adapter's bytes do not depend on where that stage's output lies.
        name = self.model if found.stage else str(found.hub or found.path)
        return TrainingJob(
            source=source,
            encoder=load_encoder(source, context.chat),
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
            base=(name, context.content_id(self.model) if is_merged_later else ""),
            # In a smoke run's two steps, a warm-up or tied rewards may leave the model as it was.
            must_learn=not context.is_smoke,
            callbacks=[plugins.added("callback")[name] for name in self.callbacks],
            quantize=self.quantize,
            world=context.world,
            save_dtype=self.save_dtype,
        )

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        """What it holds besides second models. Rows that are not known have the `assumed_length`."""
        from burnish.training.memory.model_dims import ModelDims, adapter_weights
        from burnish.training.memory.workload import RowLengths, TrainingWorkload, Workload
        from burnish.training.reference import LiveReference
        from burnish.training.trainer import BaseTrainer

        trainer, config = self.trainer_class(), self.trainer_config()
        model = ModelDims.of(source, trainer.model_head)
        assumed = trainer.sides * self.assumed_length(model.context)
        training = TrainingWorkload(
            batch=config.per_device_train_batch_size,
            rows=rows or RowLengths(assumed, assumed),
            optimiser=config.optim.value,
            adapter=None if self.lora is None else adapter_weights(source, trainer.model_head, self.lora),
            is_quantised=self.quantize is not None,
            has_reference=issubclass(trainer, LiveReference) and bool(getattr(config, "beta", True)),
            # A trainer that asks the engine's head for nothing calls the model's own.
            logits="whole" if trainer.head is BaseTrainer.head else "chunks",
            syncs_reference=getattr(config, "sync_ref_model", False),
            save_dtype=self.save_dtype,
        )
        return Workload(model, training)

    def trainer_config(self) -> Any:
        """Return the trainer's config with its defaults filled in, built without a device."""
        from burnish.training.train import config_for

        return config_for(self.trainer_class(), self.trainer, self.batch_size, use_cpu=True, bf16=False)

    def assumed_length(self, most: int | None) -> int:
        """Of a sequence that is yet to be made, for a model that takes `most` tokens."""
        return min(most or DEFAULT_LENGTH, DEFAULT_LENGTH)

    def estimate_from_config(self, context: Context) -> Estimate:
        from burnish.kinds.workload import with_aux_models

        return with_aux_models(Estimate(workload=self.workload(context.model(self.model), None)), self, context)

    def estimate_without_rows(self, job: "TrainingJob") -> Estimate:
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
    ) -> Estimate:
        from burnish.kinds.workload import with_memory_estimate
        from burnish.training.memory.workload import RowLengths

        config = self.trainer_config()
        steps = config.max_steps if config.max_steps > 0 else ceil(batches * config.num_train_epochs)
        work = self.workload(job.source, lengths or RowLengths(tokens / rows, longest))
        return with_memory_estimate(Estimate(rows, tokens, steps), work, job.hardware, job.resources)

    def result(self, metrics: dict[str, float], out: Path | None = None) -> Result:
        return training_result(self, metrics, out)


class OfflineStage(TrainingStage):
    """Trains on answers that the dataset holds."""

    token_format: ClassVar["TokenFormat"]

    max_length: PositiveInt | None = None
    overlong: Literal["drop", "truncate"] = "drop"

    def inputs(self) -> list[Input]:
        return [*super().inputs(), Input(("data",), self.data, (Product.dataset,), self.dataset_type)]

    def layout(self) -> "tuple[Supervise, Packing | None]":
        return "assistant", None

    def assumed_length(self, most: int | None) -> int:
        return self.max_length or super().assumed_length(most)

    def length_limit(self, most: int | None) -> int:
        _, packing = self.layout()
        return self.assumed_length(most) if self.max_length or packing or not most else most

    def keeps_prompts_together(self) -> bool:
        return False

    def trainer_arguments(self, encoded: "EncodedSplit") -> dict[str, Any]:
        return {}

    def run(self, context: Context) -> Result:
        from burnish.training.label_check import check_labels, first_kept
        from burnish.training.train import train

        job = self.job(context)
        encoded, max_length = context.world.main_process_first(partial(encode_rows, self, context, job.encoder))
        if reader := self.on_validation(context):
            held_out, _ = context.world.main_process_first(
                partial(encode_rows, reader, context, job.encoder, "validation")
            )
            job = replace(job, held_out=held_out)
        dataset = encoded.dataset()
        first = dataset[0]
        probe_ids = [token for name in ("prompt_ids", "chosen_ids", "input_ids") for token in first.get(name, ())]
        supervise, packing = self.layout()
        check = None
        if self.trainer_class().model_head == "language":
            cuts = self.overlong == "truncate" or packing == "wrapped"
            expected = first_kept(self.records(context), job.encoder, supervise, max_length, cuts)
            check = partial(check_labels, expected=expected) if expected else None
        metrics = train(job, self.trainer_class(), dataset, probe_ids, check, **self.trainer_arguments(encoded))
        counts = {
            "rows": encoded.rows,
            "tokens": encoded.tokens,
            "supervised_tokens": encoded.supervised_tokens,
        }
        lost = {"rows_dropped": sum(encoded.dropped.values()), "rows_truncated": encoded.truncated}
        return self.result({**counts, **lost, **metrics}, context.out)

    def estimate_on_data(self, context: Context) -> Estimate:
        from burnish.kinds.workload import row_lengths_of, with_aux_models

        job = self.job(context)
        if self.data not in context.inputs:
            return self.estimate_from_config(context)
        self.on_validation(context)
        encoded, _ = encode_rows(self, context, job.encoder)
        lengths, batches = row_lengths_of(encoded), ceil(encoded.rows / self.batch_size)
        estimate = self.estimate(job, encoded.rows, encoded.tokens, lengths.longest, batches, lengths)
        return with_aux_models(estimate, self, context)


class PairStage(OfflineStage):
    dataset_type: ClassVar = "pairs"

    group_by_prompt: bool = False

    @model_validator(mode="after")
    def _one_order(self) -> Self:
        if self.group_by_prompt and "train_sampling_strategy" in self.trainer:
            raise ValueError("`group_by_prompt` and `trainer.train_sampling_strategy` both set the order; keep one")
        return self

    def keeps_prompts_together(self) -> bool:
        return self.group_by_prompt


MOST_REFUSED = 0.05


def encode_rows(
    stage: "OfflineStage", context: Context, encoder: Encoder, split: str = "train"
) -> tuple[EncodedSplit, int]:
    supervise, packing = stage.layout()
    most = context_length(load_config(context.model(stage.model)))
    if most and stage.max_length and stage.max_length > most:
        raise SettingError(("max_length",), f"is {stage.max_length}, and the model takes at most {most} tokens.")
    max_length = stage.length_limit(most)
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
        keyed=stage.keeps_prompts_together(),
    )
    _check_refusals(stage, context, encoded.faults, split)
    rows = "rows" if split == "train" else f"{split} rows"
    for reason, count in encoded.dropped.items():
        context.reporter.note(f"Dropped {count} {rows}, each because {reason}.")
    if encoded.truncated:
        context.reporter.note(f"Cut {encoded.truncated} {rows} to {max_length} tokens.")
    return encoded, max_length


def _check_refusals(stage: "OfflineStage", context: Context, faults: dict[str, int], split: str) -> None:
    """Dropping long rows is a choice. Many rows that cannot be encoded at all are a fault."""
    rows = count_rows(context.path(stage.data), split) - stage.skip
    rows = min(rows, stage.limit or rows)
    if (count := sum(faults.values())) > max(1, MOST_REFUSED * rows):
        raise SettingError(
            ("data",),
            f"is {stage.data}, and {count} of its {rows} rows cannot be encoded for {stage.model}, most because "
            f"{next(iter(faults))}. `burnish inspect FILE --model MODEL` shows which.",
        )


def training_result(stage: "TrainingStage", metrics: dict[str, float], out: Path | None) -> Result:
    weights = (
        "every weight" if stage.lora is None else "LoRA, merged into `model/`" if stage.save == "model" else "LoRA"
    )
    kept = sorted((one.name for one in out.glob("checkpoints/*")), key=lambda name: (len(name), name)) if out else []
    figures = markdown.table(("figure", "value"), ((name, f"{value:.6g}") for name, value in metrics.items()))
    card = (
        f"Trained from {markdown.escape(stage.model)} on {markdown.escape(stage.data)} ({weights}). "
        f"A `final/` figure is a mean over the last tenth of the steps, on training rows.\n\n{figures}"
    )
    primary_metric = stage.trainer_class().primary_metric
    summary = f"{metrics['steps']} steps, {primary_metric} {metrics[f'final/{primary_metric}']:.3f}"
    if stage.validation:
        summary += f"; kept step {metrics['kept_step']}, at {metrics[f'validation/{primary_metric}']:.3f} on validation"
    also = f" Also kept: {', '.join(kept)}." if kept else ""
    return Result(metrics, f"{card}\n\n{also}".rstrip(), summary + (f".{also}" if kept else ""))
