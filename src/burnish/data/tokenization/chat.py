"""The chat format of a recipe (`system`, `chat_template`, `template_args`), and how it is saved in a template."""

import importlib.util
import json
import keyword
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue

from burnish.core.settings import Settings
from burnish.errors import SettingError, suggest

# What the loss covers: every assistant turn, only the last, or the prompt's tokens too.
Supervise = Literal["assistant", "last", "all"]

SET_FOR_EACH_CONVERSATION = ("messages", "tools", "documents", "add_generation_prompt")


class ChatFormat(Settings):
    """How conversations are written out for a model. All of it is saved with the trained model."""

    system: str | None = Field(
        default=None,
        description="The system prompt for rows that have none of their own. Leaving it unset leaves the model's "
        "default, if it has one.",
    )
    chat_template: str | None = Field(
        default=None,
        description="A template to use in place of the model's: `chatml`, `plain` for text without turns, the name of "
        "one that TRL ships, or the path of a `.jinja` file. Leaving it unset uses the model's own.",
    )
    template_args: dict[str, JsonValue] = Field(
        default_factory=dict, description="Variables for the chat template, such as `{enable_thinking: false}`."
    )
    stop_tokens: list[str] = Field(
        default_factory=list,
        description="Further tokens that end a completion. Those of the chat template and of the model always do.",
    )
    image_processor: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Settings of a vision-language model's processor, which decide the size of images and whether "
        "they are split, such as `{do_image_splitting: false}`.",
    )

    def template_file(self) -> Path | None:
        """Return the path of the user's own template, or None if `chat_template` is a name or is not set."""
        if self.chat_template is None:
            return None
        path = Path(self.chat_template)
        return path if path.suffix == ".jinja" or len(path.parts) > 1 else None

    def template_text(self) -> str | None:
        """Return the text of the template that replaces the model's own, or None if there is none."""
        if self.chat_template is None:
            return None
        path = self.template_file()
        if path is None:
            named = named_templates()
            if self.chat_template not in named:
                raise SettingError(
                    ("chat_template",),
                    f"is {self.chat_template!r}, which is neither a .jinja file, nor chatml or plain, nor a template "
                    f"that TRL ships.{suggest(self.chat_template, named)}",
                )
            path = named[self.chat_template]
        if not path.is_file():
            raise SettingError(
                ("chat_template",), f"names {path}, which is not a file. Paths are relative to the workspace."
            )
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise SettingError(("chat_template",), f"names {path}, which must be saved as UTF-8.") from error

    def verify(self) -> None:
        """Raise a `SettingError` for any mistake that can be found without loading a tokenizer."""
        self.template_text()
        for name in self.template_args:
            if not name.isidentifier() or keyword.iskeyword(name):
                raise SettingError(("template_args", name), "cannot be the name of a template's variable.")
            if name in SET_FOR_EACH_CONVERSATION:
                raise SettingError(("template_args", name), "comes from each conversation. Remove it.")


def named_templates() -> dict[str, Path]:
    """Return the template files that burnish and TRL ship, by name, without importing TRL."""
    trl = importlib.util.find_spec("trl")
    folders = []
    if trl and trl.submodule_search_locations:
        folders += [Path(folder) / "chat_templates" for folder in trl.submodule_search_locations]
    folders.append(Path(__file__).parent)
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.jinja"))}


_OPENING = "{# burnish defaults: "
_CLOSING = "{# end of burnish defaults #}\n"
_PREAMBLE = re.compile(re.escape(_OPENING) + r"(.*) #}\n(?:.*\n)*?" + re.escape(_CLOSING))


@dataclass(frozen=True)
class ChatDefaults:
    """What is written into a saved template, so that a plain `apply_chat_template` gives the tokens of training."""

    system: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    write_bos: bool = False


def with_defaults(template: str, defaults: ChatDefaults, needs_parts: bool = False) -> str:
    """Return `template` with a preamble that applies `defaults`. A caller's own system turn or argument still wins.

    `needs_parts` says that the template reads a message's content only as a list of parts.
    """
    if defaults == ChatDefaults():
        return template
    # The comment is what `split_defaults` reads back. A "#" inside it could end it early.
    stored = json.dumps(asdict(defaults), ensure_ascii=False).replace("#", r"\u0023")
    lines = [_OPENING + stored + " #}"]
    # Python's repr of a JSON value is also a Jinja literal, on one line.
    if defaults.system is not None:
        content = [{"type": "text", "text": defaults.system}] if needs_parts else defaults.system
        turn = {"role": "system", "content": content}
        lines.append(_set_if("messages[0]['role'] != 'system'", "messages", f"[{turn!r}] + messages"))
    for name, value in sorted(defaults.template_args.items()):
        lines.append(_set_if(f"{name} is not defined", name, repr(value)))
    if defaults.write_bos:
        lines.append("{{ bos_token -}}")
    return "\n".join([*lines, _CLOSING]) + template


def split_defaults(template: str) -> tuple[str, ChatDefaults]:
    """Undo `with_defaults`: return the original template and its defaults."""
    preamble = _PREAMBLE.match(template)
    if preamble is None:
        return template, ChatDefaults()
    return template[preamble.end() :], ChatDefaults(**json.loads(preamble[1]))


def _set_if(condition: str, name: str, value: str) -> str:
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}"
