"""Generate completions for a list of prompts, and cache each as it finishes.

Neither a restart nor a change of the rewards then generates a completion again.
"""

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
from burnish.sampling.generation import Completion, Generation, Sampler, SampleRequest
from burnish.scoring.functions import Rollout
from burnish.scoring.responses import parse_response
from burnish.scoring.scorer import Score
from burnish.system.memo import Memo
from burnish.system.storage import digest

# For each rank. Completions are scored a chunk at a time, so that a faulty reward shows early.
COMPLETIONS_AT_ONCE = 1024
_SAVED_PARTS = ("reasoning", "reply", "is_finished", "has_one_first_block")


class Prompt(NamedTuple):
    """A row in the `prompts` form, with the tokens that the model is given."""

    row: Record
    token_ids: list[int]


def encode_prompts(
    records: Iterable[Record], encoder: Encoder, context_length: int | None, reporter: Reporter
) -> list[Prompt]:
    """Tokenise the records' prompts. One that cannot be encoded, or fills the context, is dropped with a note."""
    prompts = []
    dropped: Counter[str] = Counter()
    for record in records:
        (row,) = convert_record(record, "prompts")
        try:
            token_ids = encoder.prompt(row)
            if context_length is not None and len(token_ids) >= context_length:
                raise Unencodable(f"it leaves no room for a completion in the model's {context_length} tokens")
            prompts.append(Prompt(row, token_ids))
        except Unencodable as error:
            dropped[str(error)] += 1
    if not prompts:
        reasons = "; ".join(f"{count} were dropped because {reason}" for reason, count in dropped.items())
        raise UserError(f"No prompt is left: {reasons or 'check `limit`, `skip` and the size of the split'}.")
    for reason, count in dropped.items():
        reporter.note(f"Dropped {count} prompts, each because {reason}.")
    return prompts


def text_prompts(records: Iterable[Record]) -> list[Prompt]:
    """Return the records' prompts without tokens, as an endpoint takes them."""
    prompts = [Prompt(convert_record(record, "prompts")[0], []) for record in records]
    if not prompts:
        raise UserError("No prompt is left: check `limit`, `skip` and the size of the split.")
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
    """Yield `completions_each` rollouts for each prompt, in order, a chunk of whole prompts at a time.

    `kept` is the cache's folder, and must be used for this model and `generation` alone. The ranks divide each chunk's
    prompts among them, and each gets the whole chunk.
    """
    world = world or World()
    repeated = [prompt for prompt in prompts for _ in range(completions_each)]
    requests = sample_requests(repeated, seed)
    keys = [digest(*request)[:32] for request in requests]
    memo = Memo(kept / "answers.jsonl")
    completions = {index: _from_cache(memo.known[key]) for index, key in enumerate(keys) if key in memo.known}
    cached = len(completions)
    if cached:
        reporter.note(f"Reusing {cached} completions that an earlier run finished.")

    def on_finished(indices: list[int], position: int, token_ids: list[int]) -> None:
        completions[indices[position]] = token_ids
        memo.add(keys[indices[position]], {"tokens": token_ids, **vars(Completion.of(token_ids))})
        # The other ranks' progress is unknown here, so assume that they are as fast as this one.
        done = cached + (len(completions) - cached) * world.size
        reporter.progress(min(len(requests), done), len(requests), "completions")

    def complete(indices: Sequence[int]) -> list[list[int]]:
        missing = [index for index in indices if index not in completions]
        sampler([requests[index] for index in missing], generation, partial(on_finished, missing))
        return [completions[index] for index in indices]

    chunk_size = max(1, COMPLETIONS_AT_ONCE // completions_each) * completions_each * world.size
    for start in range(0, len(requests), chunk_size):
        chunk = range(start, min(len(requests), start + chunk_size))
        chunk_ids = world.share(chunk, complete, key=lambda index: index // completions_each)
        watch.check_inputs()
        yield [rollout_of(repeated[index], ids, encoder) for index, ids in zip(chunk, chunk_ids, strict=True)]


def _from_cache(stored: list[int] | dict[str, Any]) -> list[int]:
    """The first release stored only the tokens."""
    return Completion(**stored) if isinstance(stored, dict) else Completion(stored)


def rollout_of(prompt: Prompt, ids: list[int], encoder: Encoder) -> Rollout:
    """Decode and parse the tokens that a model generated after a prompt."""
    parsed = parse_response(encoder, prompt.row, prompt.token_ids, ids)
    return Rollout(prompt.row, encoder.answer(ids), ids, parsed=parsed)


def sample_requests(prompts: Sequence[Prompt], seed: int) -> list[SampleRequest]:
    """Return a request for each prompt, seeded by its text and by how often that has occurred so far.

    Equal prompts therefore get different completions, and a row's seed does not depend on unrelated rows.
    """
    occurrences: Counter[int] = Counter()
    requests = []
    for prompt in prompts:
        key = prompt_key(prompt.row)
        occurrences[key] += 1
        requests.append(SampleRequest(prompt.token_ids, (seed, key, occurrences[key])))
    return requests


def rollout_row(rollout: Rollout, score: Score) -> dict[str, Any]:
    """Return a scored rollout as a line of a stage's answers.jsonl."""
    line = {
        "prompt": rollout.row["prompt"],
        "answer": rollout.text,
        "tokens": len(rollout.token_ids),
        "reward": score.total,
        "scores": score.parts,
        "columns": extra_columns(rollout.row),
        "token_ids": list(rollout.token_ids),
    }
    if (response := rollout.response).reasoning is not None:
        line["parts"] = {name: getattr(response, name) for name in _SAVED_PARTS}
    if probabilities := Completion.of(rollout.token_ids).probabilities:
        # Rounded, since the last digits depend on which other rows were in the batch.
        line["probabilities"] = {choice: round(value, 4) for choice, value in probabilities.items()}
    if rollout.refusal:
        line["refusal"] = rollout.refusal
    if rollout.turns:
        line["turns"] = list(rollout.turns)
    if facts := rollout.episode:
        line["episode"] = {"messages": facts.messages + facts.unread} | {
            name: getattr(facts, name) for name in ("turns", "tool_calls", "tool_errors", "fault")
        }
    if "tools" in rollout.row:
        line["tools"] = rollout.row["tools"]
    return line
