"""Write a model's GGUF folder with llama.cpp's own converter and quantiser."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from burnish.errors import UserError
from burnish.gguf.modelfile import modelfile
from burnish.models.source import GGUF_FILE
from burnish.sampling.generation import GENERATION_FILE, Generation
from burnish.system.storage import write_json, write_text

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

# The types that need no importance matrix.
Quantization = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_0", "q3_k_m", "q2_k"]
_CONVERTER = "convert_hf_to_gguf.py"
_UNQUANTISED = ("f32", "f16", "bf16")


def require_programs() -> None:
    """Raise a `UserError` unless llama.cpp's programs and the converter's libraries are installed."""
    from burnish.sampling.llama_cpp import find_program

    for name in (_CONVERTER, "llama-quantize", "llama-server"):
        find_program(name)
    if not (find_spec("gguf") and find_spec("sentencepiece")):
        raise UserError("llama.cpp's converter needs burnish's `gguf` extra. Install burnish with that extra.")


def convert(original: Path, folder: Path, quantization: Quantization, scratch: Path) -> None:
    """Write the GGUF file into `folder`, with the original's config and tokenizer beside it."""
    from burnish.sampling.llama_cpp import find_program

    shutil.copytree(original, folder, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("*.safetensors*"))
    target = folder / GGUF_FILE
    is_quantised = quantization not in _UNQUANTISED
    # "auto" is a 16-bit type that suits the weights. The name would otherwise be that of a temporary folder.
    converted, precision = (scratch / "unquantised.gguf", "auto") if is_quantised else (target, quantization)
    options = ["--outfile", str(converted), "--outtype", precision, "--model-name", "model"]
    _run("converter", [sys.executable, find_program(_CONVERTER), str(original), *options])
    if is_quantised:
        _run("quantiser", [find_program("llama-quantize"), str(converted), str(target), quantization])
        converted.unlink()


def write_settings(folder: Path, encoder: "Encoder", generation: Generation, note: Callable[[str], None]) -> None:
    """Write how the model decodes, for Ollama, for llama.cpp and for burnish."""
    from burnish.sampling.llama_cpp import choices_grammar

    write_text(folder / "Modelfile", modelfile(encoder, generation, note))
    write_text(folder / GENERATION_FILE, generation.model_dump_json(exclude_defaults=True))
    if generation.choices:
        write_text(folder / "grammar.gbnf", choices_grammar(encoder, generation.choices))
    elif generation.json_schema is not None:
        write_json(folder / "schema.json", generation.json_schema)


def _run(what: str, command: list[str]) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if done.returncode:
        last_lines = "\n".join(done.stdout.strip().splitlines()[-4:])
        raise UserError(
            f"llama.cpp's {what} failed. A newer llama.cpp may know this model. It ended with:\n{last_lines}"
        )
