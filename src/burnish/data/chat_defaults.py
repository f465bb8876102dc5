"""The recipe's defaults as a preamble to the chat template, so that they travel with a saved model."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

_OPENING = "{# burnish defaults: "
_CLOSING = "{# end of burnish defaults #}\n"
_PREAMBLE = re.compile(re.escape(_OPENING) + r"(.*) #}\n(?:.*\n)*?" + re.escape(_CLOSING))


@dataclass(frozen=True)
class Defaults:
    system: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    write_bos: bool = False


def with_defaults(template: str, defaults: Defaults) -> str:
    if defaults == Defaults():
        return template
    # The comment is what `split_defaults` reads back. A "#" inside it could end it early.
    stored = json.dumps(asdict(defaults), ensure_ascii=False).replace("#", r"\u0023")
    lines = [_OPENING + stored + " #}"]
    # Python's repr of a JSON value is also a Jinja literal, on one line.
    if defaults.system is not None:
        turn = {"role": "system", "content": defaults.system}
        lines.append(_set_if("messages[0]['role'] != 'system'", "messages", f"[{turn!r}] + messages"))
    for name, value in sorted(defaults.template_args.items()):
        lines.append(_set_if(f"{name} is not defined", name, repr(value)))
    if defaults.write_bos:
        lines.append("{{ bos_token -}}")
    return "\n".join([*lines, _CLOSING]) + template


def split_defaults(template: str) -> tuple[str, Defaults]:
    """Undo `with_defaults`."""
    preamble = _PREAMBLE.match(template)
    if preamble is None:
        return template, Defaults()
    return template[preamble.end() :], Defaults(**json.loads(preamble[1]))


def _set_if(condition: str, name: str, value: str) -> str:
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}"
