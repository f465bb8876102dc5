"""What the kinds that read a dataset's rows have in common."""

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
    data: str = Field(min_length=1)
    # A seeded sample of the rows. With `skip`, one stage can take the rows that another's `limit` left.
    limit: PositiveInt | None = None
    skip: NonNegativeInt = 0

    def for_smoke(self) -> Self:
        return self.model_copy(update={"limit": min(self.limit or SMOKE_ROWS, SMOKE_ROWS)})

    def records(self, context: Context, split: str = "train") -> Iterator[Record]:
        from burnish.data.store import read_split

        return read_split(context.path(self.data), split, limit=self.limit, skip=self.skip, seed=context.seed)


def check_shapes(key: Key, name: str, shapes: Iterable[Shape], dataset_type: DatasetType) -> None:
    for shape in sorted(shapes):
        if not can_convert(shape, dataset_type):
            wanted = " or ".join(DESCRIPTIONS[other] for other in Shape if can_convert(other, dataset_type))
            raise SettingError(key, f"is {name}, which holds {DESCRIPTIONS[shape]}. This stage needs {wanted}.")


def check_dataset(key: Key, name: str, folder: Path, dataset_type: DatasetType) -> None:
    from burnish.data.store import SPLITS, shapes_in

    check_shapes(key, name, {shape for split in SPLITS for shape in shapes_in(folder, split)}, dataset_type)
