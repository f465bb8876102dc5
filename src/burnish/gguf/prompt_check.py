"""Check that llama.cpp turns a conversation into the tokens on which the model was trained."""

from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path

from burnish.data.records import TEMPLATE_ARGS
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.kinds.endpoints import openai_messages
from burnish.sampling.llama_cpp import llama_server, post
from burnish.scoring.completions import Prompt

# A wrong template changes every prompt. llama.cpp's tokenizer may differ on a few, as on one with a control token.
_MOST_DIFFERING = 0.1
_TOKENS_SHOWN = 6


def count_differing_prompts(file: Path, prompts: Sequence[Prompt], encoder: Encoder, scratch: Path) -> int:
    """Return for how many prompts llama.cpp's template and tokenizer give other tokens. Raise if that is many."""
    differing = []
    with llama_server(file, 1, scratch) as server:
        for row, token_ids in prompts:
            body = {"messages": openai_messages(row["prompt"])}
            body |= {name: row[name] for name in ("tools", TEMPLATE_ARGS) if row.get(name)}
            text = post(server, "/apply-template", body)["prompt"]
            theirs = post(server, "/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]
            if theirs != token_ids:
                differing.append((token_ids, theirs))
    if len(differing) > _MOST_DIFFERING * len(prompts):
        start = len(commonprefix(differing[0]))  # noqa: RUF071
        ours, theirs = ([encoder.decode([token]) for token in ids[start:][:_TOKENS_SHOWN]] for ids in differing[0])
        raise UserError(
            f"The GGUF file is refused: llama.cpp gives {len(differing)} of {len(prompts)} prompts other tokens than "
            f"the model was trained on. From token {start} of the first, it has {theirs} in place of {ours}. Try a "
            "newer llama.cpp, or train with a plainer `chat_template` such as chatml."
        )
    return len(differing)
