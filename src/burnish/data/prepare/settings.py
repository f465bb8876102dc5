"""The settings of a `prepare` stage, which turn sources into a dataset."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from burnish.core.settings import Settings
from burnish.data.sources import Source


class Decontamination(Settings):
    """Which rows are dropped because they would leak held-out prompts."""

    sources: list[Source] = Field(
        default_factory=list,
        description="Benchmarks whose prompts must not be in the dataset, in addition to those of the held-out "
        "splits. Their rows never enter the dataset.",
    )
    ngram: int | None = Field(
        default=None,
        ge=3,
        description="Also drop rows that share this many consecutive words with a prompt of `sources` or of the test "
        "split; 13 is a common choice. Leaving it unset matches whole prompts only.",
    )

    @model_validator(mode="after")
    def _sources_are_whole(self) -> Self:
        for source in self.sources:
            if any((source.limit, source.fraction, source.weight, source.into)):
                raise ValueError(
                    f"{source.name} is protected whole and feeds no split; "
                    "remove its `limit`, `fraction`, `weight` and `into`"
                )
        return self


class PrepareSettings(Settings):
    """Which sources to read, and how to split, clean and mix their rows."""

    sources: list[Source] = Field(
        min_length=1, description="The files, Hub datasets or outputs of other stages to read. A bare string is a path."
    )
    validation: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="The expected share of rows, from 0 to 1, for the validation split. Rows that `into` places "
        "do not count.",
    )
    test: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="The expected share of rows, from 0 to 1, for the test split. Rows that `into` places do not "
        "count.",
    )
    split_by: str | None = Field(
        default=None,
        description="A column, such as a customer's id, whose equal values keep rows in the same split; a row without "
        "a value is rejected. Leaving it unset keeps rows with the same prompt together, and rows that share "
        "an image.",
    )
    max_rejected: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="The share of bad rows, from 0 to 1, to tolerate. Above it the stage fails.",
    )
    max_length: PositiveInt | None = Field(
        default=None,
        description="Drop rows that have a sequence of more tokens than this, counted with the base model's "
        "tokenizer. Leaving it unset keeps rows of any length.",
    )
    dedup: Literal["none", "exact", "near"] = Field(
        default="exact",
        description="Which repeats of an earlier row to drop: `none`, `exact` copies, or `near` copies as well.",
    )
    similarity: float = Field(
        default=0.8,
        ge=0.5,
        le=1,
        description="With `dedup: near`, two rows are duplicates if they have at least this share of their word "
        "triples in common (Jaccard similarity, from 0.5 to 1).",
    )
    decontaminate: Decontamination = Field(
        default=Decontamination(),
        description="Further benchmarks to keep out of the dataset, and how to match their prompts. The prompts of "
        "the validation and test splits are always kept out of the train split.",
    )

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
        """Return every source that is read, each with the path of its key in these settings."""
        sources: list[tuple[tuple[str | int, ...], Source]] = []
        for index, source in enumerate(self.sources):
            sources.append((("sources", index), source))
        for index, source in enumerate(self.decontaminate.sources):
            sources.append((("decontaminate", "sources", index), source))
        return sources
