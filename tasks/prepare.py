"""Read sources into a dataset with train, validation and test splits."""

from pathlib import Path
from typing import ClassVar

from burnish.data.images import IMAGES_FOLDER, ImageStore
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.sources import Source
from burnish.errors import Key
from burnish.kinds.context import Context
from burnish.kinds.images import image_folders
from burnish.kinds.stage import BASE, HubDataset, Input, Product, Result, Stage
from burnish.plugins import Use


class Prepare(Stage, PrepareSettings):
    """Read, clean and split the rows of files, Hub datasets or earlier stages into a dataset."""

    runs_in_check: ClassVar[bool] = True

    def product(self) -> Product:
        return Product.dataset

    def inputs(self) -> list[Input]:
        stages = [
            Input((*key, "stage"), source.stage, (Product.dataset, Product.files))
            for key, source in self.all_sources()
            if source.stage
        ]
        return [Input((), BASE, (Product.model,)), *stages]

    def files(self) -> dict[Key, str]:
        # The `path` of a source with a `stage` lies inside that stage's output.
        paths = {
            (*key, setting): path
            for key, source in self.all_sources()
            for setting, path in (("path", source.path), ("paired_with", source.paired_with))
            if path and not source.stage
        }
        return super().files() | paths

    def found_files(self, root: Path, cache: Path) -> dict[Key, str]:
        folders = [(key, folder) for key, source in self.all_sources() for folder in image_folders(source, root, cache)]
        return {(*key, "path", index): folder for index, (key, folder) in enumerate(folders)}

    def plugin_uses(self) -> list[Use]:
        return [("shape", source.shape) for _, source in self.all_sources() if source.shape]

    def hub_datasets(self) -> list[HubDataset]:
        return [
            HubDataset((*key, "hub"), source.hub, source.revision) for key, source in self.all_sources() if source.hub
        ]

    def outputs(self) -> list[str]:
        return ["data", "rejected.jsonl"]

    def run(self, context: Context) -> Result:
        from burnish.data.prepare.prepare import prepare
        from burnish.data.tokenization.encoder import Encoder

        def locate(source: Source) -> tuple[Path, str | None]:
            """Return the folder from which a source's path counts, and its commit if it is on the Hub."""
            if source.hub:
                return context.root, context.dataset_commits[HubDataset((), source.hub, source.revision).name]
            folder = context.path(source.stage) if source.stage else context.root
            return folder, None

        base = context.model(BASE)
        own_images = ImageStore((context.out / "data" / IMAGES_FOLDER,))
        encoder = Encoder.load(base.location, context.chat, images=own_images, **base.options)
        report = prepare(self, locate, context.out, context.seed, encoder, context.reporter, context.image_reader())
        return Result(report.metrics(), report.card())
