"""Find the column of a dataset that a user means by its name in the original files."""

from collections.abc import Iterable, Mapping, Sequence

from burnish.data.prepare.settings import PrepareSettings
from burnish.data.readers.columns import KNOWN_NAMES, PARTS
from burnish.data.row_template import find_column, fold_name
from burnish.data.sources import Source
from burnish.kinds.stage import Stage
from burnish.scoring.settings import SOLUTION

# A column with one of these names is read as the row's completion, which an evaluation knows as its solution.
_SOLUTION_NAMES = {name for part in ("completion", "chosen", "solution") for group in PARTS[part] for name in group}


def sources_behind(datasets: Iterable[str], stages: Mapping[str, Stage]) -> list[Source]:
    """Return the sources from which these stages' rows come, through any number of stages, the nearest first."""
    names = list(datasets)
    sources: list[Source] = []
    for name in names:
        stage = stages.get(name)
        own: list[Source] = stage.sources if isinstance(stage, PrepareSettings) else []
        sources += own
        earlier = [getattr(stage, "data", None), *(source.stage for source in own)]
        names += [other for other in earlier if isinstance(other, str) and other not in names]
    return sources


def renamed_columns(names: Iterable[str], dataset: str, stages: Mapping[str, Stage]) -> dict[str, str]:
    """Return the dataset's name for each of `names` that the `columns` of a source behind it has renamed."""
    renamed = {}
    for source in sources_behind([dataset], stages):
        for new_name, column in source.columns.items():
            if column and new_name in _SOLUTION_NAMES:
                renamed[fold_name(column)] = SOLUTION
            elif column and new_name not in KNOWN_NAMES:
                renamed[fold_name(column)] = new_name
    return {name: new_name for name in names if (new_name := renamed.get(fold_name(name), name)) != name}


def column_for(name: str, columns: Sequence[str]) -> str | None:
    """Return the column that `name` means, among the rows' own and their solution, or None if there is none."""
    return find_column(name, columns) or (SOLUTION if fold_name(name) in _SOLUTION_NAMES else None)
