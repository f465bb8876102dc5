"""Run a model on every row of a file, and write the rows again with its predictions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, field_validator

from burnish.core.reporter import Reporter
from burnish.core.settings import Resources
from burnish.data.records import FIELDS, TEMPLATE_ARGS
from burnish.data.sources import Source
from burnish.data.writers import Columns, Format, write_rows
from burnish.errors import Key, UserError
from burnish.evaluation.columns import sources_behind
from burnish.evaluation.lookup import evaluation_of
from burnish.kinds import constraints
from burnish.kinds.context import Context
from burnish.kinds.dataset import SMOKE_ROWS
from burnish.kinds.generating import check_sampler
from burnish.kinds.images import image_folders
from burnish.kinds.releases import model_inputs, with_champion
from burnish.kinds.stage import Input, Product, Result, Stage
from burnish.plugins import Use
from burnish.sampling.generation import LABELS, Completion, Generation
from burnish.scoring.agent_settings import AgentSettings
from burnish.system import markdown
from burnish.system.storage import digest

if TYPE_CHECKING:
    from burnish.data.readers.prompts import InputRow
    from burnish.data.tokenization.encoder import Encoder
    from burnish.scoring.functions import Rollout

# The columns that are added. One of the input's with such a name gets the prefix `original_`.
_ADDED = {"prediction": "", "confidence": 0.0, "error": ""}
_PROMPT_PARTS = ("prompt", "input", "system", "history", "messages", "tools", "image", "images")
_RECORD_FIELDS = {"tools", TEMPLATE_ARGS, *(name for names in FIELDS.values() for name in names)}


class Predict(AgentSettings, Stage):
    """Write each row of a file again, with a model's prediction and its confidence."""

    uses_device: ClassVar[bool] = True

    model: str = Field(min_length=1, description="The model, or a `promote` stage for its champion.")
    source: Source = Field(description="The file, folder or glob with the rows. A bare string is a path.")
    format: Format = Field("csv", description="The format of the output, which is `files/predictions.FORMAT`.")
    generation: Generation | None = Field(
        None, description="How to decode. By default it is as the model's evaluation, or the champion's gate, did."
    )
    data: str | None = Field(
        None,
        min_length=1,
        description="The dataset whose labels `choices: labels` means. By default, that of the model's evaluation.",
    )
    usual_columns: dict[str, str] | None = Field(
        None,
        description="Like the source's `columns`, but used only where the file has them. By default they are those "
        "with which the recipe reads prompts.",
    )

    @field_validator("source")
    @classmethod
    def _check_reads_every_row(cls, source: Source) -> Source:
        for name in ("hub", "where", "limit", "fraction", "weight", "into"):
            if getattr(source, name):
                raise ValueError(f"`predict` reads every row of a file, so its source takes no `{name}`")
        return source

    def wired(self, name: str, stages: Mapping[str, Stage]) -> Self:
        """Take the decoding and the tools from the model's evaluation, and the prompt's columns from the sources."""
        evaluation = evaluation_of(self.model, stages)
        is_release = self.model in stages and stages[self.model].needs_registry()
        generation = self.generation or (evaluation.generation if evaluation and not is_release else None)
        data = self.data or (evaluation.data if evaluation and generation and generation.choices == LABELS else None)
        usual = self.usual_columns
        if usual is None:
            datasets = [getattr(stages.get(self.model), "data", None), evaluation and evaluation.data]
            sources = sources_behind([name for name in datasets if isinstance(name, str)] or list(stages), stages)
            mappings = [source.columns for source in reversed(sources)]
            usual = {part: str(one[part]) for one in mappings for part in _PROMPT_PARTS if one.get(part)}
        changes: dict[str, Any] = {"generation": generation, "data": data, "usual_columns": usual or None}
        if evaluation and not self.is_multi_turn:
            changes |= {name: getattr(evaluation, name) for name in evaluation.agent_settings()}
        return self.model_copy(update=changes)

    def product(self) -> Product:
        return Product.files

    def inputs(self) -> list[Input]:
        inputs = model_inputs(self.model)
        if self.data:
            inputs.append(Input(("data",), self.data, (Product.dataset,), "prompts"))
        if self.source.stage:
            inputs.append(Input(("source", "stage"), self.source.stage, (Product.dataset, Product.files)))
        return inputs

    def files(self) -> dict[Key, str]:
        files = super().files() | constraints.files_of(self.generation or Generation()) | self.tool_files()
        if not self.source.stage:
            paths = {"path": self.source.path, "paired_with": self.source.paired_with}
            files |= {("source", setting): path for setting, path in paths.items() if path}
        return files

    def found_files(self, root: Path, cache: Path) -> dict[Key, str]:
        folders = image_folders(self.source, root, cache, self.usual_columns)
        return {("source", "path", index): folder for index, folder in enumerate(folders)}

    def plugin_uses(self) -> list[Use]:
        return [("shape", self.source.shape)] if self.source.shape else []

    def needs_verifying(self) -> bool:
        return bool(self.generation and self.generation.constraint())

    def verify(self, root: Path) -> None:
        constraints.verify(self.generation or Generation(), root)

    def extra_devices(self, resources: Resources, device_type: str) -> int:
        return check_sampler(resources, device_type)

    def run(self, context: Context) -> Result:
        """Read the file twice: to learn its columns and its longest prompt, and then to predict."""
        context, own_generation = with_champion(context, self.model)
        dataset = context.path(self.data) if self.data else None
        generation = self.generation or own_generation or Generation()
        generation = constraints.resolved(generation, context.root, dataset, context.is_smoke).at_default_temperature(0)
        job = _Prediction(self, context, generation)
        columns, longest = job.survey()
        file = context.out / "files" / f"predictions.{self.format}"
        file.parent.mkdir(parents=True, exist_ok=True)
        write_rows(file, self.format, columns, job.predicted_chunks(longest))

        summary = f"{job.total:,} {'row' if job.total == 1 else 'rows'}"
        if job.errors:
            summary += f", {job.errors.total():,} of them with an error"
            context.reporter.note(f"{summary}, which the column `error` gives. The first: {job.first_error}")
        if job.reused:
            context.reporter.note(f"Reused {job.reused:,} predictions that an earlier run had finished.")
        metrics = {"rows": job.total, "rows_unread": job.errors["unread"], "rows_cut_off": job.errors["cut off"]}
        return Result(metrics, f"{markdown.escape(self.model)} predicted {summary}.", summary)


@dataclass
class _ChunkReporter:
    """Shows a chunk's progress as part of the whole file's. The chunks' own notes would repeat."""

    whole: Reporter
    start: int
    total: int
    generated: int = 0

    def note(self, message: str) -> None: ...

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.generated += 1
        self.whole.progress(self.start + done, self.total, "rows")

    def metrics(self, values: Mapping[str, float], step: int) -> None: ...


class _Prediction:
    """One model's pass over one source. Only a chunk of rows is in memory at a time."""

    def __init__(self, stage: Predict, context: Context, generation: Generation) -> None:
        from burnish.models.loading import context_length, is_reward_model, load_config, load_encoder
        from burnish.scoring.tools import Toolbox

        self.stage = stage
        self.context = context
        self.generation = generation
        self.source = context.model(stage.model)
        config = load_config(self.source)
        if is_reward_model(config):
            raise UserError(
                f"{stage.model} is a reward model, which scores text and predicts none. Name a language model."
            )
        self.encoder: Encoder = load_encoder(self.source, context.chat_for(stage.model))
        self.new_tokens = constraints.most_tokens(generation, self.encoder)
        # A choice must fit whole. Any other completion is cut off at the context's end.
        self.limit = context_length(config)
        self.tools = (
            Toolbox.of(stage, context.root, context.resources.reward_timeout).schemas if stage.is_multi_turn else []
        )
        self.room = (self.limit or float("inf")) - (self.new_tokens if generation.choices else 1)
        self.root = context.path(stage.source.stage) if stage.source.stage else context.root
        self.total = self.reused = 0
        self.errors: Counter[str] = Counter()
        self.first_error: str | None = None

    def survey(self) -> tuple[Columns, int]:
        """Return the output's columns and the tokens of the longest prompt. Raise if no row has a prompt."""
        from burnish.data.readers.files import encoding_notes
        from burnish.data.readers.read import no_rows_error

        for note in encoding_notes(self.stage.source, self.root):
            self.context.reporter.note(note)
        columns, longest, error = Columns(), 0, None
        for row, token_ids in self._rows(self.context.reporter.note):
            self.total += 1
            columns.add(_kept(row.fields))
            longest = max(longest, len(token_ids))
            error = error or row.error
        if not longest:
            raise UserError(f"No row has a prompt. {error}") if error else no_rows_error(self.stage.source)
        columns.add(_ADDED)
        return columns, longest

    def predicted_chunks(self, longest: int) -> Iterator[list[dict[str, Any]]]:
        """Yield the output's rows. Each prediction is cached as it ends, so a run that is stopped loses none."""
        from burnish.kinds.episodes import local_policy, played_episodes
        from burnish.kinds.samplers import launcher_for, open_sampler
        from burnish.models.weight_files import stored_dtype
        from burnish.scoring.completions import COMPLETIONS_AT_ONCE, Prompt, generate_rollouts

        context, model, encoder = self.context, self.stage.model, self.encoder
        hardware = context.hardware().for_measuring(stored_dtype(self.source), context.resources.precision)
        machine = [context.device, str(hardware.dtype), context.resources.samples_with_vllm(context.device)]
        key = digest(
            context.content_id(model), encoder.stop_ids, self.generation.sampling(), *machine, *encoder.image_settings
        )
        cache = context.cache / "predictions" / key
        launcher = launcher_for(context, model, encoder, hardware)
        limit = self.stage.episode_length(longest + self.new_tokens, self.limit)
        with open_sampler(launcher, limit, context.watch) as sampler:
            rows, start = self._rows(), 0
            while chunk := list(islice(rows, COMPLETIONS_AT_ONCE)):
                prompts = [Prompt(row.prompt, token_ids) for row, token_ids in chunk if row.prompt]
                reporter = _ChunkReporter(context.reporter, start, self.total)
                if self.stage.is_multi_turn:
                    policy = local_policy(context, sampler, encoder, self.generation, limit, cache)
                    generated = played_episodes(replace(context, reporter=reporter), self.stage, policy, prompts, 1)
                else:
                    generated = generate_rollouts(
                        prompts, 1, sampler, self.generation, encoder, context.seed, cache, reporter, context.watch
                    )
                rollouts = iter([rollout for part in generated for rollout in part])
                yield [self._output_row(row, next(rollouts) if row.prompt else None) for row, _ in chunk]
                self.reused += 0 if self.stage.is_multi_turn else len(prompts) - reporter.generated
                start += len(chunk)

    def _rows(self, note: Callable[[str], None] = lambda _: None) -> "Iterator[tuple[InputRow, list[int]]]":
        """Yield each row with its prompt's tokens. One that the model cannot take has an error, and no prompt."""
        from burnish.data.readers.prompts import read_prompts
        from burnish.data.tokenization.encoder import Unencodable

        template, usual = self.encoder.prompt_template, self.stage.usual_columns or {}
        rows: Iterable[InputRow] = read_prompts(
            self.stage.source, self.root, template, usual, self.context.image_reader(), note
        )
        for row in islice(rows, SMOKE_ROWS if self.context.is_smoke else None):
            if row.prompt and self.stage.is_multi_turn:
                # An environment's `reset` reads the row's other columns.
                columns = {name: value for name, value in row.fields.items() if name not in _RECORD_FIELDS}
                row.prompt.update(columns | ({"tools": self.tools} if self.tools else {}))
            try:
                token_ids = self.encoder.prompt(row.prompt) if row.prompt else []
                if len(token_ids) > self.room:
                    raise Unencodable(f"its {len(token_ids):,} tokens leave no room for a completion")
                yield row, token_ids
            except Unencodable as error:
                yield row._replace(prompt=None, error=f"{row.place}: {error}."), []

    def _output_row(self, row: "InputRow", rollout: "Rollout | None") -> dict[str, Any]:
        prediction = confidence = None
        error = row.error
        if rollout:
            prediction = rollout.response.reply
            if not rollout.episode:
                confidence = float(f"{Completion.of(rollout.token_ids).confidence:.4g}")
            if rollout.fault:
                error = f"{row.place}: {rollout.fault}"
            elif not (rollout.token_ids[-1] in self.encoder.stop_ids or self.generation.fixed_length):
                error = f"{row.place}: the prediction was cut off after {len(rollout.token_ids)} tokens."
        if error:
            self.errors["cut off" if rollout else "unread"] += 1
            self.first_error = self.first_error or error
        return _kept(row.fields) | {"prediction": prediction, "confidence": confidence, "error": error}


def _kept(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the input's columns, renaming any that an added one would replace."""

    def free_name(name: str) -> str:
        return free_name(f"original_{name}") if name in _ADDED or name in fields else name

    return {free_name(name) if name in _ADDED else name: value for name, value in fields.items()}
