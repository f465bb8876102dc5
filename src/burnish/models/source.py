"""Where a model's files are."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.data.images import ImageStore

# The weights of a model that llama.cpp runs. Its folder also has the config and the tokenizer of its original.
GGUF_FILE = "model.gguf"


@dataclass(frozen=True)
class ModelSource:
    """A model's folder, or its Hub id and commit."""

    location: str  # a folder, or a Hub id
    commit: str | None = None  # set for a Hub id
    trust_remote_code: bool = False
    path: str | None = None  # a folder as the recipe sees it, which outputs can name
    images: ImageStore | None = field(default=None, compare=False)  # those that the model's job may give it

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_pretrained`."""
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}

    @property
    def gguf(self) -> Path | None:
        """The file with the weights, if they are in llama.cpp's format."""
        file = Path(self.location, GGUF_FILE)
        return file if file.is_file() and not any(file.parent.glob("*.safetensors")) else None
