"""A registered model's version, and the names of what is stored with it."""

from collections.abc import Mapping
from dataclasses import dataclass

ALIAS = "champion"
# Tags. A version that an early release registered has only the first two.
DIGEST, MODEL, CONTENT, EXAM = "burnish.digest", "burnish.model", "burnish.content", "burnish.exam"
# Those that change: the champion before it, why it was rolled back, the best champion before it as METRIC:NUMBER,
# and the gate that promoted it.
CHANGING = REPLACED, REJECTED, BEST, GATE = "burnish.replaced", "burnish.rejected", "burnish.best", "burnish.gate"
# Only in MLflow: on a version whose files have not been uploaded, and on the registered model.
PENDING, REVISION = "burnish.pending", "burnish.revision"
# Attachments.
CARD = "model_card.md"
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
