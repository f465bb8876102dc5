"""Make training data from a model's own answers: the best against the worst, or the best alone."""

from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Literal, Self

from pydantic import PositiveInt, model_validator

from burnish.data.records import Record, Shape, as_context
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
    n: PositiveInt = 4
    keep: Literal["pairs", "best"] = "pairs"

    @model_validator(mode="after")
    def _answers_can_differ(self) -> Self:
        if self.keep == "pairs" and (self.n < 2 or self.generation.temperature == 0):
            raise ValueError("pairs need answers that differ, so `n` of 2 or more and a temperature above 0")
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
        from burnish.data.store import write_splits
        from burnish.models.loading import load_encoder
        from burnish.scoring.completions import rollout_row

        encoder = load_encoder(context.model(self.model), context.chat)
        prompts = self.prompts(context, self.model, encoder)
        scorer = self.scorer(context, prompts, encoder)
        answers, records = [], []
        dropped: Counter[str] = Counter()
        for group in self.scored_rollouts(context, encoder, prompts, scorer, self.n):
            answers += [rollout_row(*scored) for scored in group]
            scored = [(rollout, score.total) for rollout, score in group if score.total is not None]
            # Training would end a cut-off answer with a stop token, and teach the model to stop there.
            whole = [one for one in scored if one[0].token_ids[-1] in encoder.stop_ids and one[0].text.strip()]
            if context.is_smoke:
                # Two steps of training seldom give answers that stop or differ, and later stages need rows.
                first = group[0][0]
                records.append(
                    self._record(replace(first, text=f"{first.text} a"), replace(first, text=f"{first.text} b"))
                )
                continue
            if not whole:
                dropped["no answer was whole and scored"] += 1
                continue
            best, worst = max(whole, key=lambda one: one[1]), min(scored, key=lambda one: one[1])
            if self.keep == "pairs" and (best[1] <= worst[1] or best[0].text == worst[0].text):
                dropped["the answers tied"] += 1
                continue
            records.append(self._record(best[0], worst[0]))

        reasons = "; ".join(f"for {count}, {reason}" for reason, count in dropped.items())
        if not records:
            raise UserError(
                f"None of the {len(prompts)} prompts gave {self.keep}: {reasons}. Raise `n`, `generation.temperature` "
                "or `generation.max_new_tokens`, or use a reward with partial credit."
            )
        write_splits(context.out / "data", {"train": records})
        write_lines(context.out / "answers.jsonl", answers)
        reward = fmean(answer["reward"] for answer in answers if answer["reward"] is not None)
        metrics = {
            "prompts": len(prompts),
            "answers": len(answers),
            "rows_train": len(records),
            "reward": reward,
        }
        summary = f"{len(records)} rows from {len(prompts)} prompts" + (f" ({reasons})" if reasons else "")
        card = f"{summary}. {markdown.escape(self.model)} wrote the answers, and the stage's rewards ranked them."
        return Result(metrics | {"prompts_dropped": dropped.total()} | scorer.report(context.reporter), card, summary)

    def _record(self, best: "Rollout", worst: "Rollout") -> Record:
        rest = {name: value for name, value in best.row.items() if name != "prompt"}
        if self.keep == "best":
            return {**rest, "messages": as_context(best.row["prompt"]) + best.completion}
        return {**rest, "prompt": best.row["prompt"], "chosen": best.completion, "rejected": worst.completion}
