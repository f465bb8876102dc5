"""How conversations are written for a model: the recipe's `system`, `chat_template` and `template_args`."""

import importlib.util
import keyword
from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue

from burnish.errors import SettingError, suggest
from burnish.settings import Settings

Supervise = Literal["assistant", "last", "all"]

_SET_FOR_EACH_CONVERSATION = ("messages", "tools", "documents", "add_generation_prompt")


class ChatFormat(Settings):
    system: str | None = None
    chat_template: str | None = None
    template_args: dict[str, JsonValue] = Field(default_factory=dict)

    def template_file(self) -> Path | None:
        """The user's own template, if `chat_template` is a path and not a name."""
        if self.chat_template is None:
            return None
        path = Path(self.chat_template)
        return path if path.suffix == ".jinja" or len(path.parts) > 1 else None

    def template_text(self) -> str | None:
        """The template that replaces the model's own, if there is one."""
        if self.chat_template is None:
            return None
        path = self.template_file()
        if path is None:
            named = named_templates()
            if self.chat_template not in named:
                raise SettingError(
                    ("chat_template",),
                    f"is {self.chat_template!r}, which is neither a .jinja file, nor chatml, nor a template "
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
        """Refuse what can be seen to be wrong without loading a tokenizer."""
        self.template_text()
        for name in self.template_args:
            if not name.isidentifier() or keyword.iskeyword(name):
                raise SettingError(("template_args", name), "cannot be the name of a template's variable.")
            if name in _SET_FOR_EACH_CONVERSATION:
                raise SettingError(("template_args", name), "comes from each conversation. Remove it.")


def named_templates() -> dict[str, Path]:
    """Ours and the installed TRL's, found without importing TRL."""
    trl = importlib.util.find_spec("trl")
    trl_folders = trl.submodule_search_locations if trl else None
    folders = [*(Path(folder) / "chat_templates" for folder in trl_folders or ()), Path(__file__).parent]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.jinja"))}
