"""Have a model behind an endpoint complete a stage's prompts, and estimate what that will cost."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.data.image_files import data_url
from burnish.data.images import ImageStore
from burnish.data.records import IMAGES, Message, Record, normalise, parts_of, turn_text
from burnish.data.tokenization.encoder import Encoder
from burnish.kinds.context import Context
from burnish.sampling.endpoint import Endpoint
from burnish.sampling.endpoint_client import ChatRequest, EndpointClient, Reply, estimated_tokens
from burnish.sampling.generation import Generation
from burnish.scoring.completions import COMPLETIONS_AT_ONCE, Prompt
from burnish.scoring.functions import Rollout
from burnish.scoring.responses import Response
from burnish.system.storage import digest

_LONGEST_SIDE = 2048  # of an image that is sent, in pixels
_CODE_FENCE = re.compile(r"\s*```(?:json)?\s*(.*?)\s*```\s*", re.DOTALL)
# The tokens of a judge's instructions, besides the prompt and the completion.
_JUDGE_INSTRUCTIONS = 80


def client_for(context: Context, model: Endpoint) -> EndpointClient:
    """Return a client with the workspace's cache and the job's budget."""
    return EndpointClient(model, context.cache, context.scratch, context.resources, context.reporter.note)


def endpoint_rollouts(
    context: Context, model: Endpoint, prompts: Sequence[Prompt], n: int, generation: Generation, encoder: Encoder
) -> Iterator[list[Rollout]]:
    """Yield `n` rollouts for each prompt, a chunk at a time. `encoder` gives their tokens."""
    client = client_for(context, model)
    rows = [prompt.row for prompt in prompts for _ in range(n)]
    requests = chat_requests(context, model, rows, generation)
    refusals: list[str] = []

    def progress(end: int, still_open: int) -> None:
        context.reporter.progress(end - still_open, len(rows), "completions")

    size = max(1, COMPLETIONS_AT_ONCE // n) * n
    for start in range(0, len(rows), size):
        end = min(start + size, len(rows))
        # From one rank, so that the endpoint gets no more requests at once than the recipe allows.
        replies = context.world.broadcast(partial(client.ask, requests[start:end], partial(progress, end)))
        context.watch.check_inputs()
        refusals += [reply.refusal for reply in replies if reply.refusal]
        if refusals and end == len(rows):
            context.reporter.note(
                f"{model} refused {len(refusals)} of {len(rows)} requests. The first time, {refusals[0]}."
            )
        yield [
            rollout_of_reply(row, reply, generation, encoder)
            for row, reply in zip(rows[start:end], replies, strict=True)
        ]


def answering_note(context: Context, model: Endpoint, prompts: Sequence[Prompt], n: int, generation: Generation) -> str:
    """Say what completing the prompts will cost, without what is cached. Raise if the endpoint's key is missing."""
    client = client_for(context, model)
    rows = [prompt.row for prompt in prompts for _ in range(n)]
    requests = client.uncached(chat_requests(context, model, rows, generation)).values()
    if not requests:
        return f"All replies of {model} are cached, so it will be sent nothing."
    client.require_key()
    tokens = sum(estimated_tokens(request.body["messages"]) for request in requests)
    note = (
        f"It will send {len(requests):,} requests to {model}, with about {tokens:,} prompt tokens and at most "
        f"{len(requests) * generation.max_new_tokens:,} completion tokens."
    )
    return note + _against_budget(context, tokens)


def judging_note(context: Context, judge: Endpoint, prompts: Sequence[Prompt], questions: int, new_tokens: int) -> str:
    """Say what that many questions to a judge will cost at most. Raise if the endpoint's key is missing."""
    client_for(context, judge).require_key()
    each = fmean(estimated_tokens(prompt.row["prompt"]) for prompt in prompts) + new_tokens + _JUDGE_INSTRUCTIONS
    tokens = round(questions * each)
    note = f"It will send up to {questions:,} requests to the judge {judge}, with up to about {tokens:,} prompt tokens."
    return note + _against_budget(context, tokens)


def _against_budget(context: Context, tokens: int) -> str:
    budget = context.resources.token_budget
    return f" That is more than its `token_budget` of {budget:,}." if budget and tokens > budget else ""


def chat_requests(
    context: Context,
    model: Endpoint,
    rows: Sequence[Record],
    generation: Generation,
    draws: Sequence[tuple[int, ...]] = (),
) -> list[ChatRequest]:
    """Return a request for each row. At temperature 0, rows with the same prompt share one.

    `draws` tell apart the sampled replies to one prompt. By default they are counted.
    """
    settings: dict[str, Any] = {
        "max_completion_tokens": generation.max_new_tokens,
        "temperature": generation.temperature,
    }
    # Only those that the recipe sets, since some are not part of OpenAI's API.
    settings |= generation.model_dump(include={"top_p", "top_k", "min_p", "repetition_penalty"}, exclude_defaults=True)
    if generation.json_schema is not None:
        schema = {"name": "reply", "schema": generation.json_schema}
        settings["response_format"] = {"type": "json_schema", "json_schema": schema}
    is_greedy = (settings | model.args)["temperature"] == 0
    occurrences: Counter[str] = Counter()
    requests = []
    for index, row in enumerate(rows):
        body = {
            "messages": openai_messages(row["prompt"], model.system, context.chat.system, context.images),
            "tools": row.get("tools"),
        }
        occurrences[key := digest(body)] += 1
        draw = draws[index] if draws else (context.seed, occurrences[key])
        requests.append(ChatRequest(body | settings, () if is_greedy else draw))
    return requests


def openai_messages(
    prompt: list[Message],
    own_system: str | None = None,
    recipes_system: str | None = None,
    images: ImageStore | None = None,
) -> list[Message]:
    """Return a prompt in OpenAI's form, in which tool calls have ids and their arguments are text."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, turn in enumerate(prompt):
        message = {"role": turn["role"], "content": turn["content"]}
        if images and IMAGES in turn:
            message["content"] = [
                part if part["type"] == "text" else _image_part(images.path(part["name"])) for part in parts_of(turn)
            ]
        for number, call in enumerate(turn.get("tool_calls") or ()):
            function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
            unanswered.append(f"call_{index}_{number}")
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if turn["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        messages.append(message)
    if messages[0]["role"] == "system":
        # The row's own system prompt is part of its task, so a teacher's instructions come on top of it.
        system = "\n\n".join(filter(None, (own_system, messages.pop(0)["content"])))
    else:
        system = (recipes_system if own_system is None else own_system) or ""
    return [{"role": "system", "content": system}, *messages] if system else messages


def _image_part(file: Path) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(file, _LONGEST_SIDE)}}


def rollout_of_reply(row: Record, reply: Reply, generation: Generation, encoder: Encoder) -> Rollout:
    """Return an endpoint's reply as a rollout, with the tokens that `encoder` makes of it."""
    if reply.refusal:
        return Rollout(row, "", [], refusal=reply.refusal)
    text = _as_choice(reply.text, generation.choices) if isinstance(generation.choices, list) else reply.text
    if generation.json_schema is not None and (fenced := _CODE_FENCE.fullmatch(text)):
        text = fenced[1]
    turns, parsed = [], None
    with suppress(ValueError):  # a call whose arguments are not JSON is no call
        if calls := [(call["name"], json.loads(call["arguments"])) for call in reply.tool_calls]:
            tool_calls = Response("", library_calls=calls).tool_calls
            turns = [{"role": "assistant", "content": text, "tool_calls": tool_calls}]
            text = turn_text(turns[0])
            parsed = Response(text, tools=row.get("tools"), library_calls=calls)
    token_ids = encoder.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return Rollout(
        row, text, token_ids if reply.is_cut_off else [*token_ids, encoder.stop_ids[0]], turns, parsed=parsed
    )


def _as_choice(text: str, choices: list[str]) -> str:
    """Return the choice that a reply spells with other case, spacing, quotes or a full stop, or else the reply."""
    reply = Response.of_text(text).reply.strip()
    if reply in choices:
        return reply
    alike = [choice for choice in choices if _bare(choice) == _bare(reply)]
    return alike[0] if len(alike) == 1 else text


def _bare(text: str) -> str:
    return normalise(text).strip(" .*`'\"")
