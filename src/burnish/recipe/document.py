"""A recipe's text as data, with the line of every key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from burnish.errors import Key, SettingError, UserError
from burnish.recipe.aliases import TooManyRepeats, unshared, yaml_reader
from burnish.system.secrets import redact, variable_in


def parse_yaml(text: str) -> Any:
    """YAML 1.2, as DVC reads it. Under 1.1, `1e-5` is text and `no` is false."""
    return yaml_reader().load(text)


def _no_break_hint(text: str) -> str:
    """Point to a no-break space, as in text from a web page. YAML reads it as a letter, and blames another line."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.search(r"(^ *-?|:)\N{NO-BREAK SPACE}", line):
            return f" Line {number} has a no-break space, where YAML needs a plain one."
    return ""


@dataclass(frozen=True)
class Document:
    name: str  # as messages give it
    text: str
    parent: "Document | None" = None  # the recipe that it extends

    @classmethod
    def read(cls, file: Path, name: str) -> Self:
        try:
            text = file.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise UserError(f"{name} is not UTF-8 text, which DVC needs. Save it as UTF-8.")
        return cls(name, text)

    @cached_property
    def data(self) -> dict[str, Any]:
        try:
            data = unshared(parse_yaml(self.text))
        except TooManyRepeats as error:
            place = f"{self.name}:{error.problem_mark.line + 1}"
            raise UserError(f"{place}: {error.problem}. Nest them less deeply, and none in its own anchor.") from error
        except (YAMLError, ValueError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{self.name}:{mark.line + 1}" if mark else self.name
            problem = str(getattr(error, "problem", None) or error).split(" with value")[0].splitlines()[0]
            raise UserError(f"{place}: this is not valid YAML: {problem}.{_no_break_hint(self.text)}") from error
        if not isinstance(data, dict):
            raise UserError(f"{self.name} is not a recipe: it needs the keys `model` and `stages`.")
        for number, line in enumerate(self.text.splitlines(), 1):
            if redact(line) != line and not line.lstrip().startswith("#"):
                source = f" (the value of ${name})" if (name := variable_in(line)) else ""
                raise UserError(
                    f"{self.name}:{number}: this line holds a token or password{source}, which dvc.lock and MLflow "
                    "would keep. Have your script read it from an environment variable."
                )
        return data

    @cached_property
    def whole(self) -> dict[str, Any]:
        """With what it inherits."""
        own = {key: value for key, value in self.data.items() if key != "extends"}
        return _merged(self.parent.whole, own) if self.parent else own

    def chain(self) -> "list[Document]":
        return [self, *(self.parent.chain() if self.parent else ())]

    @cached_property
    def _root(self) -> Node:
        return yaml_reader().compose(self.text)

    def find(self, key: Key) -> tuple[int, Node | None]:
        """The line of the key, or of as much of it as is written, and its value's node if all of it is."""
        node, line = self._root, self._root.start_mark.line
        for part in key:
            if isinstance(node, MappingNode):
                children = {name.value: (name, value) for name, value in node.value if isinstance(name.value, str)}
            else:
                items = node.value if isinstance(node, SequenceNode) else ()
                children = {str(index): (item, item) for index, item in enumerate(items)}
            if str(part) not in children:
                return line + 1, None
            name, node = children[str(part)]
            line = name.start_mark.line
        return line + 1, node

    def error(self, error: SettingError) -> UserError:
        """In the file that has the most of the key."""
        keys = (error.key[:length] for length in range(len(error.key), -1, -1))
        document = next(one for key in keys for one in self.chain() if one.find(key)[1] is not None)
        return UserError(f"{document.name}:{document.find(error.key)[0]}: {error}")

    @contextmanager
    def placing(self, *key: str | int) -> Iterator[None]:
        """Give a `SettingError` about the settings under `key` its file and line."""
        try:
            yield
        except SettingError as error:
            raise self.error(SettingError((*key, *error.key), error.problem)) from error


def _merged(inherited: Any, own: Any) -> Any:
    """Mappings merge, null removes, and anything else replaces. So does a stage of another kind."""
    if not (isinstance(inherited, dict) and isinstance(own, dict)) or own.get("kind") not in (
        None,
        inherited.get("kind"),
    ):
        return own
    both = inherited | {key: _merged(inherited.get(key), value) for key, value in own.items()}
    return {key: value for key, value in both.items() if not (key in inherited and own.get(key, ...) is None)}
