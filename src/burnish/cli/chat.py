"""`burnish chat`: talk to a model in the terminal. Prompts are tokenised exactly as in evaluation."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from transformers import GenerationConfig, TextStreamer
from transformers.utils import logging

from burnish.cli.app import to_stderr
from burnish.data.records import Message
from burnish.data.row_template import columns_read, fill
from burnish.errors import UserError
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, is_reward_model, load_config, load_model
from burnish.models.source import ModelSource
from burnish.runner.commands.local_model import LocalModel, local_model
from burnish.runner.commands.models import FinishedModel
from burnish.runner.commands.serve import needs_own_decoding
from burnish.sampling.generation import Generation
from burnish.scoring.episodes import EpisodeRunner

# Takes a conversation, prints the model's reply and returns it. It raises `UserError` for one that is too long.
_Reply = Callable[[list[Message]], str]


def chat_loop(
    finished: FinishedModel,
    system: str | None,
    temperature: float,
    max_new_tokens: int,
    runner: EpisodeRunner | None = None,
) -> None:
    """Load the model, and reply to each line of standard input until that ends.

    At a terminal the lines are one conversation. Piped lines are independent, and a blank one gets a blank reply.
    With a `runner`, each line starts an episode.
    """
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    source = ModelSource(str(finished.folder), trust_remote_code=finished.trust_remote_code)
    if is_reward_model(load_config(source)):
        raise UserError(f"{finished.name} is a reward model, which scores text and cannot chat. Name a language model.")
    generation = Generation(temperature=temperature, max_new_tokens=max_new_tokens)
    generation = generation.with_constraint_of(finished.generation)
    is_terminal = sys.stdin.isatty()
    opening = [] if system is None else [{"role": "system", "content": system}]
    with local_model(finished, to_stderr) as model:
        if runner:
            reply = _episodes(model, runner, generation)
        elif needs_own_decoding(finished):
            reply = _whole_replies(model, generation)
        else:
            reply = _streamed(source, model, generation)
        as_prompt = _prompt_maker(model.encoder.prompt_template)
        turns = opening
        for line in _input_lines(is_terminal):
            if line == "/reset":
                turns = opening
            elif line:
                messages = [*turns, {"role": "user", "content": as_prompt(line)}]
                try:
                    answered = [*messages, {"role": "assistant", "content": reply(messages)}]
                    turns = answered if is_terminal else opening
                except UserError as error:
                    to_stderr(f"{error} Type /reset to start again." if is_terminal else str(error))
                    print(flush=True)
            elif not is_terminal:
                print(flush=True)


def _episodes(model: LocalModel, runner: EpisodeRunner, generation: Generation) -> _Reply:
    """Let the model use its tools. What passes before its last turn goes to standard error."""

    def reply(messages: list[Message]) -> str:
        rollout = model.play(runner, messages, generation, secrets.randbits(63))
        for turn in rollout.turns[:-1]:
            to_stderr(f"{turn['role']}: {turn['content']}")
        if rollout.fault:
            raise UserError(rollout.fault)
        print(rollout.response.reply, flush=True)
        return rollout.text

    return reply


def _whole_replies(model: LocalModel, generation: Generation) -> _Reply:
    """Decode with burnish's own samplers, which know constraints and GGUF files."""

    def reply(messages: list[Message]) -> str:
        (rollout,) = model.complete(
            model.prompt({"prompt": messages}, generation), generation, [[secrets.randbits(63)]]
        )
        print(rollout.response.reply, flush=True)
        return rollout.text

    return reply


def _streamed(source: ModelSource, local: LocalModel, generation: Generation) -> _Reply:
    """Decode with Transformers, which prints each word as it comes."""
    encoder = local.encoder
    hardware = Hardware.named(str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    model = load_model(source, "language", hardware.dtype, hardware.device)
    sampling = {"do_sample": True, "temperature": generation.temperature, "top_k": 0} if generation.temperature else {}
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.pad_id, **sampling)

    def reply(messages: list[Message]) -> str:
        prompt = local.prompt({"prompt": messages}, generation).token_ids
        room = min(generation.max_new_tokens, (context_length(model.config) or sys.maxsize) - len(prompt))
        ids = torch.tensor([prompt], device=model.device)
        streamer = TextStreamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, streamer=streamer)
        return encoder.answer(generated[0, len(prompt) :].tolist())

    return reply


def _prompt_maker(template: str | None) -> Callable[[str], str]:
    """Return a function that puts a typed line into the template of the model's training prompts, if it has one."""
    if template is None:
        return str
    columns = columns_read(template)
    if len(columns) > 1:
        print(f"The model was trained on prompts of the form {template!r}. Type yours alike.", file=sys.stderr)
        return str
    print(f"Each line goes into the model's prompt, {template!r}.", file=sys.stderr)
    return lambda line: fill(template, {columns[0]: line})


def _input_lines(is_terminal: bool) -> Iterator[str]:
    """Yield the lines of standard input. At a terminal, prompt for each."""
    if is_terminal:
        import readline  # noqa: F401 (it gives `input` line editing)

        print("Type /reset to start a new conversation, or Ctrl-D to quit.")
    with suppress(EOFError):
        while True:
            yield input("> " if is_terminal else "").strip()
