"""Apply `--set KEY=VALUE` to a recipe's text, keeping its comments."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from io import StringIO
from typing import Any

from ruamel.yaml import YAML, YAMLError

from burnish.errors import Key, UserError, suggest
from burnish.recipe.aliases import TooManyRepeats, detached, inline, unshared
from burnish.recipe.document import Document, parse_yaml


def parse_assignment(assignment: str, flag: str = "--set") -> tuple[str, Any]:
    """Split `KEY=VALUE` into the dotted key and the value, which is parsed as YAML."""
    dotted, equals, text = assignment.partition("=")
    if not (equals and all(dotted.split("."))):
        example = ", such as stages.dpo.trainer.beta=0.2" if flag == "--set" else ""
        raise UserError(f"{flag} {assignment}: write KEY=VALUE{example}.")
    try:
        return dotted, parse_yaml(text)
    except TooManyRepeats as error:
        raise UserError(f"{flag} {dotted}: {error.problem}.") from error
    except YAMLError as error:
        raise UserError(f"{flag} {assignment}: the value is not valid YAML. Put it in quotes.") from error


def as_assignments(settings: Mapping[str, Any] | None) -> list[str]:
    """Turn values by dotted key into `KEY=VALUE` texts."""
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in (settings or {}).items()]


def with_setting(document: Document, assignment: str) -> Document:
    """Return the document with one setting changed. Settings that shared its value through an anchor keep theirs."""
    dotted, value = parse_assignment(assignment)
    value_text = assignment.partition("=")[2]
    key = _full_key(document, dotted)
    wanted = unshared(document.data)
    _assign(wanted, key, value, assignment)
    if repr(wanted) == repr(document.data):  # as text, since to Python 1 equals true
        return document
    without_aliases = replace(document, text=detached(document.text, key))
    # Take the first way of editing whose result parses to exactly what is wanted.
    for edit in (_replaced, _rewritten):
        with suppress(YAMLError):
            edited = edit(without_aliases, key, value_text)
            if edited and parse_yaml(edited) == wanted:
                return replace(document, text=edited)
    raise UserError(f"--set {assignment}: {document.name} cannot be changed in that setting alone. Edit it by hand.")


def _replaced(document: Document, key: Key, text: str) -> str | None:
    """Replace the value's text, if it is written already. That keeps the file's spacing too."""
    _, node = document.find(key)
    if node is None:
        return None
    return document.text[: node.start_mark.index] + text + document.text[node.end_mark.index :]


def _rewritten(document: Document, key: Key, text: str) -> str:
    """Set the value by loading and dumping the whole file, which keeps its comments but not all of its spacing."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    tree = yaml.load(document.text)
    data = document.data
    # What a merge key brings in belongs to its anchor, so the edit goes into a copy.
    for depth, part in enumerate(key[:-1], 1):
        data = data[int(part)] if isinstance(data, list) else data.get(str(part)) or {}
        if data and document.find(key[:depth])[1] is None:
            _assign(tree, key[:depth], yaml.load(inline(data)), text)
            break
    _assign(tree, key, yaml.load(text), text)
    written = StringIO()
    yaml.dump(tree, written)
    return written.getvalue()


def _full_key(document: Document, dotted: str) -> Key:
    """Return the key from the top of the recipe, adding the leading `stages` that users may leave out."""
    key = tuple(dotted.split("."))
    stages = document.whole.get("stages")
    if not isinstance(stages, dict):
        return key
    if len(key) > 1 and key[0] in stages and key[0] not in document.whole:
        key = ("stages", *key)
    if key[0] == "stages" and len(key) > 2 and key[1] not in stages:
        raise UserError(f"--set {dotted}: the recipe has no stage {key[1]}.{suggest(key[1], map(str, stages))}")
    return key


def _assign(tree: Any, key: Key, value: Any, assignment: str) -> None:
    """Set a key in nested data, creating mappings on the way. `assignment` is for the error message."""
    for depth, part in enumerate(key, 1):
        if isinstance(tree, list) and str(part).isdigit() and int(part) < len(tree):
            part = int(part)
        elif not isinstance(tree, dict):
            place = ".".join(map(str, key[: depth - 1]))
            raise UserError(f"--set {assignment}: {place} is {tree!r:.40}, which has no {part}.")
        if depth == len(key):
            tree[part] = value
        elif isinstance(tree, dict) and tree.get(part) is None:
            tree[part] = {}
        tree = tree[part]
