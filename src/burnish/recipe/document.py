"""Parse a recipe's text, merge in what it extends, and find the line of any key."""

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
    """Parse text as YAML 1.2, as DVC does. Under 1.1, `1e-5` is text and `no` is false."""
    return yaml_reader().load(text)


def _no_break_hint(text: str) -> str:
    """Point to a no-break space, as in text from a web page. YAML reads it as a letter, and blames another line."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.search(r"(^ *-?|:)\N{NO-BREAK SPACE}", line):
            return f" Line {number} has a no-break space, where YAML needs a plain one."
    return ""


@dataclass(frozen=True)
class Document:
    """The text of one recipe file. It can say on which line any setting stands, for error messages."""

    name: str  # as messages give it
    text: str
    parent: "Document | None" = None  # the recipe that it extends

    @classmethod
    def read(cls, file: Path, name: str) -> Self:
        """Read a recipe file, which must be UTF-8."""
        try:
            text = file.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            text = None
        # UTF-16 without a byte order mark can decode as UTF-8, with a NUL beside each letter.
        if text is None or "\0" in text:
            raise UserError(f"{name} is not UTF-8 text, which DVC needs. Save it as UTF-8.")
        return cls(name, text)

    @cached_property
    def data(self) -> dict[str, Any]:
        """This file's own settings, parsed. It raises a `UserError` for bad YAML, or for a secret in the text."""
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
        self._refuse_secrets()
        return data

    def _refuse_secrets(self) -> None:
        for number, line in enumerate(self.text.splitlines(), 1):
            if redact(line) != line and not line.lstrip().startswith("#"):
                variable = variable_in(line)
                source = f" (the value of ${variable})" if variable else ""
                raise UserError(
                    f"{self.name}:{number}: this line holds a token or password{source}, which dvc.lock and MLflow "
                    "would keep. Have your script read it from an environment variable."
                )

    @cached_property
    def whole(self) -> dict[str, Any]:
        """The settings merged with those of the recipe that it extends."""
        settings = {key: value for key, value in self.data.items() if key != "extends"}
        return _merged(self.parent.whole, settings) if self.parent else settings

    def chain(self) -> "list[Document]":
        """Return this document, followed by the one that it extends, and so on."""
        return [self, *(self.parent.chain() if self.parent else ())]

    @cached_property
    def _root(self) -> Node:
        return yaml_reader().compose(self.text)

    def find(self, key: Key) -> tuple[int, Node | None]:
        """Return the line of a key, and the node of its value.

        If the key is not written in this file, return the line of its nearest ancestor that is, and None.
        """
        node = self._root
        line = node.start_mark.line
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
        """Return the error with the file and the line of its setting in front."""
        document = self._file_with(error.key)
        line, _ = document.find(error.key)
        return UserError(f"{document.name}:{line}: {error}")

    def _file_with(self, key: Key) -> "Document":
        """Return the first document of the chain that has the key, or failing that its nearest ancestor."""
        for length in range(len(key), 0, -1):
            for document in self.chain():
                _, node = document.find(key[:length])
                if node is not None:
                    return document
        return self

    @contextmanager
    def placing(self, *key: str | int) -> Iterator[None]:
        """Give a `SettingError` about the settings under `key` its file and line."""
        try:
            yield
        except SettingError as error:
            raise self.error(SettingError((*key, *error.key), error.problem)) from error


def _merged(inherited: Any, override: Any) -> Any:
    """Apply `extends` to one value. Mappings merge, null removes a key, and anything else replaces."""
    if not (isinstance(inherited, dict) and isinstance(override, dict)):
        return override
    if override.get("kind") not in (None, inherited.get("kind")):
        return override  # a stage of another kind inherits nothing
    merged = dict(inherited)
    for key, value in override.items():
        if value is None and key in inherited:
            del merged[key]
        else:
            merged[key] = _merged(inherited.get(key), value)
    return merged
