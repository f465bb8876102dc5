"""The settings that turn sources into a dataset."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from burnish.core.settings import Settings
from burnish.data.sources import Source


class Decontamination(Settings):
    """Which rows are dropped because they would give away held-out prompts."""

    # Benchmarks to protect besides the test split. Their rows never enter the dataset.
    sources: list[Source] = Field(default_factory=list)
    # Also drop rows that share this many words in a row with a protected prompt.
    ngram: int | None = Field(None, ge=3)

    @model_validator(mode="after")
    def _sources_are_whole(self) -> Self:
        for source in self.sources:
            if (source.limit, source.weight, source.into) != (None, None, None):
                raise ValueError(
                    f"{source.name} is protected whole and feeds no split; remove its `limit`, `weight` and `into`"
                )
        return self


class PrepareSettings(Settings):
    sources: list[Source] = Field(min_length=1)
    validation: float = Field(0.05, ge=0, le=1)
    test: float = Field(0.05, ge=0, le=1)
    split_by: str | None = None
    max_rejected: float = Field(0.05, ge=0, le=1)
    max_length: PositiveInt | None = None
    dedup: Literal["none", "exact", "near"] = "exact"
    # The share of word triples in common from which `dedup: near` counts two rows as one.
    similarity: float = Field(0.8, ge=0.5, le=1)
    decontaminate: Decontamination = Decontamination()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation + self.test > 1:
            raise ValueError("`validation` and `test` are shares of the rows, and add up to more than 1")
        if self.similarity != type(self).model_fields["similarity"].default and self.dedup != "near":
            raise ValueError("`similarity` only applies with `dedup: near`; set that, or remove it")
        for source in self.sources:
            if source.weight is not None and source.into not in (None, "train"):
                raise ValueError(
                    f"`weight` is a share of the training rows, and {source.name} feeds only "
                    f"{source.into}; use `limit` instead"
                )
        training = [source for source in self.sources if source.into in (None, "train")]
        unweighted = [source for source in training if source.weight is None]
        if 0 < len(unweighted) < len(training):
            raise ValueError(
                f"{unweighted[0].name} has no `weight`, but other sources have; "
                "give one to every source that feeds the train split, or to none"
            )
        return self

    def all_sources(self) -> list[tuple[tuple[str | int, ...], Source]]:
        """Every source that is read, each with its key in these settings."""
        return [
            *((("sources", index), source) for index, source in enumerate(self.sources)),
            *((("decontaminate", "sources", index), source) for index, source in enumerate(self.decontaminate.sources)),
        ]
