"""Pin a recipe's Hub models, Hub datasets and past runs, in a lock file beside the recipe."""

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
# By type and then by name: a commit, or for a past run what `pin_past` returns.
Pins = dict[str, dict[str, Any]]
EVERYTHING = "*"  # what a bare `--refresh` asks for


@dataclass(frozen=True)
class HubReference:
    """Something that a recipe names and its lock file pins: a Hub model, a Hub dataset or a past run's model."""

    type: RepoType
    name: str  # ID or ID@REVISION
    key: Key  # from the top of the recipe
    aliases: tuple[str, ...]  # what else `--refresh` may call it


def lock_file(recipe: Recipe) -> Path:
    """Return the path of the recipe's lock file."""
    return recipe.file.with_suffix(".lock")


def read_pins(recipe: Recipe) -> Pins:
    """Return the recipe's pins. It starts from those of the recipes that it extends, so that they share outputs."""
    pins: Pins = {"model": {}, "dataset": {}, "run": {}}
    for document in reversed(recipe.document.chain()):
        name = Path(document.name).with_suffix(".lock")
        file = recipe.workspace.root / name
        try:
            stored = read_json(file) if file.exists() else {}
            for repo_type, known in pins.items():
                known.update(stored.get(repo_type, {}))
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{name} is damaged. Restore it from git, or delete it to pin afresh.") from error
    return pins


def pin(recipe: Recipe, references: list[HubReference], refresh: Collection[str], note: Callable[[str], None]) -> Pins:
    """Pin the references that are new or that `refresh` names, write the lock file, and return all pins."""
    known = {name for reference in references for name in _names_of(reference)}
    for name in refresh:
        if name != EVERYTHING and name not in known:
            hint = suggest(name, known)
            raise UserError(f"--refresh {name}: the recipe takes nothing of that name from the Hub.{hint}")
    pins = read_pins(recipe)
    resolved = set()  # several stages may name one repository
    for reference in references:
        name = reference.name
        old = pins[reference.type].get(name)
        if reference.type == "run":
            # Only its full name refreshes it, since in another clone the number means another run.
            if not old or name in refresh:
                with recipe.document.placing(*reference.key):
                    pins["run"][name] = pin_past(recipe.workspace, name)
            continue
        is_refreshed = EVERYTHING in refresh or not _names_of(reference).isdisjoint(refresh)
        if (old is None or is_refreshed) and (reference.type, name) not in resolved:
            resolved.add((reference.type, name))
            with recipe.document.placing(*reference.key):
                new = _commit(reference, note)
            pins[reference.type][name] = new
            note(f"{name} {'stays' if new == old else 'is now'} pinned to {new[:12]}.")
    # Pins that are no longer used stay, so that undoing an edit gets the same commit and the cached results.
    if references:
        content = {"format": 1, "model": pins["model"], "dataset": pins["dataset"]}
        if pins["run"]:
            content["run"] = pins["run"]
        write_json(lock_file(recipe), content)
    return pins


def _names_of(reference: HubReference) -> set[str]:
    """Return the names by which `--refresh` can ask for a reference."""
    return {reference.name, reference.name.partition("@")[0], *reference.aliases}


def _commit(reference: HubReference, note: Callable[[str], None]) -> str:
    """Return the commit that a reference points to now. Transient errors are retried."""
    repo, _, revision = reference.name.partition("@")
    try:
        return with_retries(
            partial(_fetch_commit, reference.type, repo, revision or None), f"find {repo} on the Hub", note
        )
    except (OSError, ValueError) as error:
        cause = refusal_cause(error)
        negation = "not a stage, a folder or" if reference.type == "model" else "not"
        raise SettingError(
            (),
            f"is {reference.name}, which is {negation} a {reference.type} that the Hub gives us ({cause}). "
            "Check the spelling; for a private or gated one, set HF_TOKEN.",
        ) from error


def _fetch_commit(repo_type: RepoType, repo: str, revision: str | None) -> str:
    """Ask the Hub for a revision's commit, or in offline mode its local cache."""
    import huggingface_hub as hub

    if hub.is_offline_mode():
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        cached = hub.snapshot_download(repo, repo_type=repo_type, revision=revision, allow_patterns="config.json")
        return Path(cached).name
    if repo_type == "dataset":
        return str(hub.dataset_info(repo, revision=revision).sha)
    return str(hub.get_hf_file_metadata(hub.hf_hub_url(repo, "config.json", revision=revision)).commit_hash)
