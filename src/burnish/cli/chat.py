"""`burnish chat`: talk to a model in the terminal. Prompts are tokenised exactly as in evaluation."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from transformers import GenerationConfig, TextStreamer
from transformers.utils import logging

from burnish.data.row_template import columns_read, fill
from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import UserError
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, is_reward_model, load_config, load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.runner.commands.models import FinishedModel


def chat_loop(finished: FinishedModel, system: str | None, temperature: float, max_new_tokens: int) -> None:
    """Load the model, and reply to each line of standard input until that ends."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    source = ModelSource(str(finished.folder), trust_remote_code=finished.trust_remote_code)
    if is_reward_model(load_config(source)):
        raise UserError(f"{finished.name} is a reward model, which scores text and cannot chat. Name a language model.")
    hardware = Hardware.named(str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    encoder = load_encoder(source, ChatFormat())
    model = load_model(source, "language", hardware.dtype, hardware.device)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.pad_id, **sampling)

    as_prompt = _prompt_maker(encoder.prompt_template)
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns = list(opening)
    for line in _input_lines():
        if line == "/reset":
            turns = list(opening)
            continue
        messages = [*turns, {"role": "user", "content": as_prompt(line)}]
        prompt = encoder.prompt({"prompt": messages})
        room = min(max_new_tokens, (context_length(model.config) or sys.maxsize) - len(prompt))
        if room < 1:
            print("The conversation is too long for the model's context. Type /reset to start again.", file=sys.stderr)
            continue
        ids = torch.tensor([prompt], device=model.device)
        streamer = TextStreamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, streamer=streamer)
        completion = encoder.answer(generated[0, len(prompt) :].tolist())
        turns = [*messages, {"role": "assistant", "content": completion}]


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


def _input_lines() -> Iterator[str]:
    """Yield the lines of standard input that are not blank. At a terminal, prompt for each."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401 (it gives `input` line editing)

        print("Type /reset to start a new conversation, or Ctrl-D to quit.")
    with suppress(EOFError):
        while True:
            line = input("> " if is_terminal else "").strip()
            if line:
                yield line
