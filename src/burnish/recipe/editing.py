"""`--set KEY=VALUE`: change a recipe's text and keep its comments."""

import copy
from io import StringIO
from typing import Any

from ruamel.yaml import YAML, YAMLError

from burnish.errors import Key, UserError, suggest
from burnish.recipe.document import Document, parse_yaml


def parse_assignment(assignment: str, flag: str = "--set") -> tuple[str, Any]:
    dotted, equals, text = assignment.partition("=")
    if not (equals and all(dotted.split("."))):
        example = ", such as stages.dpo.trainer.beta=0.2" * (flag == "--set")
        raise UserError(f"{flag} {assignment}: write KEY=VALUE{example}.")
    try:
        return dotted, parse_yaml(text)
    except YAMLError as error:
        raise UserError(f"{flag} {assignment}: the value is not valid YAML. Put it in quotes.") from error


def with_setting(document: Document, assignment: str) -> Document:
    (dotted, value), text = parse_assignment(assignment), assignment.partition("=")[2]
    key = _full_key(document, dotted)
    wanted = copy.deepcopy(document.data)
    _assign(wanted, key, value, assignment)
    # Where the value is written already, replacing its text keeps the file's spacing too.
    if (node := document.find(key)[1]) is not None:
        edited = document.text[: node.start_mark.index] + text + document.text[node.end_mark.index :]
        try:
            if parse_yaml(edited) == wanted:
                return Document(document.name, edited, document.parent)
        except YAMLError:
            pass
    yaml, written = YAML(), StringIO()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    tree = yaml.load(document.text)
    _assign(tree, key, yaml.load(text), assignment)
    yaml.dump(tree, written)
    return Document(document.name, written.getvalue(), document.parent)


def _full_key(document: Document, dotted: str) -> Key:
    """`stages.` may be left out."""
    key = tuple(dotted.split("."))
    stages = document.whole.get("stages")
    is_stage = isinstance(stages, dict) and key[0] in stages and len(key) > 1 and key[0] not in document.whole
    key = ("stages", *key) if is_stage else key
    if key[0] == "stages" and len(key) > 2 and isinstance(stages, dict) and key[1] not in stages:
        raise UserError(f"--set {dotted}: the recipe has no stage {key[1]}.{suggest(key[1], map(str, stages))}")
    return key


def _assign(tree: Any, key: Key, value: Any, assignment: str) -> None:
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
