"""Find llama.cpp's programs, and generate from a GGUF file with its server."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import exp
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
import numpy as np

from burnish.errors import BurnishError, SettingError, UserError
from burnish.sampling.choices import answer_ids
from burnish.sampling.generation import Completion, Finished, Generation, SampleRequest
from burnish.system.servers import HOST, Server, free_port, started

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

_SLOTS = 4  # the completions that the server works on at once


def find_program(name: str) -> str:
    """Return the path of one of llama.cpp's programs, from the folder in $LLAMA_CPP or else from the PATH."""
    if home := os.environ.get("LLAMA_CPP"):
        for folder in ("", "bin", "build/bin"):
            if (file := Path(home, folder, name)).is_file():
                return str(file)
    if found := shutil.which(name):
        return found
    raise UserError(
        f"GGUF needs llama.cpp's {name}, which is neither under $LLAMA_CPP nor on the PATH. Set LLAMA_CPP to a built "
        "checkout of llama.cpp, or install conda-forge's llama.cpp=8646, whose package has the converter too."
    )


@contextmanager
def llama_server(file: Path, longest: int, logs: Path) -> Iterator[Server]:
    """Serve a GGUF file on loopback, with room for sequences of `longest` tokens."""
    port = free_port()
    command = [find_program("llama-server"), "--model", str(file), "--host", HOST, "--port", str(port), "--jinja"]
    command += ["--parallel", str(_SLOTS), "--ctx-size", str(_SLOTS * (longest + 1))]
    if threads := os.environ.get("OMP_NUM_THREADS"):
        command += ["--threads", threads]
    # These variables are further options of the server's, which are meant for the user's own.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_A")}
    with started("llama.cpp", port, command, environment, logs / f"llama-server-{port}.log") as server:
        server.wait_until_up("/health", lambda: False)
        yield server


def post(server: Server, route: str, body: dict[str, Any]) -> Any:
    """Post JSON to one of the server's routes, and return its reply."""
    try:
        response = httpx.post(server.url + route, json=body, timeout=None, trust_env=False)
    except httpx.TransportError:
        response = None  # not raised from here, since it would pass for a network fault that is worth a retry
    if response is None or response.is_error:
        problem = f"answered {response.text[:300]}" if response else "dropped a request"
        raise BurnishError(f"llama.cpp's server {problem}. Its log is {server.log}.")
    return response.json()


def choices_grammar(encoder: "Encoder", choices: Sequence[str]) -> str:
    """Return a grammar in llama.cpp's format, GBNF, that allows only these completions."""
    texts = (encoder.decode(answer_ids(encoder, choice)[:-1]) for choice in choices)
    return f"root ::= {' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)}\n"


def refuse_regex(generation: Generation) -> None:
    """Raise for the one constraint that llama.cpp cannot enforce."""
    if generation.regex:
        raise SettingError(
            ("generation", "regex"), "is not for a GGUF model. llama.cpp takes `choices` or `json_schema`."
        )


class LlamaCppSampler:
    """Generate completions with llama.cpp's server.

    It follows a grammar token by token, and does not score every choice, so choices get no probabilities.
    """

    def __init__(self, server: Server, encoder: "Encoder") -> None:
        self.server = server
        self.encoder = encoder

    def __call__(
        self, requests: Sequence[SampleRequest], generation: Generation, finished: Finished = lambda *_: None
    ) -> list[list[int]]:
        """Return each request's completion. `finished` is called as each one ends."""
        options = self._options(generation)
        completions: list[list[int]] = []
        pool = ThreadPoolExecutor(_SLOTS)
        try:
            for index, completion in enumerate(pool.map(lambda request: self._complete(request, options), requests)):
                completions.append(completion)
                finished(index, completion)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return completions

    def _options(self, generation: Generation) -> dict[str, Any]:
        refuse_regex(generation)
        options = {
            "n_predict": generation.max_new_tokens,
            "temperature": generation.temperature or 0,
            "top_k": generation.top_k,
            "top_p": generation.top_p,
            "min_p": generation.min_p or 0,
            "repeat_penalty": generation.repetition_penalty,
            "repeat_last_n": -1,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],  # the built-in sampler's order
            "return_tokens": True,
            "n_probs": 1,
        }
        if generation.choices:
            return options | {"grammar": choices_grammar(self.encoder, generation.choices), "n_predict": -1}
        return options | generation.constraint()

    def _complete(self, request: SampleRequest, options: dict[str, Any]) -> Completion:
        seed = int(np.random.SeedSequence(list(request.seed)).generate_state(1)[0]) >> 1
        reply = post(self.server, "/completion", options | {"prompt": list(request.prompt), "seed": seed})
        tokens, stop_ids = reply["tokens"], self.encoder.stop_ids
        if missed := [token for token in tokens[:-1] if token in stop_ids]:
            raise UserError(
                f"llama.cpp does not stop at {self.encoder.decode(missed[:1])}, with which the model ends its turn. "
                "Make that the eos_token in the model's tokenizer_config.json."
            )
        if reply["stop_type"] == "eos" and tokens[-1] not in stop_ids:
            tokens[-1] = stop_ids[0]
        return Completion(tokens, exp(sum(step["logprob"] for step in reply.get("completion_probabilities", ()))))
