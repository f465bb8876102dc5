"""Open the sampler that suits a model and a job's resources. Importing this imports torch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from burnish.core.watch import Watch
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.kinds.context import Context
from burnish.models.hardware import Hardware, keep_freed_memory, release_unused_models
from burnish.sampling import sampler as builtin
from burnish.sampling.generation import Finished, Generation, Sampler, SampleRequest
from burnish.sampling.llama_cpp import LlamaCppSampler, llama_server
from burnish.sampling.vllm.start import VllmLauncher


def launcher_for(context: Context, model: str, encoder: Encoder, hardware: Hardware) -> VllmLauncher:
    """Return a launcher that can start vLLM for one of a job's models. Nothing is started yet."""
    return VllmLauncher(
        context.model(model),
        encoder,
        hardware,
        context.resources,
        context.extra_devices,
        context.scratch,
        context.reporter,
        context.world,
    )


@contextmanager
def open_sampler(launcher: VllmLauncher, longest: int, watch: Watch) -> Iterator[Sampler]:
    """Open llama.cpp for a GGUF model, else vLLM if the resources ask for it, else the built-in sampler.

    `longest` is the most tokens in a prompt with its completion. The model is loaded at the first request, so it never
    is if all completions are cached.
    """
    keep_freed_memory()

    def load() -> Sampler:
        source, encoder = launcher.source, launcher.encoder
        if source.gguf:
            if encoder.images:
                raise UserError("The data has images, and a GGUF file holds only the model's text part.")
            server = undo.enter_context(llama_server(source.gguf, longest, launcher.scratch))
            return LlamaCppSampler(server, encoder)
        if vllm := launcher.start(longest):
            undo.callback(vllm.close)
            return vllm
        return builtin.load_sampler(
            source, encoder, launcher.hardware, launcher.resources.shared_prefix, launcher.reporter
        )

    @cache
    def loaded() -> Sampler:
        release_unused_models()
        sampler = load()
        watch.start_working()
        return sampler

    def sample(
        requests: Sequence[SampleRequest], generation: Generation, finished: Finished = lambda *_: None
    ) -> list[list[int]]:
        return loaded()(requests, generation, finished) if requests else []

    with ExitStack() as undo:
        undo.callback(loaded.cache_clear)
        yield sample
