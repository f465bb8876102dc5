"""Load a finished model for `chat` and `serve`, to decode as an evaluation does. Importing this imports torch."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from burnish.core.settings import Resources
from burnish.core.watch import Watch
from burnish.data.images import ImageStore
from burnish.data.records import Message, Record
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder, Unencodable
from burnish.errors import UserError
from burnish.kinds.constraints import most_tokens
from burnish.kinds.samplers import open_sampler
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, load_config, load_encoder
from burnish.models.source import ModelSource
from burnish.runner.commands.models import FinishedModel
from burnish.runner.launch.devices import find_devices
from burnish.sampling.generation import Generation, Sampler, SampleRequest
from burnish.sampling.vllm.start import VllmLauncher
from burnish.scoring.completions import Prompt, rollout_of
from burnish.scoring.episodes import EpisodeRunner, TokenPolicy
from burnish.scoring.functions import Rollout

# llama.cpp reserves its cache in advance.
_GGUF_CONTEXT = 8192


class LocalModel:
    """A model that several threads may ask. Requests that wait together, with the same settings, share a batch."""

    def __init__(self, sampler: Sampler, encoder: Encoder, limit: int | None) -> None:
        self.encoder = encoder
        self._sampler = sampler
        self._limit = limit
        self._waiting: list[tuple[list[SampleRequest], Generation, Future[list[list[int]]]]] = []
        self._queue_lock, self._model_lock = threading.Lock(), threading.Lock()

    def prompt(self, row: Record, generation: Generation) -> Prompt:
        """Tokenise a row's prompt, or raise a `UserError` if the model cannot take it."""
        try:
            token_ids = self.encoder.prompt(row)
        except Unencodable as error:
            raise UserError(f"The conversation cannot be used: {error}.") from error
        needed = most_tokens(generation, self.encoder) if generation.choices else 1
        if self._limit and len(token_ids) + needed > self._limit:
            raise UserError("The conversation is too long for the model's context.")
        return Prompt(row, token_ids)

    def complete(self, prompt: Prompt, generation: Generation, seeds: Sequence[Sequence[int]]) -> list[Rollout]:
        """Return one completion for each seed."""
        future: Future[list[list[int]]] = Future()
        with self._queue_lock:
            self._waiting.append(([SampleRequest(prompt.token_ids, seed) for seed in seeds], generation, future))
        with self._model_lock:
            if not future.done():
                self._run_batch(generation)
        return [rollout_of(prompt, token_ids, self.encoder) for token_ids in future.result()]

    def play(self, runner: EpisodeRunner, messages: list[Message], generation: Generation, seed: int) -> Rollout:
        """Play one episode that starts with these messages."""
        tools = {"tools": runner.toolbox.schemas} if runner.toolbox.schemas else {}
        prompt = self.prompt({"prompt": messages, **tools}, generation)

        def sample(requests: Sequence[SampleRequest], settings: Generation) -> list[tuple[list[int], None]]:
            return [(ids, None) for ids in self._sampler(requests, settings)]

        with self._model_lock:
            return runner.play([prompt], [(seed,)], TokenPolicy(sample, self.encoder, generation, self._limit))[0]

    def _run_batch(self, generation: Generation) -> None:
        key = generation.sampling()
        with self._queue_lock:
            batch = [item for item in self._waiting if item[1].sampling() == key]
            self._waiting = [item for item in self._waiting if item[1].sampling() != key]
        try:
            completions = iter(self._sampler([one for requests, _, _ in batch for one in requests], generation))
        except Exception as error:  # noqa: BLE001 (each waiting thread raises it)
            for _, _, future in batch:
                future.set_exception(error)
        else:
            for requests, _, future in batch:
                future.set_result([next(completions) for _ in requests])


@dataclass
class _Notes:
    """A `Reporter` for a command that shows no progress."""

    say: Callable[[str], None]

    def note(self, message: str) -> None:
        self.say(message)

    def progress(self, done: int, total: int, detail: str = "") -> None: ...

    def metrics(self, values: Mapping[str, float], step: int) -> None: ...


@contextmanager
def local_model(
    model: FinishedModel, say: Callable[[str], None], images: ImageStore | None = None
) -> Iterator[LocalModel]:
    """Yield the model on the best device. Its weights are loaded at the first request."""
    source = ModelSource(str(model.folder), trust_remote_code=model.trust_remote_code, images=images)
    encoder = load_encoder(source, ChatFormat())
    limit = context_length(load_config(source))
    if source.gguf:
        limit = min(limit or _GGUF_CONTEXT, _GGUF_CONTEXT)
    hardware = Hardware.named(find_devices("auto")[0].type)
    with tempfile.TemporaryDirectory() as scratch:
        launcher = VllmLauncher(source, encoder, hardware, Resources(sampler="builtin"), (), Path(scratch), _Notes(say))
        with open_sampler(launcher, limit or _GGUF_CONTEXT, Watch()) as sampler:
            yield LocalModel(sampler, encoder, limit)
