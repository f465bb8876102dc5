"""A registered model's version, and the names of what is stored with it."""

from collections.abc import Mapping
from dataclasses import dataclass

ALIAS = "champion"
# Tags. A version that an early release registered has only the first two.
DIGEST, MODEL, CONTENT, EXAM = "burnish.digest", "burnish.model", "burnish.content", "burnish.exam"
REPLACED, REJECTED = "burnish.replaced", "burnish.rejected"
# Artifacts of the version's run.
EXAM_FILE, TRAINED_PROMPTS, LINEAGE, ADAPTER = "exams/{}.json", "trained_prompts.json", "lineage.json", "adapter"


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    run_id: str | None
    source: str
    tags: Mapping[str, str]

    @property
    def digest(self) -> str | None:
        return self.tags.get(DIGEST)

    @property
    def model(self) -> str | None:
        """What the recipe called it."""
        return self.tags.get(MODEL)

    @property
    def content(self) -> str:
        return self.tags.get(CONTENT) or self.digest or self.source

    @property
    def is_rejected(self) -> bool:
        return REJECTED in self.tags
