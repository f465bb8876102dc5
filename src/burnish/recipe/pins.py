"""What a recipe's Hub models, Hub datasets and past runs are pinned to, in a lock file beside it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from burnish.errors import Key, SettingError, UserError, suggest
from burnish.recipe.loading import Recipe
from burnish.recipe.past_runs import pin_past
from burnish.system.retries import refusal_cause, with_retries
from burnish.system.storage import read_json, write_json

RepoType = Literal["model", "dataset", "run"]
Pins = dict[str, dict[str, Any]]
EVERYTHING = "*"


@dataclass(frozen=True)
class HubReference:
    type: RepoType
    name: str  # ID or ID@REVISION
    key: Key  # from the top of the recipe
    aliases: tuple[str, ...]  # what else `--refresh` may call it


def lock_file(recipe: Recipe) -> Path:
    return recipe.file.with_suffix(".lock")


def read_pins(recipe: Recipe) -> Pins:
    """A recipe starts from the pins of those that it extends, so that they share their outputs."""
    pins: Pins = {kind: {} for kind in ("model", "dataset", "run")}
    for name in (Path(document.name).with_suffix(".lock") for document in reversed(recipe.document.chain())):
        try:
            stored = read_json(file) if (file := recipe.workspace.root / name).exists() else {}
            pins = {kind: known | dict(stored.get(kind, {})) for kind, known in pins.items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{name} is damaged. Restore it from git, or delete it to pin afresh.") from error
    return pins


def pin(recipe: Recipe, references: list[HubReference], refresh: Collection[str], note: Callable[[str], None]) -> Pins:
    """Resolve what is new or is to be refreshed, and write the lock file."""
    known = {name for one in references for name in (one.name, one.name.partition("@")[0], *one.aliases)}
    for name in set(refresh) - known - {EVERYTHING}:
        raise UserError(f"--refresh {name}: the recipe takes nothing of that name from the Hub.{suggest(name, known)}")
    pins = read_pins(recipe)
    resolved = set()
    for one in references:
        old = pins[one.type].get(one.name)
        asked = {EVERYTHING, one.name, one.name.partition("@")[0], *one.aliases} & set(refresh)
        if one.type == "run":
            with recipe.document.placing(*one.key):
                # Not with everything else, since in another clone the number means another run.
                pins["run"][one.name] = old if old and one.name not in refresh else pin_past(recipe.workspace, one.name)
        elif (old is None or asked) and (one.type, one.name) not in resolved:
            resolved.add((one.type, one.name))
            with recipe.document.placing(*one.key):
                new = pins[one.type][one.name] = _commit(one, note)
            note(f"{one.name} {'stays' if new == old else 'is now'} pinned to {new[:12]}.")
    # Pins that are no longer used stay, so that undoing an edit gets the same commit and the cached results.
    if references:
        write_json(
            lock_file(recipe), {"format": 1, **{kind: one for kind, one in pins.items() if one or kind != "run"}}
        )
    return pins


def _commit(reference: HubReference, note: Callable[[str], None]) -> str:
    repo, _, revision = reference.name.partition("@")
    try:
        return with_retries(partial(_ask, reference.type, repo, revision or None), f"find {repo} on the Hub", note)
    except (OSError, ValueError) as error:
        cause = refusal_cause(error)
        local = "not a stage, a folder or" if reference.type == "model" else "not"
        raise SettingError(
            (),
            f"is {reference.name}, which is {local} a {reference.type} that the Hub gives us ({cause}). "
            "Check the spelling; for a private or gated one, set HF_TOKEN.",
        ) from error


def _ask(repo_type: RepoType, repo: str, revision: str | None) -> str:
    import huggingface_hub as hub

    if hub.is_offline_mode():
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        cached = hub.snapshot_download(repo, repo_type=repo_type, revision=revision, allow_patterns="config.json")
        return Path(cached).name
    if repo_type == "dataset":
        return str(hub.dataset_info(repo, revision=revision).sha)
    return str(hub.get_hf_file_metadata(hub.hf_hub_url(repo, "config.json", revision=revision)).commit_hash)
