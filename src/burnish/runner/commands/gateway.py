"""The web app of `burnish serve` without vLLM. Importing this imports torch.

`transformers serve` ignores some fields of a request, and knows no constraint. So this app stands in front of it. It
answers the requests that have images or need `n`, `response_format` or the model's own constraint, refuses what neither
can honour, and passes the rest on.
"""

import json
import secrets
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from burnish.data.images import IMAGES_FOLDER, ImageStore
from burnish.data.readers.cells import BadRow
from burnish.data.readers.images import ImageReader
from burnish.data.readers.normalize import RowNormalizer
from burnish.data.records import TEMPLATE_ARGS, Record, images_of
from burnish.data.sources import Source
from burnish.errors import BurnishError, UserError
from burnish.recipe.validation import validated
from burnish.runner.commands.local_model import LocalModel
from burnish.sampling.generation import CONSTRAINTS, Completion, Generation
from burnish.sampling.grammar import check_grammar

_CHAT = "/v1/chat/completions"
_MOST_COMPLETIONS = 128
_FEATURE_BYTES = 10**9
# With these values, a field asks for nothing. So does null.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "top_logprobs": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "modalities": ["text"],
    "tools": [],
    "stop": [],
}
# The fields that bear on a completion, and that `transformers serve` would ignore.
_IGNORED_UPSTREAM = (
    *_NEUTRAL.keys() - {"frequency_penalty", "tools", "stop"},
    *("audio", "functions", "function_call", "web_search_options"),
)
_DECODING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_HONOURED = (
    *("model", "messages", "n", "response_format", "max_tokens", "max_completion_tokens", "seed", *_DECODING),
    *("stream", "stream_options", "user", "metadata", "store", TEMPLATE_ARGS),
)


class RequestImages:
    """A temporary folder for the images of the requests that are under way, and a cache of their features."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / IMAGES_FOLDER
        self._folder.mkdir()
        self.store = ImageStore((self._folder,), folder / "features", _FEATURE_BYTES)
        self._in_use: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def read(self, fields: dict[str, Any]) -> Iterator[Record]:
        """Yield a request's prompt as a record. Its images are stored until the block ends."""
        with self._lock:
            try:
                row = RowNormalizer(Source(path="request"), images=ImageReader(store=self._folder)).record(fields)
                self._in_use.update(images_of(row))
            except BadRow as error:
                raise UserError(f"`messages` cannot be read: {error}") from error
            finally:
                for file in self._folder.iterdir():
                    if file.name not in self._in_use:
                        file.unlink()
        try:
            yield row
        finally:
            with self._lock:
                self._in_use -= Counter(images_of(row))


class Gateway:
    """Serves one model. `upstream` is the URL of `transformers serve`, or None if every request is answered here."""

    def __init__(
        self,
        name: str,
        model: LocalModel,
        generation: Generation,
        upstream: str | None,
        model_for_images: LocalModel,
        images: RequestImages,
    ) -> None:
        self.name = name
        self.model = model
        self.model_for_images = model_for_images
        self.images = images
        self.generation = generation.at_default_temperature(0)
        self.upstream = httpx.AsyncClient(base_url=upstream, timeout=None, trust_env=False) if upstream else None

    def app(self) -> Starlette:
        """Return the ASGI app."""
        return Starlette(routes=[Route("/{path:path}", self._handle, methods=["GET", "POST"])])

    async def _handle(self, request: Request) -> Response:
        try:
            return await self._respond(request)
        except BurnishError as error:
            is_users = isinstance(error, UserError)
            problem = {"message": str(error), "type": "invalid_request_error" if is_users else "server_error"}
            return JSONResponse({"error": problem}, 400 if is_users else 500)

    async def _respond(self, request: Request) -> Response:
        path = request.url.path.rstrip("/")
        is_completion = request.method == "POST" and path in (_CHAT, "/v1/completions", "/v1/responses")
        asked = _fields_asked(await request.body()) if is_completion else {}
        has_media = _has_media(asked)
        if has_media and path != _CHAT:
            raise UserError(f"Images are served only at {_CHAT}.")
        if (
            is_completion
            and path == _CHAT
            and (has_media or not self.upstream or asked.keys() & {"n", "response_format"})
        ):
            _refuse([name for name in asked if name not in _HONOURED])
            reply = await run_in_threadpool(self._chat, asked)
            if asked.get("stream"):
                return StreamingResponse(_as_events(reply), media_type="text/event-stream")
            return JSONResponse(reply)
        if self.upstream:
            _refuse([name for name in asked if name in _IGNORED_UPSTREAM])
            return await self._forward(self.upstream, request)
        if path == "/health":
            return JSONResponse({"status": "ok"})
        if path == "/v1/models":
            model = {"id": self.name, "object": "model", "created": 0, "owned_by": "burnish"}
            return JSONResponse({"object": "list", "data": [model]})
        raise UserError(f"{self.name} is served only at {_CHAT}, since it has a constraint or is a GGUF model.")

    @staticmethod
    async def _forward(upstream: httpx.AsyncClient, request: Request) -> Response:
        headers = {name: value for name, value in request.headers.items() if name != "host"}
        body = await request.body()
        onward = upstream.build_request(request.method, request.url.path, headers=headers, content=body)
        reply = await upstream.send(onward, stream=True)
        return StreamingResponse(
            reply.aiter_bytes(),
            reply.status_code,
            media_type=reply.headers.get("content-type"),
            background=BackgroundTask(reply.aclose),
        )

    def _chat(self, asked: dict[str, Any]) -> dict[str, Any]:
        """Answer a request for a chat completion. Each choice also has the model's `confidence`."""
        if asked.get("model", self.name) != self.name:
            raise UserError(f"This server has the model {self.name}, and not {asked['model']}.")
        n, seed = asked.get("n", 1), asked.get("seed", secrets.randbits(63))
        if type(n) is not int or not 1 <= n <= _MOST_COMPLETIONS or type(seed) is not int:
            raise UserError(f"`n` must be a whole number from 1 to {_MOST_COMPLETIONS}, and `seed` a whole number.")
        generation = self._generation_for(asked)
        with self.images.read({"prompt": asked.get("messages") or "", TEMPLATE_ARGS: asked.get(TEMPLATE_ARGS)}) as row:
            model = self.model_for_images if images_of(row) else self.model
            prompt = model.prompt(row, generation)
            rollouts = model.complete(prompt, generation, [(abs(seed), index) for index in range(n)])
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": rollout.response.reply},
                "finish_reason": "stop" if rollout.token_ids[-1] in self.model.encoder.stop_ids else "length",
                "confidence": Completion.of(rollout.token_ids).confidence,
            }
            for index, rollout in enumerate(rollouts)
        ]
        usage = {
            "prompt_tokens": len(prompt.token_ids),
            "completion_tokens": sum(len(one.token_ids) for one in rollouts),
        }
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.name,
            "choices": choices,
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def _generation_for(self, asked: dict[str, Any]) -> Generation:
        """Return the model's own settings, with the request's in their place. Its format replaces the constraint."""
        settings = self.generation.model_dump() | {name: asked[name] for name in _DECODING if name in asked}
        settings["max_new_tokens"] = asked.get(
            "max_completion_tokens", asked.get("max_tokens", settings["max_new_tokens"])
        )
        match asked.get("response_format"):
            case None:
                return validated(Generation, settings, "request")
            case {"type": "json_object"}:
                schema = {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                pass
            case other:
                raise UserError(
                    f"`response_format` is {other!r:.80}. Its type must be json_object, or json_schema with a schema."
                )
        generation = validated(Generation, settings | dict.fromkeys(CONSTRAINTS) | {"json_schema": schema}, "request")
        check_grammar(generation)
        return generation


def _fields_asked(body: bytes) -> dict[str, Any]:
    """Return those of a request's fields that ask for something."""
    try:
        fields = json.loads(body)
    except ValueError as error:
        raise UserError(f"The request is not JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise UserError("The request is not a JSON object.")
    return {name: value for name, value in fields.items() if value is not None and value != _NEUTRAL.get(name)}


def _has_media(asked: dict[str, Any]) -> bool:
    """Return whether a request has more than text. `transformers serve` would fetch any address or path in it."""
    messages = asked.get("messages") or asked.get("input")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"images": [_, *_]}:
                return True
            case {"content": list(parts)} if not all(map(_is_text, parts)):
                return True
    return False


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")


def _refuse(names: list[str]) -> None:
    if names:
        raise UserError(
            f"This server cannot honour `{'`, `'.join(names)}` in this request. `--engine vllm` can do more."
        )


def _as_events(reply: dict[str, Any]) -> Iterator[str]:
    """Yield a whole reply as a stream of one chunk."""
    choices = [{key.replace("message", "delta"): value for key, value in one.items()} for one in reply["choices"]]
    yield f"data: {json.dumps(reply | {'object': 'chat.completion.chunk', 'choices': choices})}\n\n"
    yield "data: [DONE]\n\n"
