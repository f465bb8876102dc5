"""Save a released model in MLflow's format, for `mlflow.pyfunc` and `mlflow.transformers` to load."""

import shutil
from importlib.metadata import version as installed_version
from importlib.resources import files
from pathlib import Path
from typing import Any

from burnish.data.tokenization.chat import ChatFormat
from burnish.models.source import ModelSource
from burnish.sampling.generation import Generation
from burnish.system.storage import digest, write_text
from burnish.tracking.versions import CARD

# The modules that `pyfunc.py` imports.
_HELPERS = ("image_files", "row_template")


def save_for_mlflow(folder: Path, snapshot: Path, card: str, generation: str | None) -> None:
    """Copy a model's folder into `snapshot`. A GGUF model, or a plugin's that is not Transformers', gets no flavour.

    `generation` is the gate's settings as JSON. A version from an earlier release has none, and decodes greedily.
    """
    if (folder / "config.json").is_file() and not ModelSource(str(folder)).gguf:
        settings = Generation.model_validate_json(generation or "{}")
        _save_transformers_flavour(folder, snapshot, card, bool(settings.constraint() and not settings.choices))
        _replace_pyfunc_flavour(folder, snapshot, settings)
    else:
        shutil.copytree(folder, snapshot / "model")
    # MLflow's own copy of the card lacks the front matter.
    (snapshot / CARD).write_text(card, encoding="utf-8")


def _save_transformers_flavour(folder: Path, snapshot: Path, card: str, has_grammar: bool) -> None:
    import mlflow.transformers
    from huggingface_hub import ModelCard

    libraries = ["torch", "transformers", "accelerate", "pillow"] + (["llguidance"] if has_grammar else [])
    requirements = [f"{name}=={installed_version(name).partition('+')[0]}" for name in libraries]
    mlflow.transformers.save_model(
        str(folder),
        str(snapshot),
        task="llm/v1/chat",
        model_card=ModelCard(card, ignore_metadata_errors=True),
        pip_requirements=requirements,
    )
    # MLflow mistakes the folder's path for a Hub id, and writes a file to say that it found no licence on the Hub.
    (snapshot / "LICENSE.txt").unlink(missing_ok=True)


def _replace_pyfunc_flavour(folder: Path, snapshot: Path, generation: Generation) -> None:
    """Make `mlflow.pyfunc` load the model with `pyfunc.py`. MLflow's own wrapper samples, and takes only messages."""
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    from burnish.data.tokenization.encoder import Encoder
    from burnish.sampling.choices import answer_ids
    from burnish.sampling.grammar import lark_grammar

    encoder = Encoder.load(str(folder), ChatFormat(), trust_remote_code=any(folder.glob("*.py")))
    opening, ending = encoder.around_answer()
    decoding: dict[str, Any] = {
        "max_tokens": generation.max_new_tokens,
        "temperature": generation.temperature or 0.0,
        "top_p": generation.top_p,
        "top_k": generation.top_k,
        "min_p": generation.min_p or 0.0,
        "repetition_penalty": generation.repetition_penalty,
    }
    code = (files("burnish.tracking") / "pyfunc.py").read_text(encoding="utf-8")
    helpers = {name: (files("burnish.data") / f"{name}.py").read_text(encoding="utf-8") for name in _HELPERS}
    # One process may load versions from several releases, and Python imports a name only once.
    module = f"burnish_model_{digest(code, helpers)[:8]}"
    write_text(snapshot / "code" / f"{module}.py", code.replace("from burnish.data.", f"from {module}_"))
    for name, text in helpers.items():
        write_text(snapshot / "code" / f"{module}_{name}.py", text)

    model = Model.load(snapshot)
    config = {"decoding": decoding, "stop_ids": list(encoder.stop_ids), "opening": opening, "ending": ending}
    if generation.choices:
        config["choices"] = [answer_ids(encoder, choice) for choice in generation.choices]
    elif generation.constraint():
        config["grammar"] = lark_grammar(encoder, generation)
    model.flavors["python_function"] |= {"loader_module": module, "code": "code", "config": config}
    # A schema of inputs would allow only one form of them.
    params = [
        ParamSpec(name, "long" if isinstance(value, int) else "double", value) for name, value in decoding.items()
    ]
    model.signature = ModelSignature(params=ParamSchema(params))
    model.save(snapshot / "MLmodel")
