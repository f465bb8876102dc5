"""Make a dataset from a model's completions: the best against the worst, the best alone, or all of them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from operator import itemgetter
from os.path import commonprefix
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PositiveInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from burnish.data.labels import label_blocks
from burnish.data.records import LABELLED_BY, Message, Record, Shape, as_context, as_unfinished, images_of
from burnish.data.sources import Split
from burnish.errors import SettingError, UserError
from burnish.kinds.constraints import violation
from burnish.kinds.context import Context
from burnish.kinds.generating import InferenceStage
from burnish.kinds.resources import replica_context
from burnish.kinds.stage import Product, Result
from burnish.sampling.endpoint import Endpoint
from burnish.sampling.generation import Generation
from burnish.scoring.settings import Reward
from burnish.system import markdown
from burnish.system.storage import write_lines

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder
    from burnish.scoring.functions import Rollout
    from burnish.scoring.scorer import Score

    Group = list[tuple[Rollout, Score]]  # the completions of one prompt


class _NothingToKeep(Exception):
    """A prompt gives no row. The message says why."""


class Sample(InferenceStage):
    """Make a dataset from the completions of a model or an endpoint: all of them, or those that rewards pick."""

    rewards: list[Reward] = Field(
        default_factory=list,
        description="The rewards whose weighted sum ranks a prompt's completions. `keep: all` needs none.",
    )
    n: PositiveInt = Field(
        4, description="How many completions to generate for each prompt. With `keep: all`, the default is 1."
    )
    splits: list[Split] = Field(
        ["train"], min_length=1, description="The splits whose prompts are completed. Each row stays in its split."
    )
    keep: Literal["pairs", "best", "all"] = Field(
        "pairs",
        description="`pairs` keeps the best completion against the worst, and drops prompts whose completions tie. "
        "`best` keeps the best one as a demonstration. `all` keeps every distinct one, and is greedy if `n` is 1.",
    )
    min_reward: float | None = Field(
        None,
        description="Keep no completion whose reward is below this, except as a pair's rejected side. If unset, "
        "there is no such limit.",
    )

    @model_validator(mode="before")
    @classmethod
    def _label_once(cls, settings: Any) -> Any:
        return {"n": 1} | settings if isinstance(settings, dict) and settings.get("keep") == "all" else settings

    @model_serializer(mode="wrap")
    def _always_with_n(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A spec leaves out defaults, so `n: 4` with `keep: all` would be read back as 1."""
        return dump(self) | ({"n": self.n} if self.keep == "all" else {})

    @model_validator(mode="after")
    def _check_completions_can_differ(self) -> Self:
        if self.keep == "pairs" and (self.n < 2 or self.generation.temperature == 0):
            raise ValueError("pairs need completions that differ, so `n` of 2 or more and a temperature above 0")
        if self.min_reward is not None and not self.rewards:
            raise ValueError("`min_reward` needs `rewards`")
        if self.keep != "all" and not self.rewards:
            raise ValueError(f"`keep: {self.keep}` needs `rewards` to rank by. `keep: all` needs none")
        return self

    def decoding(self) -> Generation:
        is_labelling = self.keep == "all" and self.n == 1
        return self.generation.at_default_temperature(0.0) if is_labelling else super().decoding()

    def uses_input_names(self) -> bool:
        return self.keep == "all"  # each row names the model that labelled it

    def product(self) -> Product:
        return Product.dataset

    def outputs(self) -> list[str]:
        return ["data", "answers.jsonl"]

    def shapes(self) -> set[Shape]:
        return {Shape.pair if self.keep == "pairs" else Shape.demonstration}

    def run(self, context: Context) -> Result:
        replica = replica_context(context)
        return self._sample(replica) if replica else Result()

    def splits_read(self, context: Context) -> list[str]:
        from burnish.data.store import count_rows

        splits: list[str] = list(dict.fromkeys(self.splits))
        for split in splits:
            if not count_rows(context.path(self.data), split):
                raise SettingError(("splits",), f"has {split}, and {self.data} has no {split} rows.")
        return splits

    def _sample(self, context: Context) -> Result:
        from burnish.data.store import read_prompt_template, write_prompt_template, write_splits
        from burnish.models.loading import load_encoder
        from burnish.scoring.completions import rollout_row

        encoder = load_encoder(context.model(self.local_model), context.chat)
        by_split = {split: self.own_prompts(context, encoder, split) for split in self.splits_read(context)}
        prompts = [prompt for split_prompts in by_split.values() for prompt in split_prompts]
        splits = [split for split, split_prompts in by_split.items() for _ in split_prompts]
        scorer = self.scorer(context, prompts, encoder)
        generation = self.resolved(context, self.generation)
        lines = []  # of answers.jsonl
        records: dict[str, list[Record]] = {split: [] for split in by_split}
        dropped: Counter[str] = Counter()
        for group, split in zip(self.scored_rollouts(context, encoder, prompts, scorer, self.n), splits, strict=True):
            lines += [rollout_row(rollout, score) for rollout, score in group]
            try:
                records[split] += (
                    self._smoke_rows(group) if context.is_smoke else self._rows(group, encoder, generation)
                )
            except _NothingToKeep as reason:
                dropped[str(reason)] += 1

        reasons = "; ".join(f"for {count}, {reason}" for reason, count in dropped.items())
        counts = {split: len(rows) for split, rows in records.items()}
        if not any(counts.values()):
            raise UserError(f"None of the {len(prompts)} prompts gave {self._aim()}: {reasons}. {self._advice()}")
        write_splits(context.out / "data", records)
        names = (name for rows in records.values() for record in rows for name in images_of(record))
        context.images.copy_to(context.out / "data", names)
        write_prompt_template(context.out / "data", read_prompt_template(context.path(self.data)))
        write_lines(context.out / "answers.jsonl", lines)
        metrics: dict[str, float] = {"prompts": len(prompts), "answers": len(lines)}
        metrics |= {f"rows_{split}": count for split, count in counts.items()}
        if rewards := [line["reward"] for line in lines if line["reward"] is not None]:
            metrics["reward"] = fmean(rewards)
        metrics["prompts_dropped"] = dropped.total()
        if self.rewards:
            metrics |= scorer.report(context.reporter)
        summary = f"{sum(counts.values())} rows from {len(prompts)} prompts"
        if reasons:
            summary += f" ({reasons})"
        facts = {LABELLED_BY: {"model": self._author(), "rows": counts}}
        return Result(metrics, self._card(summary, records), summary, facts)

    def _rows(self, group: "Group", encoder: "Encoder", generation: Generation) -> list[Record]:
        """Return the rows that one prompt's completions give, or raise `_NothingToKeep`."""
        faults = [_fault(rollout, encoder.stop_ids, generation) for rollout, _ in group]
        sound = [(rollout, score.total) for (rollout, score), fault in zip(group, faults, strict=True) if not fault]
        marks = encoder.marks_for(group[0][0].row)
        record = partial(self._record, stop_ids=encoder.stop_ids, has_reasoning_field=bool(marks and marks.thought))
        if not sound and (self.keep == "all" or group[0][0].refusal):
            raise _NothingToKeep(faults[0])
        if self.min_reward is not None and sound:
            sound = [(rollout, reward) for rollout, reward in sound if reward is not None and reward >= self.min_reward]
            if not sound:
                raise _NothingToKeep("no completion reached `min_reward`")
        if self.keep == "all":
            distinct = {str(rollout.completion): (rollout, reward) for rollout, reward in sound}.values()
            return [record(one, one) | ({"reward": reward} if self.rewards else {}) for one, reward in distinct]

        finished = [(rollout, reward) for rollout, reward in sound if reward is not None]
        if not finished:
            raise _NothingToKeep("no completion was both finished and scored")
        best, best_reward = max(finished, key=itemgetter(1))
        scored = [(rollout, score.total) for rollout, score in group if score.total is not None]
        worst, worst_reward = min(scored, key=itemgetter(1))
        if self.keep == "pairs" and (best_reward <= worst_reward or best.completion == worst.completion):
            raise _NothingToKeep("the completions tied")
        return [record(best, worst)]

    def _smoke_rows(self, group: "Group") -> list[Record]:
        """Two steps of training seldom give completions that stop or differ, and later stages need rows."""
        first, _ = group[0]
        a, b = (
            replace(first, text=f"{first.text} {letter}", token_ids=first.token_ids or [0], turns=(), episode=None)
            for letter in "ab"
        )
        return [self._record(a, b, ())]

    def _author(self) -> str:
        """Return the name of the model that writes the completions. An endpoint's `label` would not identify it."""
        return self.model.name if isinstance(self.model, Endpoint) else self.model

    def _aim(self) -> str:
        return "a row" if self.keep == "all" else self.keep

    def _advice(self) -> str:
        if self.keep != "all":
            return (
                "Raise `n`, `generation.temperature` or `generation.max_new_tokens`, "
                "or use a reward with partial credit."
            )
        return "Raise `generation.max_new_tokens` if they are cut off. An endpoint's `system` says what to answer."

    def _card(self, summary: str, records: dict[str, list[Record]]) -> str:
        ranked = "" if self.keep == "all" else ", and the stage's rewards ranked them"
        blocks = [
            f"{markdown.escape(summary)}. These rows are model-labelled: {markdown.escape(self._author())} wrote the "
            f"completions{ranked}.",
            markdown.table(("split", "rows"), [(split, len(rows)) for split, rows in records.items()]),
        ]
        return "\n\n".join(blocks + label_blocks(lambda split: records.get(split, ())))

    def _record(
        self, best: "Rollout", worst: "Rollout", stop_ids: Collection[int], has_reasoning_field: bool = False
    ) -> Record:
        """Return a demonstration or a pair, with the other columns of the prompt's row.

        `has_reasoning_field` says that the chat template has a place for reasoning, so that it is stored apart.
        """

        def turns(rollout: "Rollout") -> list[Message]:
            if rollout.episode:
                return _episode_turns(rollout.episode.messages, has_reasoning_field)
            goes_on = self.generation.fixed_length and rollout.token_ids[-1] not in stop_ids
            messages = rollout.completion
            if has_reasoning_field and (response := rollout.response).reasoning:
                messages = [{"role": "assistant", "content": response.reply, "reasoning_content": response.reasoning}]
            return as_unfinished(messages) if goes_on else messages

        rest = {name: value for name, value in best.row.items() if name != "prompt"}
        if self.keep == "all" or isinstance(self.model, Endpoint):
            rest[LABELLED_BY] = self._author()
        if self.keep != "pairs":
            return {**rest, "messages": as_context(best.row["prompt"]) + turns(best)}
        prompt, chosen, rejected = best.row["prompt"], turns(best), turns(worst)
        if best.episode:
            # A pair has one turn on each side, so two episodes give the turn at which they part.
            shared = len(commonprefix([list(map(str, chosen)), list(map(str, rejected))]))  # noqa: RUF071
            parting = chosen[shared : shared + 1], rejected[shared : shared + 1]
            if (
                best.row["prompt"] != worst.row["prompt"]
                or [turn["role"] for side in parting for turn in side] != ["assistant"] * 2
            ):
                raise _NothingToKeep("the episodes did not part at a turn of the model's")
            prompt, (chosen, rejected) = prompt + chosen[:shared], parting
        return {**rest, "prompt": prompt, "chosen": chosen, "rejected": rejected}


def _episode_turns(messages: list[Message], has_reasoning_field: bool) -> list[Message]:
    """Return an episode's turns, with the reasoning of each in its text if the template has no other place for it."""
    if has_reasoning_field:
        return messages
    turns = [dict(turn) for turn in messages]
    for turn in turns:
        if reasoning := turn.pop("reasoning_content", None):
            turn["content"] = f"<think>{reasoning}</think>{turn['content']}"
    return turns


def _fault(rollout: "Rollout", stop_ids: Collection[int], generation: Generation) -> str | None:
    """Return why a completion is not fit to be trained on, or None if it is."""
    if rollout.refusal:
        return "the endpoint refused"
    if rollout.fault:
        return "the tools' process was lost"
    # Training would end a cut-off completion with a stop token, and teach the model to stop there.
    if not rollout.token_ids or not (generation.fixed_length or rollout.has_stopped(stop_ids)):
        return "the completion was cut off"
    reply = rollout.response.reply.strip()
    return violation(reply, generation) if reply else "the completion was empty"
