"""Turn sources into a dataset: read, split, remove duplicates and overlap, mix, write."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from burnish.core.reporter import Reporter
from burnish.data.images import IMAGES_FOLDER
from burnish.data.labels import label_blocks
from burnish.data.prepare.card import PrepareReport, SourceCounts
from burnish.data.prepare.decontaminate import drop_contaminated
from burnish.data.prepare.dedup import drop_exact_duplicates, drop_near_duplicates
from burnish.data.prepare.ingest import SHAPES, Locate, SourceStats, ingest
from burnish.data.prepare.mixing import apply_limits, apply_weights, assign_splits
from burnish.data.prepare.rejections import Rejections
from burnish.data.prepare.row_index import TRAIN, DropReason, RecordSpool, RowIndex
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.prepare.token_counts import count_tokens
from burnish.data.readers.expressions import columns_in, is_template
from burnish.data.readers.images import ImageReader
from burnish.data.records import DESCRIPTIONS, LABELLED_BY, images_of
from burnish.data.sources import Source
from burnish.data.store import SPLITS, read_prompt_template, read_split, write_prompt_template
from burnish.errors import UserError

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

_PHASES = 4


def prepare(
    curation: PrepareSettings,
    locate: Locate,
    out: Path,
    seed: int,
    encoder: "Encoder | None",
    reporter: Reporter,
    images: ImageReader | None = None,
) -> PrepareReport:
    """Write `out/data/` and `out/rejected.jsonl`, and return a report of what was kept and dropped.

    The dataset holds no tokens. `encoder` is used only for `max_length` and for the card's token counts.
    """
    out.mkdir(parents=True, exist_ok=True)
    image_folder = out / "data" / IMAGES_FOLDER
    images = replace(images or ImageReader((Path.cwd(),)), store=image_folder)
    # The spool goes beside the output, since the system's temporary folder is often small or held in memory.
    with TemporaryDirectory(prefix=".spool", dir=out) as scratch, (out / "rejected.jsonl").open("wb") as file:
        spool = RecordSpool(Path(scratch) / "records.arrow")
        rejections = Rejections(file)
        reporter.progress(0, _PHASES, "reading")
        row_index, source_stats = ingest(curation, locate, encoder, spool, rejections, images)
        assign_splits(row_index, curation, seed)

        reporter.progress(1, _PHASES, "removing duplicates")
        if curation.dedup != "none":
            drop_exact_duplicates(row_index)
        if curation.dedup == "near":
            drop_near_duplicates(row_index, spool, curation.similarity)

        reporter.progress(2, _PHASES, "decontaminating")
        contaminated = drop_contaminated(row_index, spool, curation, locate, rejections, replace(images, store=None))
        apply_limits(row_index, curation, seed)
        apply_weights(row_index, curation, seed)

        reporter.progress(3, _PHASES, "writing")
        spool.write_splits(out / "data", row_index)
        image_count = _keep_used_images(image_folder, spool, row_index)
        write_prompt_template(out / "data", _prompt_template(curation, locate))
        warnings = [note for stats in source_stats for note in stats.notes] + _warnings(curation, row_index, rejections)
        tokens = None
        if encoder is not None and row_index.kept.any():
            try:
                tokens = count_tokens(row_index, spool, encoder, seed, is_measured=bool(curation.max_length))
            except UserError as error:
                # Not fatal: the dataset suits any model, and a later stage may train one that has a template.
                warnings.append(f"The card has no token counts. {error}")

    longer_side = row_index["longer_side"][row_index.kept]
    report = PrepareReport(
        sources=[
            _source_counts(row_index, index, source.name, locate(source)[1], source_stats[index])
            for index, source in enumerate(curation.sources)
        ],
        rejections=rejections.commonest(),
        contaminated=contaminated,
        chosen_longer_share=float((longer_side[longer_side != 0] > 0).mean()) if longer_side.any() else None,
        tokens=tokens,
        warnings=warnings,
        label_section=label_blocks(partial(read_split, out / "data")),
        model_labelled=_model_labelled(out / "data", source_stats),
        images=image_count,
    )
    if not row_index.kept.any():
        raise UserError(f"No row is left. {report.summary()} Loosen the setting that drops them.")
    reporter.progress(_PHASES, _PHASES)
    for message in (report.summary(), *warnings):
        reporter.note(message)
    return report


def _keep_used_images(folder: Path, spool: RecordSpool, row_index: RowIndex) -> int:
    """Delete the stored images that no kept row has, and return how many are left."""
    if not folder.is_dir():
        return 0
    used = {name for record in spool.records(row_index.kept) for name in images_of(record)}
    for file in folder.iterdir():
        if file.name not in used:
            file.unlink()
    if not used:
        folder.rmdir()
    return len(used)


def _model_labelled(dataset: Path, source_stats: list[SourceStats]) -> Counter[tuple[str, str]]:
    """Count the rows that name the model that labelled them, by that name and the split."""
    if not any(LABELLED_BY in stats.other_columns for stats in source_stats):
        return Counter()
    rows = ((record.get(LABELLED_BY), split) for split in SPLITS for record in read_split(dataset, split))
    return Counter((str(model), split) for model, split in rows if model)


def _prompt_template(curation: PrepareSettings, locate: Locate) -> str | None:
    """Return the template that made the prompts, if every source of training rows has the same one."""

    def template_of(source: Source) -> str | None:
        prompt = source.columns.get("prompt") or ""
        if is_template(prompt) and columns_in(prompt):
            return prompt
        return read_prompt_template(locate(source)[0]) if source.stage else None

    templates = {template_of(source) for source in curation.sources if source.into in (None, "train")}
    return templates.pop() if len(templates) == 1 else None


def _source_counts(row_index: RowIndex, index: int, name: str, commit: str | None, stats: SourceStats) -> SourceCounts:
    rows = row_index["source"] == index
    drop_reasons = np.bincount(row_index["drop_reason"][rows], minlength=len(DropReason)).tolist()
    splits = np.bincount(row_index["split"][rows & row_index.kept], minlength=len(SPLITS)).tolist()
    return SourceCounts(
        name=name,
        commit=commit,
        shapes=[DESCRIPTIONS[SHAPES[shape]] for shape in np.unique(row_index["shape"][rows])],
        other_columns=sorted(stats.other_columns),
        drop_reasons=stats.dropped + Counter(dict(zip(DropReason, drop_reasons, strict=True))),
        splits=dict(zip(SPLITS, splits, strict=True)),
    )


def _warnings(curation: PrepareSettings, row_index: RowIndex, rejections: Rejections) -> list[str]:
    warnings = [
        f"{source.name} holds no rows, so the dataset is made without it."
        for index, source in enumerate(curation.sources)
        if index not in row_index["source"]
    ]
    if rejections.unprotected:
        warnings.append(
            f"{rejections.unprotected:,} rows of the sources under `decontaminate` cannot be read, so their "
            "prompts are not protected. rejected.jsonl lists them."
        )
    if empty_pairs := row_index["is_rejected_side_empty"][row_index.kept].sum():
        warnings.append(
            f"In {empty_pairs:,} pairs the rejected completion is empty, which teaches only not to stop at once. "
            "Check that those completions were not lost."
        )
    groups, is_train = row_index["image_group"], row_index["split"] == TRAIN
    with_images = row_index.kept & (groups != 0)
    if seen := np.isin(groups[with_images & ~is_train], groups[with_images & is_train]).sum():
        warnings.append(
            f"{seen:,} held-out rows share an image with the train split, since `into` or `split_by` placed them. "
            "Their scores do not show how a model does on new images."
        )
    if any(source.into is None for source in curation.sources):
        shares = (1 - (curation.validation + curation.test), curation.validation, curation.test)
        filled_splits = np.unique(row_index["split"][row_index.kept])
        advice = "Raise its share, or add rows."
        if with_images.any() and np.unique(groups[with_images], return_counts=True)[1].max() > row_index.kept.sum() / 2:
            advice = "Most rows are linked by the images that they share. Set `split_by` to split them otherwise."
        warnings += [
            f"The {split} split is empty: no row that was drawn for it is left. {advice}"
            for index, split in enumerate(SPLITS)
            if shares[index] > 0 and index not in filled_splits
        ]
    return warnings
