"""The one client for models behind an endpoint: teachers, evaluated models and judges.

Every reply is cached as it arrives, so that no request is paid for twice.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from burnish.core.settings import Resources
from burnish.data.records import Message
from burnish.errors import BurnishError, Interrupted, UserError
from burnish.sampling.endpoint import Endpoint
from burnish.system.memo import Memo
from burnish.system.retries import with_retries
from burnish.system.secrets import redact
from burnish.system.storage import digest

_TIMEOUT_SECONDS = 300
# With these, a server turns down one request, as for its content filter or its context's length.
_REFUSALS = (400, 413, 422)
# If at least this many requests are refused, and more than are answered, the fault is in the settings.
_MANY_REFUSALS = 10
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")  # values of `finish_reason`
_IMAGE_TOKENS = 1000
_CHARACTERS_PER_TOKEN = 4


class ChatRequest(NamedTuple):
    """One request for a chat completion."""

    body: dict[str, Any]  # without the model's name and the endpoint's `args`
    draw: tuple[int, ...] = ()  # tells apart requests with one body that are each to get a reply of their own


class Reply(NamedTuple):
    """What an endpoint answered. The fields' names are stored."""

    text: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()  # each with `name`, and `arguments` as JSON text
    is_cut_off: bool = False
    refusal: str | None = None  # why there is no answer


def estimated_tokens(messages: Sequence[Message]) -> int:
    """Guess how many tokens a server's own tokenizer makes of some messages."""
    tokens = 0
    for message in messages:
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"text": content}]
        tokens += 4 + sum(
            len(part["text"]) // _CHARACTERS_PER_TOKEN if "text" in part else _IMAGE_TOKENS for part in parts
        )
    return tokens


class Usage:
    """The requests and tokens that a job has paid for. They are kept in its scratch folder, which outlasts a kill."""

    def __init__(self, scratch: Path) -> None:
        self._counts = Memo(scratch / "endpoint-usage.jsonl").known

    @classmethod
    def of_job(cls, scratch: Path) -> dict[str, int]:
        """Return a job's counts, or nothing if it has asked no endpoint."""
        return cls(scratch).counts() if (scratch / "endpoint-usage.cache").exists() else {}

    def counts(self) -> dict[str, int]:
        """Return the numbers of `requests`, `prompt_tokens` and `completion_tokens`."""
        return {
            name: self._counts.get(name, 0, retry=True) for name in ("requests", "prompt_tokens", "completion_tokens")
        }

    def add(self, prompt_tokens: int, completion_tokens: int) -> None:
        """Count one request."""
        with self._counts.transact(retry=True):
            added = zip(self.counts().items(), (1, prompt_tokens, completion_tokens), strict=True)
            for (name, count), more in added:
                self._counts[name] = count + more

    def tokens(self) -> int:
        """Return the number of tokens, in prompts and completions together."""
        counts = self.counts()
        return counts["prompt_tokens"] + counts["completion_tokens"]


class EndpointClient:
    """Sends chat requests to one endpoint, a few at a time, within the job's budget."""

    def __init__(
        self, model: Endpoint, cache: Path, scratch: Path, resources: Resources, note: Callable[[str], None]
    ) -> None:
        self.model = model
        self.resources = resources
        self._scratch = scratch
        self._memo = Memo(cache / "endpoints" / f"{digest(model.endpoint.rstrip('/'), model.name)}.jsonl")
        self._note = note
        self._noted: set[str] = set()
        self._outcomes: Counter[bool] = Counter()  # by whether the request was refused

    def require_key(self) -> str | None:
        """Return the API key, if the endpoint has one. Raise if its variable is not set."""
        variable = self.model.key_variable
        if variable and not os.environ.get(variable):
            raise UserError(f"The `key_variable` of {self.model} is {variable}, which is not set.")
        return os.environ[variable].strip() if variable else None

    def uncached(self, requests: Sequence[ChatRequest]) -> dict[str, ChatRequest]:
        """Return the distinct requests that have no cached reply, by their keys."""
        return {key: request for request in requests if (key := self._key(request)) not in self._memo.known}

    def ask(self, requests: Sequence[ChatRequest], progress: Callable[[int], None] = lambda _: None) -> list[Reply]:
        """Return the replies in order. `progress` is told how many requests are still open."""
        missing = self.uncached(requests)
        keys = list(map(self._key, requests))
        replies = {key: Reply(**self._memo.known[key]) for key in keys if key not in missing}
        for reply in sorted(replies.values(), key=lambda reply: reply.refusal is not None):
            self._count(reply)
        if missing:
            replies |= self._fetch_all(missing, progress)
        return [replies[key] for key in keys]

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        body = {"model": self.model.name} | request.body | self.model.args
        if "max_tokens" in self.model.args:  # the older name, which some servers still want
            body.pop("max_completion_tokens", None)
        return {name: value for name, value in body.items() if value is not None}

    def _key(self, request: ChatRequest) -> str:
        body = self._body(request)
        # As text, since the order of a schema's properties matters and `digest` ignores it.
        return digest(body, str(body.get("response_format")), request.draw)

    def _fetch_all(self, requests: dict[str, ChatRequest], progress: Callable[[int], None]) -> dict[str, Reply]:
        usage, is_over = Usage(self._scratch), threading.Event()
        post = self._connect()
        pool = ThreadPoolExecutor(self.resources.concurrent_requests)
        replies: dict[str, Reply] = {}
        waits = True
        try:
            keys = {pool.submit(self._fetch, post, *item, usage, is_over): item[0] for item in requests.items()}
            for future in as_completed(keys):
                replies[keys[future]] = reply = future.result()
                self._count(reply)
                progress(len(requests) - len(replies))
        except (Interrupted, KeyboardInterrupt):
            waits = False
            raise
        finally:
            # After an error, the requests under way are paid for already, so their replies are worth the wait.
            is_over.set()
            pool.shutdown(wait=waits, cancel_futures=True)
        return replies

    def _count(self, reply: Reply) -> None:
        self._outcomes[reply.refusal is not None] += 1
        refused, answered = self._outcomes[True], self._outcomes[False]
        if reply.refusal and refused >= _MANY_REFUSALS and refused > answered:
            advice = " If it rejects a field, remove that with a null in `args`, as in `args: {temperature: null}`."
            raise UserError(
                f"{self.model} refused {refused} of {refused + answered} requests. The last time, {reply.refusal}."
                + (advice if reply.refusal.startswith("it answered") else "")
            )

    def _connect(self) -> Callable[[dict[str, Any]], Any]:
        """Return a function that posts a request's body, and returns the server's JSON."""
        from openai import Omit, OpenAI

        # Without these, the library would send the user's OPENAI_ variables to a server that they are not meant for.
        key = self.require_key()
        headers: dict[str, Any] = {"Authorization": f"Bearer {key}" if key else Omit()}
        if self.model.key_variable != "OPENAI_API_KEY":
            headers |= {"OpenAI-Organization": Omit(), "OpenAI-Project": Omit()}
        # `with_retries` does the retrying, since it announces each pause.
        client = OpenAI(base_url=self.model.endpoint, api_key=key or "none", max_retries=0, timeout=_TIMEOUT_SECONDS)
        return lambda body: client.post("chat/completions", body=body, cast_to=object, options={"headers": headers})

    def _fetch(
        self,
        post: Callable[[dict[str, Any]], Any],
        key: str,
        request: ChatRequest,
        usage: Usage,
        is_over: threading.Event,
    ) -> Reply:
        """Send one request, count its tokens and cache its reply. This runs in a thread."""
        from openai import APIStatusError

        budget = self.resources.token_budget
        if budget and (spent := usage.tokens()) >= budget:
            raise UserError(
                f"The stage has used {spent:,} tokens of endpoints, and `resources.token_budget` is {budget:,}. "
                "Raise that to go on. The replies so far are kept."
            )

        def send() -> Any:
            if is_over.is_set():
                raise Interrupted("The stage is ending.")
            return post(self._body(request))

        failure = None
        try:
            data = with_retries(send, f"reach {self.model.endpoint}", self._note_once, is_over.wait)
        except APIStatusError as error:
            problem = redact(f"answered {error.status_code}: {' '.join(error.response.text.split())[:300]}")
            if error.status_code in _REFUSALS:
                return Reply(refusal=f"it {problem}")  # which cost nothing, so the next run may ask again
            raise UserError(f"The endpoint {self.model.endpoint} {problem}") from error
        except BurnishError as error:
            failure = f"{error} The replies so far are kept."
        if failure:
            # Raised outside `except`, so that it has no network error as its cause. That would retry the whole stage.
            raise BurnishError(failure)

        try:
            reply = _read_reply(data["choices"][0])
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"The endpoint {self.model.endpoint} sent a reply that is not a chat completion: {data!r:.200}"
            ) from error
        if data["choices"][0].get("finish_reason") in _BROKEN_OFF:
            reply = Reply(refusal="it broke the reply off")  # not cached, so the next run may ask again
        else:
            self._memo.add(key, reply._asdict())
        usage.add(*self._tokens(data.get("usage") or {}, request, reply))
        return reply

    def _tokens(self, counted: dict[str, Any], request: ChatRequest, reply: Reply) -> tuple[int, int]:
        if counted.get("prompt_tokens") is not None and counted.get("completion_tokens") is not None:
            return counted["prompt_tokens"], counted["completion_tokens"]
        self._note_once(f"{self.model} does not count its tokens, so they are estimated from the texts' length.")
        return estimated_tokens(request.body["messages"]), estimated_tokens([{"content": reply.text}])

    def _note_once(self, message: str) -> None:
        """Leave out repeats, since the threads meet a rate limit together."""
        if message not in self._noted:
            self._noted.add(message)
            self._note(message)


def _read_reply(choice: dict[str, Any]) -> Reply:
    message = choice["message"]
    content = message.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    # Other types of part hold reasoning.
    text = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
    if choice.get("finish_reason") == "content_filter":
        return Reply(refusal="its content filter stopped the reply")
    if message.get("refusal") or any(part.get("type") == "refusal" for part in parts):
        return Reply(refusal="the model declined to answer")
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return Reply(text, calls, choice.get("finish_reason") == "length")
