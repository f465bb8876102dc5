"""`burnish export`: copy a model and its card into a folder or onto the Hub."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, UserError
from burnish.runner.commands.models import FinishedModel
from burnish.sampling.generation import GENERATION_FILE
from burnish.system.retries import refusal_cause, with_retries
from burnish.system.storage import read_json, write_text


def require_free(target: Path) -> None:
    """Raise a `UserError` unless `target` is a new or empty folder."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Name a new or empty folder.")


def export_to_folder(model: FinishedModel, target: Path, as_adapter: bool) -> None:
    """Copy a model into a new or empty folder. The folder appears whole or not at all."""
    require_free(target)
    files = _files(model, as_adapter)
    texts = _texts(model, as_adapter)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        for name, text in texts.items():
            write_text(draft / name, text)
        for name, file in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft / name)
        draft.replace(target)


def export_to_hub(
    model: FinishedModel, repo: str, as_adapter: bool, is_public: bool, note: Callable[[str], None]
) -> str:
    """Upload a model in one commit, and return that commit's URL. A new repository is private unless `is_public`."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    contents: dict[str, Any] = _files(model, as_adapter)
    contents |= {name: text.encode() for name, text in _texts(model, as_adapter).items()}

    def upload() -> str:
        api = HfApi()
        name = api.create_repo(repo, private=not is_public, exist_ok=True).repo_id
        # Delete an earlier export's weights: Transformers would prefer its single file, or its adapter, to these.
        outdated = [path for path in api.list_repo_files(name) if _is_weights(path) and path not in contents]
        changes: list[Any] = [CommitOperationDelete(path) for path in outdated]
        changes += [CommitOperationAdd(path, content) for path, content in contents.items()]
        return api.create_commit(name, changes, commit_message=f"Export {model.name}").commit_url

    try:
        return with_retries(upload, f"upload to {repo}", note)
    except (OSError, ValueError) as error:
        cause = refusal_cause(error)
        raise BurnishError(f"Could not upload to {repo}: {cause}. Check that HF_TOKEN may write there.") from error


def adapter_base(model: FinishedModel) -> str:
    """Return the name or path of the model on which the LoRA adapter must be loaded."""
    return read_json(_adapter(model) / "adapter_config.json")["base_model_name_or_path"]


def _files(model: FinishedModel, as_adapter: bool) -> dict[str, Path]:
    """Return the files to export, by their names in the export.

    An adapter goes with the tokenizer, which holds the chat format that it was trained on.
    """
    files = {
        file.relative_to(model.folder).as_posix(): file for file in sorted(model.folder.rglob("*")) if file.is_file()
    }
    files.pop("README.md", None)
    if not as_adapter:
        return files
    tokenizer_files = {name: file for name, file in files.items() if not _is_weights(name) and name != "config.json"}
    return tokenizer_files | {file.name: file for file in _adapter(model).iterdir() if file.is_file()}


def _texts(model: FinishedModel, as_adapter: bool) -> dict[str, str]:
    """Return the files that an export adds: the card, and the constraint if the model has one."""
    texts = {"README.md": _card(model, as_adapter)}
    if model.generation.constraint():
        texts[GENERATION_FILE] = model.generation.model_dump_json(exclude_defaults=True)
    return texts


def _card(model: FinishedModel, as_adapter: bool) -> str:
    if not as_adapter:
        return model.card
    card = model.card.replace('library_name: "transformers"', 'library_name: "peft"', 1)
    return f"{card}\nThese files are the LoRA adapter alone. Load it on `{adapter_base(model)}`.\n"


def _adapter(model: FinishedModel) -> Path:
    if model.adapter is None:
        raise UserError(f"{model.name} has no adapter, since it was not trained with `lora`. Leave out --adapter.")
    return model.adapter


def _is_weights(name: str) -> bool:
    """Return whether this top-level file holds weights, or tells Transformers which to load."""
    return "/" not in name and name.endswith((".safetensors", ".safetensors.index.json", "adapter_config.json"))
