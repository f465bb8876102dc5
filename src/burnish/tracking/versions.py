"""A version of a registered model, and the names of the tags and attachments that are stored with it."""

from collections.abc import Mapping
from dataclasses import dataclass

from burnish.sampling.generation import Generation

ALIAS = "champion"

# Tags that never change. A version from an early release of burnish has only the first two.
DIGEST = "burnish.digest"  # identifies the release: the model's content, with any chat format that was applied to it
MODEL = "burnish.model"  # the model's name in the recipe
CONTENT = "burnish.content"  # identifies the model's content alone
EXAM = "burnish.exam"  # identifies the evaluation that the gate judged it on
GENERATION = "burnish.generation"  # the settings with which the gate generated, as JSON

# Tags that promotions and rollbacks change.
REPLACED = "burnish.replaced"  # the number of the champion before it
REJECTED = "burnish.rejected"  # present if it was rolled back, and says when
BEST = "burnish.best"  # the best champion before it, as METRIC:NUMBER
GATE = "burnish.gate"  # the gate that promoted it
CHANGING = (REPLACED, REJECTED, BEST, GATE)

# Tags that exist only in MLflow.
PENDING = "burnish.pending"  # on a version whose files have not been uploaded
REVISION = "burnish.revision"  # on the registered model: the revision of the record that MLflow matches

# Attachments.
CARD = "model_card.md"
EXAM_FILE = "exams/{}.json"  # the per-row scores on the evaluation with this id
TRAINED_PROMPTS = "trained_prompts.json"
LINEAGE = "lineage.json"
ADAPTER = "adapter"


@dataclass(frozen=True)
class Version:
    """One version of a registered model, from the champion's record or from MLflow."""

    name: str
    number: int
    run_id: str | None  # of the MLflow run that holds its files. None for a version from the record.
    source: str  # the path or URI of its files
    tags: Mapping[str, str]

    @property
    def digest(self) -> str | None:
        """The hash by which a gate recognises a model that it has released before. None if registered by hand."""
        return self.tags.get(DIGEST)

    @property
    def model(self) -> str | None:
        """The model's name in the recipe that released it."""
        return self.tags.get(MODEL)

    @property
    def content(self) -> str:
        """An id of the model's content. A version without that tag falls back on its digest, then on its source."""
        return self.tags.get(CONTENT) or self.digest or self.source

    @property
    def generation(self) -> Generation:
        """The settings with which the gate generated. A version from an early release has the defaults."""
        return Generation.model_validate_json(self.tags.get(GENERATION) or "{}")

    @property
    def is_rejected(self) -> bool:
        """Whether this version was rolled back."""
        return REJECTED in self.tags
