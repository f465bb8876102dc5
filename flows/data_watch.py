"""Notice when the files from which a recipe makes its data have changed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from burnish.core.watch import stamp_of
from burnish.errors import UserError
from burnish.kinds.stage import Product
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph


class DataWatch:
    """Watches the user's files that the stages without a model read, such as `prepare` and `command`.

    It compares sizes and times, because notifications do not work on a network's file system.
    """

    def __init__(self, workspace: Workspace, file: Path, note: Callable[[str], None]) -> None:
        self.workspace = workspace
        self.file = file
        self.note = note
        self._recipe_stamp = stamp_of(file)
        self.paths = self._find_paths()
        self._seen: dict[str, Any] = {}  # at the last call
        # Nothing has been reported yet, so data that arrived before the watch began counts as new.
        self._reported: dict[str, Any] = {}

    def changed(self) -> list[str]:
        """Return the paths that have changed, once nothing has moved since the last call. A copy may take a while."""
        self._follow_recipe()
        stamps = {path: stamp_of(self.workspace.root / path) for path in self.paths}
        has_settled = stamps == self._seen
        self._seen = stamps
        if not has_settled:
            return []
        paths = [path for path in stamps if stamps[path] != self._reported.get(path)]
        self._reported = stamps
        return paths

    def _follow_recipe(self) -> None:
        if (current := stamp_of(self.file)) != self._recipe_stamp:
            self._recipe_stamp = current
            try:
                self.paths = self._find_paths()
            except (UserError, OSError) as error:
                self.note(f"Still watching the same files, since the recipe cannot be read: {error}")

    def _find_paths(self) -> list[str]:
        paths = set()
        for job in read_graph(self.workspace, self.file).jobs.values():
            if not job.stage.uses_device and job.stage.product() in (Product.dataset, Product.files):
                models_and_outputs = {location.path for location in job.spec.inputs.values()}
                paths |= {path for path in job.spec.deps if path not in models_and_outputs}
        return sorted(paths)
