"""Measure one model as an evaluation's settings say. Importing this imports torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from burnish.data.records import Record, Shape, can_convert, convert_record, prompt_key, shape_of, turn_text
from burnish.data.tokenization.encoder import IGNORED, TokenSequence, Unencodable
from burnish.engine.likelihood import LikelihoodScorer, count_targets
from burnish.engine.probe import try_attach_engine
from burnish.errors import SettingError, UserError, suggest, under
from burnish.evaluation.benchmarks import Harness
from burnish.evaluation.stages import KL_METRICS, LONGER_WINS, PAIR_ACCURACY, UNREADABLE, WIN_RATE, ModelEvaluation
from burnish.evaluation.win_rate import pairwise_results
from burnish.kinds.context import Context
from burnish.kinds.stage import ORIGIN
from burnish.metrics.classification import BY_CLASS, class_metrics, is_class_metric, needs_probabilities, predictions_of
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
from burnish.sampling.endpoint import Endpoint
from burnish.scoring.completions import Prompt, rollout_row
from burnish.scoring.functions import Rollout
from burnish.scoring.judges import win_share
from burnish.scoring.scorer import Score
from burnish.system.memo import Memo
from burnish.system.storage import digest

# A split's name, and a completion of one of its prompts.
ScoredRollouts = tuple[str, Rollout]


class Evaluator:
    """Computes every metric of an evaluation for one model, row by row."""

    def __init__(self, stage: ModelEvaluation, context: Context) -> None:
        self.stage = stage
        self.context = context
        self.note = context.reporter.note
        self.source = context.model(stage.local_model)
        self.encoder = load_encoder(self.source, context.chat_for(stage.local_model))
        self.splits = stage.splits_read(context)
        self.found = Measurement(groups={column: {} for column in stage.by})  # filled in by `measure`
        self.columns = stage.check_columns(context) if stage.by else {}

    def measure(self) -> Measurement:
        """Measure the model, and return its scores and its completions."""
        stage = self.stage
        if is_reward_model(load_config(self.source)):
            self._measure_pair_accuracy()
            return self.found
        if not stage.metric_names():
            raise SettingError(
                (), f"measures nothing of {stage.model}. Give it rewards, metrics, a judge or benchmarks."
            )
        rollouts = self._generate_and_score() if stage.needs_completions() else []
        if stage.judge:
            self._measure_win_rate(rollouts)
        if stage.classifies():
            self._measure_classes()
        if isinstance(stage.model, Endpoint):
            self.found.details["endpoint"] = stage.model.name
        if isinstance(stage.model, Endpoint) or self.source.gguf:
            self._note_what_needs_weights()
        else:
            if "loss" in stage.metrics:
                self._measure_loss()
            if stage.measures_kl():
                self._measure_kl(rollouts)
            self._run_benchmarks()
        self._sort_scores()
        return self.found

    def _note_what_needs_weights(self) -> None:
        stage = self.stage
        left_out = [name for name in stage.metrics if name in ("loss", *KL_METRICS)]
        left_out += [benchmark.name for benchmark in stage.benchmarks]
        if not self.found.scores:
            raise SettingError(
                (), f"measures nothing of {stage.model}, which can only answer prompts. Give it rewards."
            )
        if left_out:
            self.note(f"{stage.model} can only answer prompts, so it has no {' and no '.join(left_out)}.")

    def _measure_classes(self) -> None:
        """Record the metrics of a classifier, from the completions and their rows' solutions."""
        stage = self.stage
        names = list(filter(is_class_metric, stage.metrics))
        choices = stage.resolved(self.context, stage.generation).choices
        self.found.details["is_classifier"] = True
        for split in self.splits:
            predictions = predictions_of(self.found, split)
            if names and not predictions:
                raise SettingError(("metrics",), f"has {names[0]}, and no {split} row of {stage.data} has a label.")
            if choices and (unknown := [one.label for one in predictions if one.label not in choices]):
                self.note(
                    f"{len(unknown)} {split} rows have a label outside the choices, such as {unknown[0]!r:.60}, "
                    "so they cannot be answered correctly."
                )
            for name, series in class_metrics(predictions, names).items():
                self.found.scores.setdefault(split, {})[name] = series
        left_out = [name for name in names if needs_probabilities(name)]
        if left_out and not any("probabilities" in line for line in self.found.answers):
            self.note(f"{stage.model} gives no probability for each label, so it has no {' and no '.join(left_out)}.")

    def _sort_scores(self) -> None:
        """Put the splits and the metrics in the order in which the settings name them."""
        names = self.stage.metric_names()
        ordered = {}
        for split in (*self.splits, BENCHMARKS):
            if split in self.found.scores:
                metrics = self.found.scores[split]
                ordered[split] = {
                    metric: series
                    for name in names
                    for metric, series in metrics.items()
                    if metric == name or (name in BY_CLASS and metric.startswith(f"{name}/"))
                }
        self.found.scores = ordered

    def _add(self, split: str, metric: str, row: Record, value: float, is_cost: bool = False) -> None:
        """Record a metric's value for a row."""
        self.found.series(split, metric, is_cost).add(row_id(row), prompt_key(row), value)
        self._add_groups(row)

    def _add_groups(self, row: Record) -> None:
        """Record the row's value in each column of `by`."""
        for title, column in self.columns.items():
            self.found.groups[title][row_id(row)] = str(row.get(column, ""))

    def _rows(self) -> Iterator[tuple[str, Record]]:
        for split in self.splits:
            for record in self.stage.records(self.context, split):
                yield split, record

    def _generate_and_score(self) -> list[ScoredRollouts]:
        """Generate `n` completions for each prompt. Record their rewards, `length`, `stops` and pass@k."""
        stage, context = self.stage, self.context
        split_prompts: list[tuple[str, Prompt]] = []
        for split in self.splits:
            split_prompts += [(split, prompt) for prompt in stage.own_prompts(context, self.encoder, split)]
        prompts = [prompt for _, prompt in split_prompts]
        scorer = stage.scorer(context, prompts, self.encoder)

        rollouts = []
        groups = stage.scored_rollouts(context, self.encoder, prompts, scorer, stage.n)
        for group, (split, prompt) in zip(groups, split_prompts, strict=True):
            for rollout, score in group:
                rollouts.append((split, rollout))
                self._add_completion(split, prompt.row, rollout, score)
            self._add_pass_rates(split, prompt.row, [score for _, score in group])

        if stage.rewards:
            scorer.report(context.reporter)
        if scorer.agreement:
            self.found.details["agreement"] = scorer.agreement
        for reward in stage.rewards:
            if not any(reward.metric in metrics for metrics in self.found.scores.values()):
                raise UserError(f"The reward {reward.metric} scored none of the {len(rollouts)} completions.")
        return rollouts

    def _add_completion(self, split: str, row: Record, rollout: Rollout, score: Score) -> None:
        line = {"model": str(self.stage.model), "split": split, "row": row_id(row), **rollout_row(rollout, score)}
        self.found.answers.append(line)
        self._add_groups(row)
        if rollout.refusal:
            return
        values = dict(score.parts)
        if "length" in self.stage.metrics:
            values["length"] = sum(rollout.episode.loss_mask) if rollout.episode else len(rollout.token_ids)
        if "stops" in self.stage.metrics:
            values["stops"] = rollout.has_stopped(self.encoder.stop_ids)
        measured, verdict = self.stage.metric_names(), self._verdict(score)
        if "success" in measured and "success" not in values and (verdict is not None or rollout.fault):
            values["success"] = (verdict or 0) >= 1
        costs = [reward.metric for reward in self.stage.rewards if reward.weight < 0]
        for metric, value in values.items():
            if value is not None:
                self._add(split, metric, row, value, metric in costs)
        if facts := rollout.episode:
            counts = {"turns": facts.turns, "tool_errors": facts.tool_errors, "tool_crashes": bool(facts.fault)}
            for metric in [name for name in counts if name in measured and name not in values]:
                self._add(split, metric, row, counts[metric], is_cost=True)

    def _verdict(self, score: Score) -> float | None:
        """Return the reward that decides `success`: the last `all_of`, which follows its parts, or else the first."""
        combined = [reward.metric for reward in self.stage.rewards if reward.all_of]
        return score.parts.get(combined[-1]) if combined else next(iter(score.parts.values()), None)

    def _add_pass_rates(self, split: str, row: Record, scores: Sequence[Score]) -> None:
        """Record pass@k for one prompt. A completion passes if the first reward gives it at least 1."""
        for name, k in self.stage.passes().items():
            rewards = [score.parts.get(self.stage.rewards[0].metric) for score in scores]
            failed = [reward < 1 for reward in rewards if reward is not None]
            if len(failed) >= k:
                self._add(split, name, row, pass_at(k, failed))

    def _measure_win_rate(self, rollouts: Sequence[ScoredRollouts]) -> None:
        results = pairwise_results(self.stage, self.context, [rollout for _, rollout in rollouts])
        for index, share in results.items():
            split, rollout = rollouts[index]
            self._add(split, UNREADABLE, rollout.row, share is None, is_cost=True)
            line = self.found.answers[index]
            line["scores"] = line["scores"] | {WIN_RATE: share}
            if share is not None:
                self._add(split, WIN_RATE, rollout.row, share)

    def _measure_loss(self) -> None:
        """Record each row's mean cross-entropy over the tokens of its own completions."""
        uses_vllm = self.context.resources.tensor_parallel > 1
        limit = context_length(load_config(self.source))
        if uses_vllm and limit:
            limit -= 1  # vLLM adds a token to what it scores
        rows = self._encode_demonstrations(limit)
        compute = self._losses_by_vllm if uses_vllm else self._likelihood_scorer(self.stage.local_model).losses
        all_sequences = [sequence for _, _, sequences in rows for sequence in sequences]
        losses = iter(self._across_ranks("loss", all_sequences, compute))
        for split, row, sequences in rows:
            total = sum(next(losses) for _ in sequences)
            self._add(split, "loss", row, total / sum(map(count_targets, sequences)), is_cost=True)

    def _encode_demonstrations(self, limit: int | None) -> list[tuple[str, Record, list[TokenSequence]]]:
        """Return the split, the row and the sequences of each row that can be encoded in `limit` tokens."""
        rows = []
        left_out = 0
        for split, record in self._rows():
            if not can_convert(shape_of(record), "demonstrations"):
                raise SettingError(("metrics",), f"has loss, and {self.stage.data} has rows without a completion.")
            try:
                sequences = self.encoder.demonstration(convert_record(record, "demonstrations")[0])
            except Unencodable:
                sequences = []
            fits = not limit or all(len(sequence.input_ids) <= limit for sequence in sequences)
            if sequences and fits:
                rows.append((split, _as_prompt(record), sequences))
            else:
                left_out += 1
        if not rows:
            raise SettingError(("metrics",), f"has loss, and {self.stage.model} can read none of the rows whole.")
        if left_out:
            self.note(f"The loss leaves out {left_out} rows that the model cannot read whole.")
        return rows

    def _losses_by_vllm(self, sequences: Sequence[TokenSequence]) -> Iterator[float]:
        launcher = self.stage.vllm_launcher(self.context, self.stage.local_model, self.encoder)
        token_ids = [sequence.input_ids for sequence in sequences]
        sampler = launcher.start_scoring(max(map(len, token_ids)) + 1)
        assert sampler is not None, "a split model has no other sampler"
        with closing(sampler):
            for sequence, reply in zip(sequences, sampler.score(token_ids), strict=True):
                labelled = zip(reply.log_probs, sequence.labels[1:], strict=True)
                yield -sum(log_prob for log_prob, label in labelled if label != IGNORED)

    def _across_ranks(
        self, metric: str, sequences: Sequence[TokenSequence], compute: Callable[[Any], Iterator[float]]
    ) -> list[float]:
        """Return `compute`'s value for every sequence, with each rank computing a share of them."""

        def with_progress(share: Sequence[TokenSequence]) -> list[float]:
            values = []
            for value in compute(share):
                values.append(value)
                self.context.reporter.progress(len(values), len(share), metric)
            return values

        return self.context.world.share(sequences, with_progress)

    def _measure_kl(self, rollouts: Sequence[ScoredRollouts]) -> None:
        """Record each completion's KL divergence from the model that this one was trained from."""
        if ORIGIN not in self.context.inputs:
            self.note(f"{self.stage.model} has no kl, since no stage here trained it from another model.")
            return
        sequences = []
        for _, rollout in rollouts:
            prompt = self.encoder.prompt(rollout.row)
            completion = labels = list(rollout.token_ids)
            if rollout.episode:
                labels = np.where(rollout.episode.loss_mask, completion, IGNORED).tolist()
            sequences.append(TokenSequence(prompt + completion, [IGNORED] * len(prompt) + labels))
        model = self._likelihood_scorer(self.stage.local_model)
        origin = self._likelihood_scorer(ORIGIN)
        totals = self._across_ranks("kl", sequences, partial(model.divergences, origin))
        for (split, rollout), sequence, total in zip(rollouts, sequences, totals, strict=True):
            for name, value in (("kl", total / count_targets(sequence)), ("total_kl", total)):
                if name in self.stage.metrics:
                    self._add(split, name, rollout.row, value, is_cost=True)

    def _measure_pair_accuracy(self) -> None:
        """Record how often a reward model prefers the chosen side of a pair, and how often that side is longer."""
        if not self.splits or any(shape_of(record) is not Shape.pair for _, record in self._rows()):
            raise SettingError(
                ("data",), f"must hold preference pairs, to measure the reward model {self.stage.model}."
            )
        model = self.stage.reward_model(self.context, self.stage.local_model)
        rows = list(self._rows())
        sides = [Rollout(row, turn_text(row[side][-1]), ()) for _, row in rows for side in ("chosen", "rejected")]
        scores = model(sides, {})
        for index, (split, row) in enumerate(rows):
            chosen, rejected = sides[2 * index : 2 * index + 2]
            chosen_score, rejected_score = scores[2 * index : 2 * index + 2]
            if chosen_score is not None and rejected_score is not None:
                self._add(split, PAIR_ACCURACY, row, win_share(chosen_score, rejected_score))
                self._add(split, LONGER_WINS, row, win_share(len(chosen.text), len(rejected.text)))
        if not self.found.scores:
            raise SettingError(("data",), f"has no pair that {self.stage.model} can read whole.")
        if None in scores:
            self.note(f"The model cannot read {scores.count(None)} completions whole, so their pairs are left out.")

    def _run_benchmarks(self) -> None:
        stage, context = self.stage, self.context
        vllm = stage.vllm_launcher(context, stage.local_model, self.encoder)
        with closing(Harness(partial(self._load, stage.local_model), vllm, context.root, context.seed)) as harness:
            # The harness runs a task as a whole, so the ranks share out the tasks and not their rows.
            results = context.world.share(
                range(len(stage.benchmarks)), lambda indices: [self._run_benchmark(harness, index) for index in indices]
            )
        for benchmark, series in zip(stage.benchmarks, results, strict=True):
            self.found.scores.setdefault(BENCHMARKS, {})[benchmark.name] = series

    def _run_benchmark(self, harness: Harness, index: int) -> Series:
        """Return the chosen metric of a benchmark. All of its metrics are cached, so another choice runs nothing."""
        stage, context = self.stage, self.context
        benchmark = stage.benchmarks[index]
        context.reporter.progress(index, len(stage.benchmarks), benchmark.name)
        model_key = digest(context.content_id(stage.local_model), self.encoder.digest)
        memo = Memo(context.cache / "benchmarks" / f"{model_key}.jsonl")
        files = [context.file_id(file) for file in (*benchmark.files(), *stage.deps)]
        machine = [context.device, version("lm_eval"), *stage.precision_key(context, stage.local_model)]
        if context.resources.samples_with_vllm(context.device):
            machine.append("vllm")
        settings = benchmark.model_dump(exclude={"metric", "label", "allow_code_execution"})
        key = digest(settings, files, context.seed, *machine)
        with under("benchmarks", index):
            if key not in memo.known:
                metrics = harness.run(benchmark)
                context.watch.check_inputs()
                memo.add(key, {name: vars(series) for name, series in metrics.items()})
            known = memo.known[key]
            metric = benchmark.metric or next(iter(known))
            if metric not in known:
                raise SettingError(("metric",), f"is {metric}, which the task lacks.{suggest(metric, known)}")
        return Series(**known[metric])

    def _load(self, name: str) -> Any:
        release_unused_models()
        source = self.context.model(name)
        hardware = self.stage.hardware_for(self.context, name)
        model = load_model(source, "language", hardware.dtype, hardware.device)
        fit_to_tokenizer(model, load_encoder(source, self.context.chat_for(name)))
        return model

    def _likelihood_scorer(self, name: str) -> LikelihoodScorer:
        model = self._load(name)
        engine = try_attach_engine(model, self.context.reporter) if self.context.resources.shared_prefix else None
        return LikelihoodScorer(model, engine, 2 * self.context.hardware().batch_tokens)


def _as_prompt(record: Record) -> Record:
    """Add the columns that a row has when it is read as a prompt, since `by` may name `solution`."""
    if can_convert(shape_of(record), "prompts"):
        return record | convert_record(record, "prompts")[0]
    return record
