"""Make training data from a model's own completions: the best against the worst, or the best alone."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from burnish.data.records import Message, Record, Shape, as_context, as_unfinished
from burnish.errors import UserError
from burnish.kinds.context import Context
from burnish.kinds.generating import InferenceStage
from burnish.kinds.resources import replica_context
from burnish.kinds.stage import Product, Result
from burnish.system import markdown
from burnish.system.storage import write_lines

if TYPE_CHECKING:
    from burnish.scoring.functions import Rollout


class Sample(InferenceStage):
    """Make a dataset from a model's own completions, ranked by rewards. All rows go to its train split."""

    n: PositiveInt = Field(4, description="How many completions to generate for each prompt.")
    keep: Literal["pairs", "best"] = Field(
        "pairs",
        description="`pairs` keeps the best completion against the worst, and drops prompts whose completions tie. "
        "`best` keeps the best one as a demonstration.",
    )

    @model_validator(mode="after")
    def _check_completions_can_differ(self) -> Self:
        if self.keep == "pairs" and (self.n < 2 or self.generation.temperature == 0):
            raise ValueError("pairs need completions that differ, so `n` of 2 or more and a temperature above 0")
        return self

    def uses_input_names(self) -> bool:
        return False

    def product(self) -> Product:
        return Product.dataset

    def outputs(self) -> list[str]:
        return ["data", "answers.jsonl"]

    def shapes(self) -> set[Shape]:
        return {Shape.pair if self.keep == "pairs" else Shape.demonstration}

    def run(self, context: Context) -> Result:
        replica = replica_context(context)
        return self._sample(replica) if replica else Result()

    def _sample(self, context: Context) -> Result:
        from burnish.data.store import read_prompt_template, write_prompt_template, write_splits
        from burnish.models.loading import load_encoder
        from burnish.scoring.completions import rollout_row

        encoder = load_encoder(context.model(self.model), context.chat)
        prompts = self.prompts(context, self.model, encoder)
        scorer = self.scorer(context, prompts, encoder)
        lines = []  # of answers.jsonl
        records = []
        dropped: Counter[str] = Counter()
        for group in self.scored_rollouts(context, encoder, prompts, scorer, self.n):
            lines += [rollout_row(rollout, score) for rollout, score in group]
            if context.is_smoke:
                # Two steps of training seldom give completions that stop or differ, and later stages need rows.
                first, _ = group[0]
                records.append(
                    self._record(replace(first, text=f"{first.text} a"), replace(first, text=f"{first.text} b"), ())
                )
                continue
            scored = [(rollout, score.total) for rollout, score in group if score.total is not None]
            # Training would end a cut-off completion with a stop token, and teach the model to stop there.
            finished = [
                (rollout, reward)
                for rollout, reward in scored
                if (self.generation.fixed_length or rollout.token_ids[-1] in encoder.stop_ids)
                and rollout.response.reply.strip()
            ]
            if not finished:
                dropped["no completion was both finished and scored"] += 1
                continue
            best, best_reward = max(finished, key=itemgetter(1))
            worst, worst_reward = min(scored, key=itemgetter(1))
            if self.keep == "pairs" and (best_reward <= worst_reward or best.text == worst.text):
                dropped["the completions tied"] += 1
                continue
            marks = encoder.marks_for(best.row)
            records.append(self._record(best, worst, encoder.stop_ids, bool(marks and marks.thought)))

        reasons = "; ".join(f"for {count}, {reason}" for reason, count in dropped.items())
        if not records:
            raise UserError(
                f"None of the {len(prompts)} prompts gave {self.keep}: {reasons}. Raise `n`, `generation.temperature` "
                "or `generation.max_new_tokens`, or use a reward with partial credit."
            )
        write_splits(context.out / "data", {"train": records})
        write_prompt_template(context.out / "data", read_prompt_template(context.path(self.data)))
        write_lines(context.out / "answers.jsonl", lines)
        metrics = {
            "prompts": len(prompts),
            "answers": len(lines),
            "rows_train": len(records),
            "reward": fmean(line["reward"] for line in lines if line["reward"] is not None),
            "prompts_dropped": dropped.total(),
        }
        summary = f"{len(records)} rows from {len(prompts)} prompts"
        if reasons:
            summary += f" ({reasons})"
        card = f"{summary}. {markdown.escape(self.model)} wrote the completions, and the stage's rewards ranked them."
        return Result(metrics | scorer.report(context.reporter), card, summary)

    def _record(
        self, best: "Rollout", worst: "Rollout", stop_ids: Collection[int], has_reasoning_field: bool = False
    ) -> Record:
        """Return a demonstration or a pair, with the other columns of the prompt's row.

        `has_reasoning_field` says that the chat template has a place for reasoning, so that it is stored apart.
        """

        def turns(rollout: "Rollout") -> list[Message]:
            goes_on = self.generation.fixed_length and rollout.token_ids[-1] not in stop_ids
            messages = rollout.completion
            if has_reasoning_field and (response := rollout.response).reasoning:
                messages = [{"role": "assistant", "content": response.reply, "reasoning_content": response.reasoning}]
            return as_unfinished(messages) if goes_on else messages

        rest = {name: value for name, value in best.row.items() if name != "prompt"}
        if self.keep == "best":
            return {**rest, "messages": as_context(best.row["prompt"]) + turns(best)}
        return {**rest, "prompt": best.row["prompt"], "chosen": turns(best), "rejected": turns(worst)}
