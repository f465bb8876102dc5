"""Write a model's card, in the Hugging Face Hub's format."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from burnish.core.settings import FROM_RECIPE
from burnish.data.records import LABELLED_BY
from burnish.metrics.tables import with_interval
from burnish.system.markdown import escape, table
from burnish.views.lineage import Link

# Metric summaries by evaluation, split and metric.
Results = Mapping[str, Mapping[str, Mapping[str, Any]]]


class _Result(NamedTuple):
    """One row of a card's results."""

    evaluation: str
    split: str
    metric: str
    summary: Mapping[str, Any]


def model_card(
    title: str, lineage: list[Link], text: str, results: Results | None = None, is_timed: bool = False
) -> str:
    """Return a card in Markdown: the base model, the stage's own `text`, the results, and how the model was made.

    `is_timed` adds the training times and the git commit. Without it, two runs of one recipe give the same card.
    """
    base = lineage[-1]["base"]
    stages = [link for link in lineage if "stage" in link]
    flat_results = list(_flatten(results or {}))
    commit = f", at commit `{base['commit']}`" if base.get("commit") else ""
    blocks = [
        _front_matter(title, base, stages, flat_results),
        f"# {escape(title)}",
        f"Base model: {escape(base['name'])}{commit}.",
        text,
    ]
    if flat_results:
        rows = [
            (evaluation, split, metric, with_interval(summary), summary["n"])
            for evaluation, split, metric, summary in flat_results
        ]
        blocks += ["## Results", table(("evaluation", "split", "metric", "mean (95% interval)", "n"), rows)]
    if stages:
        blocks += [*_sections(stages, is_timed), "## To reproduce", _commands(stages[-1], is_timed)]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"


def _flatten(results: Results) -> Iterator[_Result]:
    for evaluation, splits in results.items():
        for split, metrics in splits.items():
            for metric, summary in metrics.items():
                yield _Result(evaluation, split, metric, summary)


def _front_matter(title: str, base: Mapping[str, Any], stages: list[Link], results: list[_Result]) -> str:
    """Return the YAML header that the Hub reads."""
    is_reward_model = bool(stages) and stages[-1]["settings"]["kind"] in ("reward", "prm")
    has_images = any(link.get("facts", {}).get("has_images") for link in stages)
    task = "text-classification" if is_reward_model else "image-text-to-text" if has_images else "text-generation"
    index_entries = [
        {
            "task": {"type": task},
            "dataset": {"name": evaluation, "type": evaluation, "split": split},
            "metrics": [{"type": metric, "value": round(summary["mean"], 6)}],
        }
        for evaluation, split, metric, summary in results
    ]
    datasets = [name.partition("@")[0] for link in stages for name in link["datasets"]]
    training_methods = [link["settings"]["kind"] for link in stages if "steps" in link["counts"]]
    fields = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "base_model": base["name"] if "commit" in base else None,  # only a model on the Hub has a commit
        "datasets": list(dict.fromkeys(datasets)),
        "tags": list(dict.fromkeys(["burnish", *training_methods])),
        "model-index": [{"name": title, "results": index_entries}] if index_entries else None,
    }
    # JSON is valid YAML.
    lines = [f"{name}: {json.dumps(value)}" for name, value in fields.items() if value]
    return "\n".join(["---", *lines, "---"])


def _sections(stages: list[Link], is_timed: bool) -> Iterator[str]:
    """Yield the blocks that describe the stages, what they read, and their settings."""
    yield "## Stages"
    yield _stages_table(stages, is_timed)
    if is_timed:
        hours = sum(link["seconds"] for link in stages) / 3600
        yield f"Total compute: {hours:.3f} hours. For a stage that was resumed, the time before that is not counted."
    inputs = {}
    for link in stages:
        inputs.update(link["datasets"] | link["files"])
    if inputs:
        yield "## Datasets and files"
        yield table(("input", "commit or hash"), inputs.items())
    labelled = [
        (link["stage"], found["model"], ", ".join(f"{count:,} in {split}" for split, count in found["rows"].items()))
        for link in stages
        if (found := link.get("facts", {}).get(LABELLED_BY))
    ]
    if labelled:
        yield "## Model-labelled rows"
        yield table(("stage", "labelled by", "rows"), labelled)
    yield "## Settings"
    for link in reversed(stages):
        yield f"### {escape(link['stage'])}"
        given = {name: {"value": value, "source": FROM_RECIPE} for name, value in link["settings"].items()}
        settings = given | link.get("facts", {}).get("settings", {})
        yield table(
            ("setting", "value", "from"), [(name, one["value"], one["source"]) for name, one in settings.items()]
        )


def _stages_table(stages: list[Link], is_timed: bool) -> str:
    header = ["stage", "kind", "work"]
    if is_timed:
        header.append("compute")
    rows = []
    for link in stages:
        # "rows_train" reads as "rows in train".
        work = ", ".join(f"{count:,} {name.replace('_', ' in ')}" for name, count in link["counts"].items())
        row = [link["stage"], link["settings"]["kind"], work]
        if is_timed:
            row.append(_compute(link))
        rows.append(row)
    return table(header, rows)


def _compute(link: Link) -> str:
    """Say how long a stage took and on what, with the precision if the recipe chose one."""
    precision = "" if link.get("precision") in (None, "auto") else f" in {link['precision']}"
    return f"{link['seconds']:,.0f} s on {link['device']}{precision}"


def _commands(link: Link, is_timed: bool) -> str:
    """Return a code block with the commands that make this stage's output again."""
    lines = []
    if is_timed and link["git"]:
        remark = "  # there were uncommitted changes" if link["git"]["is_dirty"] else ""
        lines.append(f"git checkout {link['git']['commit']}{remark}")
    lines.append(link["command"] or f"burnish run --stage {link['stage']}")
    return "\n".join(f"    {line}" for line in lines)
