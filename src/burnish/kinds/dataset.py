"""The base class of the kinds that read a dataset's rows, and checks that a dataset suits a stage."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt

from burnish.data.records import DESCRIPTIONS, DatasetType, Record, Shape, can_convert
from burnish.errors import Key, SettingError
from burnish.kinds.context import Context
from burnish.kinds.stage import Stage

SMOKE_ROWS = 8


class DatasetStage(Stage):
    """A stage that reads the rows of a dataset that an earlier stage made."""

    data: str = Field(min_length=1, description="The stage that made the dataset.")
    limit: PositiveInt | None = Field(
        None, description="Read only a seeded sample of this many rows of a split. By default all rows are read."
    )
    skip: NonNegativeInt = Field(
        0,
        description="Leave out the rows that a `limit` of this size would take, so that a later stage can "
        "get rows that an earlier one has not seen.",
    )

    def for_smoke(self) -> Self:
        return self.model_copy(update={"limit": min(self.limit or SMOKE_ROWS, SMOKE_ROWS)})

    def records(self, context: Context, split: str = "train") -> Iterator[Record]:
        """Return the rows of a split that `limit` and `skip` select."""
        from burnish.data.store import read_split

        return read_split(context.path(self.data), split, limit=self.limit, skip=self.skip, seed=context.seed)


def check_shapes(key: Key, name: str, shapes: Iterable[Shape], dataset_type: DatasetType) -> None:
    """Raise a `SettingError` if the dataset `name` has a shape of row that cannot be read as `dataset_type`."""
    for shape in sorted(shapes):
        if not can_convert(shape, dataset_type):
            wanted = " or ".join(DESCRIPTIONS[other] for other in Shape if can_convert(other, dataset_type))
            raise SettingError(key, f"is {name}, which holds {DESCRIPTIONS[shape]}. This stage needs {wanted}.")


def check_dataset(key: Key, name: str, folder: Path, dataset_type: DatasetType) -> None:
    """Run `check_shapes` on the shapes that a finished dataset holds."""
    from burnish.data.store import SPLITS, shapes_in

    check_shapes(key, name, {shape for split in SPLITS for shape in shapes_in(folder, split)}, dataset_type)
