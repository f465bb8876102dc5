"""Have a model answer prompts, keeping finished answers so that neither a restart nor a new scorer makes them again."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from burnish.core.reporter import Reporter
from burnish.core.watch import Watch
from burnish.core.world import World
from burnish.data.records import Record, convert_record, extra_columns, prompt_key
from burnish.data.tokenization.encoder import Encoder, Unencodable
from burnish.errors import UserError
from burnish.sampling.generation import Generation, Sampler, SampleRequest
from burnish.scoring.functions import Rollout
from burnish.scoring.memo import Memo
from burnish.scoring.scorer import Score
from burnish.system.storage import digest

# Scored a chunk at a time, so that a faulty reward shows early.
COMPLETIONS_AT_ONCE = 1024


class Prompt(NamedTuple):
    row: Record
    token_ids: list[int]


def encode_prompts(
    records: Iterable[Record], encoder: Encoder, context_length: int | None, reporter: Reporter
) -> list[Prompt]:
    prompts = []
    dropped: Counter[str] = Counter()
    for record in records:
        (row,) = convert_record(record, "prompts")
        try:
            token_ids = encoder.prompt(row)
            if context_length is not None and len(token_ids) >= context_length:
                raise Unencodable(f"it leaves no room for an answer in the model's {context_length} tokens")
            prompts.append(Prompt(row, token_ids))
        except Unencodable as error:
            dropped[str(error)] += 1
    if not prompts:
        reasons = "; ".join(f"{count} were dropped because {reason}" for reason, count in dropped.items())
        raise UserError(f"No prompt is left: {reasons or 'check `limit`, `skip` and the size of the split'}.")
    for reason, count in dropped.items():
        reporter.note(f"Dropped {count} prompts, each because {reason}.")
    return prompts


def generate_rollouts(
    prompts: Sequence[Prompt],
    completions_each: int,
    sampler: Sampler,
    generation: Generation,
    encoder: Encoder,
    seed: int,
    kept: Path,
    reporter: Reporter,
    watch: Watch,
    world: World | None = None,
) -> Iterator[list[Rollout]]:
    """The answers in order, a chunk of whole prompts at a time. `kept` is for this model and `generation` alone."""
    asked = [prompt for prompt in prompts for _ in range(completions_each)]
    # Rows with one prompt get different answers, and a row's seed does not depend on the rows around it.
    repeats: Counter[int] = Counter()
    requests = []
    for row, token_ids in asked:
        repeats[key := prompt_key(row)] += 1
        requests.append(SampleRequest(token_ids, (seed, key, repeats[key])))
    memo, keys = Memo(kept / "answers.jsonl"), [digest(*request)[:32] for request in requests]
    answers = {index: memo.known[key] for index, key in enumerate(keys) if key in memo.known}
    if answers:
        reporter.note(f"Going on after the {len(answers)} answers that an earlier run finished.")

    def finished(wanted: list[int], index: int, token_ids: list[int]) -> None:
        answers[wanted[index]] = token_ids
        memo.add(keys[wanted[index]], token_ids)
        # Of the other ranks' answers nothing is known yet, and they come about as fast.
        reporter.progress(min(len(asked), known + (len(answers) - known) * ranks.size), len(asked), "answers")

    def answer(own: Sequence[int]) -> list[list[int]]:
        wanted = [index for index in own if index not in answers]
        sampler([requests[index] for index in wanted], generation, partial(finished, wanted))
        return [answers[index] for index in own]

    ranks, known = world or World(), len(answers)
    size = max(1, COMPLETIONS_AT_ONCE // completions_each) * completions_each * ranks.size
    for start in range(0, len(asked), size):
        chunk = range(start, min(len(asked), start + size))
        found = ranks.share(chunk, answer, key=lambda index: index // completions_each)
        watch.check_inputs()
        yield [Rollout(asked[index].row, encoder.answer(ids), ids) for index, ids in zip(chunk, found, strict=True)]


def rollout_row(rollout: Rollout, score: Score) -> dict[str, Any]:
    """A line of a stage's answers.jsonl."""
    return {
        "prompt": rollout.row["prompt"],
        "answer": rollout.text,
        "tokens": len(rollout.token_ids),
        "reward": score.total,
        "scores": score.parts,
        "columns": extra_columns(rollout.row),
        "token_ids": list(rollout.token_ids),
        **({"turns": list(rollout.turns)} if rollout.turns else {}),
        **({"tools": rollout.row["tools"]} if "tools" in rollout.row else {}),
    }
