"""`burnish chat`: a conversation in the terminal, on the tokens that evaluation uses."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import torch
from transformers import GenerationConfig, TextStreamer
from transformers.utils import logging

from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import UserError
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, is_reward_model, load_config, load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.runner.commands.models import FinishedModel


def chat_loop(finished: FinishedModel, system: str | None, temperature: float, max_new_tokens: int) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    source = ModelSource(str(finished.folder), trust_remote_code=finished.trust_remote_code)
    if is_reward_model(load_config(source)):
        raise UserError(f"{finished.name} is a reward model, which scores answers and writes none.")
    hardware = Hardware.named(str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    encoder = load_encoder(source, ChatFormat())
    model = load_model(source, "language", hardware.dtype, hardware.device)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.pad_id, **sampling)
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns = list(opening)
    for line in _lines():
        if line == "/reset":
            turns = list(opening)
            continue
        prompt = encoder.prompt({"prompt": (asked := [*turns, {"role": "user", "content": line}])})
        room = min(max_new_tokens, (context_length(model.config) or sys.maxsize) - len(prompt))
        if room < 1:
            print("The conversation has outgrown the model's context. /reset starts a new one.", file=sys.stderr)
            continue
        ids, streamer = (
            torch.tensor([prompt], device=model.device),
            TextStreamer(encoder.tokenizer, True, skip_special_tokens=True),
        )
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, streamer=streamer)
        turns = [*asked, {"role": "assistant", "content": encoder.answer(made[0, len(prompt) :].tolist())}]


def _lines() -> Iterator[str]:
    if is_person := sys.stdin.isatty():
        import readline  # noqa: F401 (it gives `input` line editing)

        print("/reset starts a new conversation, and Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if line := input("> " * is_person).strip():
                yield line
