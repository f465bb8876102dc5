"""Write an Ollama Modelfile whose template renders a conversation as the model's own does.

Ollama cannot run Jinja. Without a template of its own kind it guesses one, and a wrong guess gives nonsense. So the
texts that the chat template puts between messages are found by rendering stand-ins, and written as a Go template.
"""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from burnish.models.source import GGUF_FILE
from burnish.sampling.generation import Generation

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

_STAND_IN = "zqmessageqz"
_ONE_EXCHANGE = ["user", "assistant", "user"]


def modelfile(encoder: "Encoder", generation: Generation, note: Callable[[str], None]) -> str:
    """Return the Modelfile, with the template, the stop tokens and the settings for decoding."""
    parameters: list[tuple[str, object]] = [
        ("temperature", generation.temperature or 0),
        ("top_k", generation.top_k),
        ("top_p", generation.top_p),
        ("min_p", generation.min_p or 0),
        ("repeat_penalty", generation.repetition_penalty),  # Ollama's own default is 1.1
        ("num_predict", generation.max_new_tokens),
        *(("stop", f'"{encoder.decode([token])}"') for token in encoder.stop_ids),
    ]
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{_go_template(encoder, note)}"""']
    return "\n".join(lines + [f"PARAMETER {name} {value}" for name, value in parameters]) + "\n"


def _go_template(encoder: "Encoder", note: Callable[[str], None]) -> str:
    without_system, after_last = _between(encoder, ["user"])
    _, after_user, after_assistant, _ = _between(encoder, _ONE_EXCHANGE)
    longer = [without_system, *[after_user, after_assistant] * 2, after_last]
    if _between(encoder, ["user", "assistant", *_ONE_EXCHANGE]) != longer:
        note("The Modelfile renders a single question exactly, and longer conversations only roughly.")
    start = _literal(without_system)
    if len(with_system := _between(encoder, ["system", "user"])) == 3:
        before, after = map(_literal, with_system[:2])
        start = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + start + "{{ end }}"
    return (
        start
        + '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + ("{{ if eq (len (slice $.Messages $i)) 1 }}" + _literal(after_last))
        + ("{{ else }}" + _literal(after_user) + "{{ end }}")
        + ('{{ else if eq .Role "assistant" }}{{ .Content }}' + _literal(after_assistant) + "{{ end }}{{ end }}")
    )


def _between(encoder: "Encoder", roles: list[str]) -> list[str]:
    """Return the texts before, between and after the messages of a prompt, or nothing if the template refuses it."""
    from burnish.data.tokenization.encoder import Unencodable

    try:
        token_ids = encoder.prompt({"prompt": [{"role": role, "content": _STAND_IN} for role in roles]})
    except Unencodable:
        if roles[0] != "system":
            raise
        return []
    # Ollama adds the tokens with which the tokenizer starts every text.
    leading = encoder.tokenizer.encode("")
    text = encoder.decode(token_ids).removeprefix(encoder.decode(leading))
    return text.split(_STAND_IN)


def _literal(text: str) -> str:
    """Return text as a quoted string in the template, so that braces and quotes in it mean nothing."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""
