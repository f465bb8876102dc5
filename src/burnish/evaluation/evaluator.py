"""Measure one model as an evaluation's settings say. Importing this imports torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

from burnish.data.records import Record, Shape, answer_text, can_convert, convert_record, prompt_key, shape_of
from burnish.data.tokenization import encoder
from burnish.engine.likelihood import LikelihoodScorer, count_targets
from burnish.engine.probe import try_attach_engine
from burnish.errors import SettingError, UserError, suggest, under
from burnish.evaluation.benchmarks import Harness
from burnish.evaluation.stages import LONGER_WINS, PAIR_ACCURACY, UNREADABLE, WIN_RATE, ModelEvaluation
from burnish.evaluation.win_rate import pairwise_results, win_share
from burnish.kinds.context import Context
from burnish.kinds.stage import ORIGIN
from burnish.metrics.measurement import BENCHMARKS, Measurement, Series, pass_at, row_id
from burnish.models.hardware import release_unused_models
from burnish.models.loading import (
    context_length,
    fit_to_tokenizer,
    is_reward_model,
    load_config,
    load_encoder,
    load_model,
)
from burnish.scoring.completions import rollout_row
from burnish.scoring.functions import Rollout
from burnish.scoring.memo import Memo
from burnish.system.storage import digest

# A split's name, and an answer to one of its prompts.
ScoredRollouts = tuple[str, Rollout]


class Evaluator:
    def __init__(self, stage: ModelEvaluation, context: Context) -> None:
        self.stage, self.context, self.note = stage, context, context.reporter.note
        self.source = context.model(stage.model)
        self.encoder = load_encoder(self.source, context.chat_for(stage.model))
        self.splits = stage.splits_read(context)
        self.found = Measurement(groups={column: {} for column in stage.by})

    def take(self) -> Measurement:
        stage = self.stage
        if stage.by:
            stage.check_columns(self.context)
        if is_reward_model(load_config(self.source)):
            self._pairs()
            return self.found
        if not stage.metric_names():
            raise SettingError(
                (), f"measures nothing of {stage.model}. Give it rewards, metrics, a judge or benchmarks."
            )
        answered = self._answers() if stage.needs_completions() else []
        if stage.judge:
            self._duels(answered)
        if "loss" in stage.metrics:
            self._loss()
        if "kl" in stage.metrics:
            self._divergence(answered)
        self._benchmarks()
        order = stage.metric_names()
        self.found.scores = {
            split: {name: self.found.scores[split][name] for name in order if name in self.found.scores[split]}
            for split in (*self.splits, BENCHMARKS)
            if split in self.found.scores
        }
        return self.found

    def _add(self, split: str, metric: str, row: Record, value: float, is_cost: bool = False) -> None:
        self.found.series(split, metric, is_cost).add(key := row_id(row), prompt_key(row), value)
        for column, values in self.found.groups.items():
            values[key] = str(row.get(column, ""))

    def _rows(self) -> Iterator[tuple[str, Record]]:
        return ((split, record) for split in self.splits for record in self.stage.records(self.context, split))

    def _answers(self) -> list[ScoredRollouts]:
        stage, context, answered = self.stage, self.context, []
        asked = [
            (split, one) for split in self.splits for one in stage.prompts(context, stage.model, self.encoder, split)
        ]
        scorer = stage.scorer(context, prompts := [prompt for _, prompt in asked], self.encoder)
        groups = stage.scored_rollouts(context, self.encoder, prompts, scorer, stage.n)
        for group, (split, prompt) in zip(groups, asked, strict=True):
            for rollout, score in group:
                answered.append((split, rollout))
                line = {"model": stage.model, "split": split, "row": row_id(prompt.row), **rollout_row(rollout, score)}
                self.found.answers.append(line)
                own = {"length": len(rollout.token_ids), "stops": rollout.token_ids[-1] in self.encoder.stop_ids}
                for metric, value in (score.parts | {name: own[name] for name in own if name in stage.metrics}).items():
                    if value is not None:
                        self._add(split, metric, prompt.row, value)
            for name, k in stage.passes().items():
                scores = [score.parts.get(stage.rewards[0].metric) for _, score in group]
                if len(failed := [score < 1 for score in scores if score is not None]) >= k:
                    self._add(split, name, prompt.row, pass_at(k, failed))
        if stage.rewards:
            scorer.report(context.reporter)
        for reward in stage.rewards:
            if not any(reward.metric in measured for measured in self.found.scores.values()):
                raise UserError(f"The reward {reward.metric} scored none of the {len(answered)} answers.")
        return answered

    def _duels(self, answered: Sequence[ScoredRollouts]) -> None:
        results = pairwise_results(self.stage, self.context, [rollout for _, rollout in answered])
        for index, share in results.items():
            split, rollout = answered[index]
            self._add(split, UNREADABLE, rollout.row, share is None, is_cost=True)
            self.found.answers[index]["scores"] = self.found.answers[index]["scores"] | {WIN_RATE: share}
            if share is not None:
                self._add(split, WIN_RATE, rollout.row, share)

    def _loss(self) -> None:
        limit, kept, left_out = context_length(load_config(self.source)), [], 0
        if (is_split := self.context.resources.tensor_parallel > 1) and limit:
            limit -= 1  # vLLM adds a token to what it scores
        for split, record in self._rows():
            if not can_convert(shape_of(record), "demonstrations"):
                raise SettingError(("metrics",), f"has loss, and {self.stage.data} has rows without an answer.")
            try:
                sequences = self.encoder.demonstration(convert_record(record, "demonstrations")[0])
            except encoder.Unencodable:
                sequences = []
            if sequences and all(len(one.input_ids) <= (limit or len(one.input_ids)) for one in sequences):
                kept.append((split, _as_prompt(record), sequences))
            else:
                left_out += 1
        if not kept:
            raise SettingError(("metrics",), f"has loss, and {self.stage.model} can read none of the rows whole.")
        if left_out:
            self.note(f"The loss leaves out {left_out} rows that the model cannot read whole.")
        read = self._losses_by_vllm if is_split else self._reader(self.stage.model).losses
        losses = iter(self._shared("loss", [one for *_, sequences in kept for one in sequences], read))
        for split, row, sequences in kept:
            total = sum(next(losses) for _ in sequences)
            self._add(split, "loss", row, total / sum(map(count_targets, sequences)), is_cost=True)

    def _losses_by_vllm(self, sequences: Sequence[encoder.TokenSequence]) -> Iterator[float]:
        plan = self.stage.vllm_plan(self.context, self.stage.model, self.encoder)
        sampler = plan.start_scoring(max(len(one.input_ids) for one in sequences) + 1)
        assert sampler is not None, "a split model has no other sampler"
        with closing(sampler):
            for one, reply in zip(sequences, sampler.score([one.input_ids for one in sequences]), strict=True):
                scored = zip(reply.log_probs, one.labels[1:], strict=True)
                yield -sum(log_prob for log_prob, label in scored if label != encoder.IGNORED)

    def _shared(
        self, what: str, items: Sequence[encoder.TokenSequence], read: Callable[[Any], Iterator[float]]
    ) -> list[float]:
        def with_progress(own: Sequence[encoder.TokenSequence]) -> list[float]:
            found = []
            for value in read(own):
                found.append(value)
                self.context.reporter.progress(len(found), len(own), what)
            return found

        return self.context.world.share(items, with_progress)

    def _divergence(self, answered: Sequence[ScoredRollouts]) -> None:
        if ORIGIN not in self.context.inputs:
            self.note(f"{self.stage.model} has no kl, since no stage here trained it from another model.")
            return
        sequences = []
        for _, rollout in answered:
            prompt, answer = self.encoder.prompt(rollout.row), list(rollout.token_ids)
            sequences.append(encoder.TokenSequence(prompt + answer, [encoder.IGNORED] * len(prompt) + answer))
        totals = self._shared(
            "kl", sequences, partial(self._reader(self.stage.model).divergences, self._reader(ORIGIN))
        )
        for (split, rollout), total in zip(answered, totals, strict=True):
            self._add(split, "kl", rollout.row, total / len(rollout.token_ids), is_cost=True)

    def _pairs(self) -> None:
        if not self.splits or any(shape_of(record) is not Shape.pair for _, record in self._rows()):
            raise SettingError(
                ("data",), f"must hold preference pairs, to measure the reward model {self.stage.model}."
            )
        model, rows = self.stage.reward_model(self.context, self.stage.model), list(self._rows())
        sides = [Rollout(row, answer_text(row[side][-1]), ()) for _, row in rows for side in ("chosen", "rejected")]
        scores = model(sides, {})
        for index, (split, row) in enumerate(rows):
            if (chosen := scores[2 * index]) is not None and (rejected := scores[2 * index + 1]) is not None:
                self._add(split, PAIR_ACCURACY, row, win_share(chosen, rejected))
                self._add(
                    split, LONGER_WINS, row, win_share(len(sides[2 * index].text), len(sides[2 * index + 1].text))
                )
        if not self.found.scores:
            raise SettingError(("data",), f"has no pair that {self.stage.model} can read whole.")
        if None in scores:
            self.note(f"Pairs are left out for {scores.count(None)} answers that the model cannot read whole.")

    def _benchmarks(self) -> None:
        stage, context = self.stage, self.context
        vllm, indices = stage.vllm_plan(context, stage.model, self.encoder), range(len(stage.benchmarks))
        with closing(Harness(partial(self._load, stage.model), vllm, context.root, context.seed)) as harness:
            # The harness takes a task whole, so the ranks share the tasks.
            found = context.world.share(indices, lambda own: [self._benchmark(harness, index) for index in own])
        for benchmark, series in zip(stage.benchmarks, found, strict=True):
            self.found.scores.setdefault(BENCHMARKS, {})[benchmark.name] = series

    def _benchmark(self, harness: Harness, index: int) -> Series:
        stage, context, benchmark = self.stage, self.context, self.stage.benchmarks[index]
        context.reporter.progress(index, len(stage.benchmarks), benchmark.name)
        memo = Memo(
            context.cache / "benchmarks" / f"{digest(context.content_id(stage.model), self.encoder.digest)}.jsonl"
        )
        files = [context.file_id(file) for file in (*benchmark.files(), *stage.deps)]
        machine = [context.device, version("lm_eval"), *stage.precision_key(context, stage.model)]
        if context.resources.samples_with_vllm(context.device):
            machine.append("vllm")
        settings = benchmark.model_dump(exclude={"metric", "label", "allow_code_execution"})
        key = digest(settings, files, context.seed, *machine)
        with under("benchmarks", index):
            if key not in memo.known:
                metrics = harness.run(benchmark)
                context.watch.check_inputs()
                memo.add(key, {name: asdict(series) for name, series in metrics.items()})
            known = memo.known[key]
            if (metric := benchmark.metric or next(iter(known))) not in known:
                raise SettingError(("metric",), f"is {metric}, which the task lacks.{suggest(metric, known)}")
        return Series(**known[metric])

    def _load(self, name: str) -> Any:
        release_unused_models()
        source, hardware = self.context.model(name), self.stage.hardware_for(self.context, name)
        model = load_model(source, "language", hardware.dtype, hardware.device)
        fit_to_tokenizer(model, load_encoder(source, self.context.chat_for(name)))
        return model

    def _reader(self, name: str) -> LikelihoodScorer:
        model = self._load(name)
        engine = try_attach_engine(model, self.context.reporter) if self.context.resources.shared_prefix else None
        return LikelihoodScorer(model, engine, 2 * self.context.hardware().batch_tokens)


def _as_prompt(record: Record) -> Record:
    """With the `solution`, by which a breakdown may go."""
    return record | convert_record(record, "prompts")[0] if can_convert(shape_of(record), "prompts") else record
