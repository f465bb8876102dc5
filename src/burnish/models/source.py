"""Where a model's files are."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelSource:
    """A model's folder, or its Hub id and commit."""

    location: str  # a folder, or a Hub id
    commit: str | None = None  # set for a Hub id
    trust_remote_code: bool = False
    path: str | None = None  # a folder as the recipe sees it, which outputs can name

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_pretrained`."""
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}
