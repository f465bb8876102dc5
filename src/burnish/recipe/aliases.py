"""YAML's anchors, aliases and merge keys: limit what they repeat, and keep an edit from spreading through them."""

import math
import sys
from dataclasses import dataclass
from functools import cache
from io import StringIO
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
    event: AliasEvent
    target: Node
    parent: Node
    index: Node | int | None  # its key in a mapping, or its position in a list


class AliasComposer(Composer):
    """Lists a document's aliases, and refuses too many repeats before any is expanded."""

    def compose_document(self) -> Any:
        self.aliases: list[_Alias] = []
        self._repeated, self._size = 0.0, cache(self._expanded_size)
        return super().compose_document()

    def compose_node(self, parent: Any, index: Any) -> Any:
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
        if node.end_mark is None:  # still being read, so it holds itself
            return math.inf
        if isinstance(node, ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE
        children = node.value if isinstance(node, SequenceNode) else [one for pair in node.value for one in pair]
        return 1 + sum(map(self._size, children))


def yaml_reader() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = AliasComposer
    return yaml


def unshared(value: Any) -> Any:
    """Return a deep copy in which no two places hold the same object, as they do after `copy.deepcopy`."""
    if isinstance(value, dict):
        return {key: unshared(inner) for key, inner in value.items()}
    return [unshared(item) for item in value] if isinstance(value, list) else value


def inline(value: Any) -> str:
    """Return a value as YAML on one line."""
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump([unshared(value)], text)
    return text.getvalue().strip()[1:-1]


def detached(text: str, key: Key) -> str:
    """Return the same document, with each alias written out through which an edit of `key` would spread."""
    while True:
        yaml = yaml_reader()
        root = yaml.compose(text)
        if not (aliases := _aliases_of(key, root, yaml.composer.aliases)):
            return text
        for alias in reversed(aliases):
            value = inline(yaml.constructor.construct_document(alias.target))
            text = text[: alias.event.start_mark.index] + value + text[alias.event.end_mark.index :]


def _aliases_of(key: Key, root: Node, aliases: list[_Alias]) -> list[_Alias]:
    """Return the alias that the key's path goes through, or else those that repeat a part of that path."""
    path = [root]
    for part in key:
        if (child := _child(path[-1], str(part))) is None:
            return [alias for alias in aliases if alias.target in path]
        if crossed := [alias for alias in aliases if (alias.parent, alias.index) == (path[-1], child[0])]:
            return crossed
        path.append(child[1])
    # An anchor inside the old value goes with that value.
    replaced = range(path[-1].start_mark.index, path[-1].end_mark.index)
    return [alias for alias in aliases if alias.target in path or alias.target.start_mark.index in replaced]


def _child(node: Node, name: str) -> tuple[Node | int, Node] | None:
    """Return the key or position, and the value, if the node itself has them written."""
    if isinstance(node, MappingNode):
        return next((pair for pair in node.value if pair[0].value == name), None)
    items = node.value if isinstance(node, SequenceNode) else ()
    return next((pair for pair in enumerate(items) if str(pair[0]) == name), None)
