"""YAML's anchors, aliases and merge keys: limit what they repeat, and keep an edit from spreading through them."""

import math
import sys
from dataclasses import dataclass
from functools import cache
from io import StringIO
from itertools import chain
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from burnish.errors import Key

MAX_REPEATED_VALUES = 100_000
_CHARACTERS_PER_VALUE = 100


class TooManyRepeats(MarkedYAMLError):
    """Aliases repeat more than the limit. Nested ones multiply, so ten lines can stand for billions of values."""


@dataclass(frozen=True)
class _Alias:
    """One use of `*name`: the node that it repeats, and where it stands."""

    event: AliasEvent
    target: Node
    parent: Node
    index: Node | int | None  # its key in a mapping, or its position in a list


class AliasComposer(Composer):
    """Lists a document's aliases, and refuses too many repeats before any is expanded."""

    def compose_document(self) -> Any:
        """Compose a document, starting a new list of aliases."""
        self.aliases: list[_Alias] = []
        self._repeated = 0.0
        self._size = cache(self._expanded_size)
        return super().compose_document()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose a node. If it is an alias, record it and count the values that it repeats."""
        event = self.parser.peek_event()
        node = super().compose_node(parent, index)
        if isinstance(event, AliasEvent):
            self.aliases.append(_Alias(event, node, parent, index))
            self._repeated += self._size(node)
            if self._repeated > MAX_REPEATED_VALUES:
                problem = f"with *{event.anchor}, aliases repeat more than the limit of {MAX_REPEATED_VALUES:,} values"
                raise TooManyRepeats(problem=problem, problem_mark=event.start_mark)
        return node

    def _expanded_size(self, node: Node) -> float:
        """Return how many values a node holds once its aliases are expanded. A long text counts as several."""
        if node.end_mark is None:  # still being read, so this alias is inside its own anchor
            return math.inf
        if isinstance(node, ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE
        children = node.value if isinstance(node, SequenceNode) else chain.from_iterable(node.value)
        return 1 + sum(map(self._size, children))


def yaml_reader() -> YAML:
    """Return a safe YAML 1.2 reader that limits aliases."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = AliasComposer
    return yaml


def unshared(value: Any) -> Any:
    """Return a deep copy in which no two places hold the same object. `copy.deepcopy` would keep them shared."""
    if isinstance(value, dict):
        return {key: unshared(inner) for key, inner in value.items()}
    return [unshared(item) for item in value] if isinstance(value, list) else value


def inline(value: Any) -> str:
    """Return a value as YAML on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = True
    yaml.width = sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    text = StringIO()
    # Inside a list, whose brackets are cut off again: a bare scalar would get an end-of-document marker.
    yaml.dump([unshared(value)], text)
    return text.getvalue().strip()[1:-1]


def detached(text: str, key: Key) -> str:
    """Return the document with aliases written out in full, wherever an edit of `key` would spread through them."""
    while True:
        yaml = yaml_reader()
        root = yaml.compose(text)
        aliases = _aliases_of(key, root, yaml.composer.aliases)
        if not aliases:
            return text
        for alias in reversed(aliases):  # from the end, so that earlier positions stay valid
            value = inline(yaml.constructor.construct_document(alias.target))
            text = text[: alias.event.start_mark.index] + value + text[alias.event.end_mark.index :]


def _aliases_of(key: Key, root: Node, aliases: list[_Alias]) -> list[_Alias]:
    """Return the alias that the key's path goes through, or else those that repeat a part of that path."""
    path = [root]
    for part in key:
        child = _child(path[-1], str(part))
        if child is None:
            return [alias for alias in aliases if alias.target in path]
        index, value = child
        crossed = [alias for alias in aliases if (alias.parent, alias.index) == (path[-1], index)]
        if crossed:
            return crossed
        path.append(value)
    # An anchor inside the old value disappears with that value, so its aliases count too.
    replaced = range(path[-1].start_mark.index, path[-1].end_mark.index)
    return [alias for alias in aliases if alias.target in path or alias.target.start_mark.index in replaced]


def _child(node: Node, name: str) -> tuple[Node | int, Node] | None:
    """Return the key (or position) and the value of a node's entry `name`, if it is written in the node itself."""
    if isinstance(node, MappingNode):
        return next(((key, value) for key, value in node.value if key.value == name), None)
    items = node.value if isinstance(node, SequenceNode) else ()
    return next(((index, item) for index, item in enumerate(items) if str(index) == name), None)
