"""A model's card, in the Hub's format."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from burnish.metrics.tables import with_interval
from burnish.system.markdown import escape, table
from burnish.views.lineage import Link

# By evaluation, split and metric.
Results = Mapping[str, Mapping[str, Mapping[str, Any]]]


def model_card(
    title: str, lineage: list[Link], text: str, results: Results | None = None, is_timed: bool = False
) -> str:
    """Without `is_timed` it holds nothing that differs between two runs of one recipe."""
    base, stages = lineage[-1]["base"], [link for link in lineage if "stage" in link]
    commit = f", at commit `{base['commit']}`" if base.get("commit") else ""
    figures = [
        (name, split, metric, one)
        for name, splits in (results or {}).items()
        for split, found in splits.items()
        for metric, one in found.items()
    ]
    blocks = [
        _front_matter(title, base, stages, figures),
        f"# {escape(title)}",
        f"Base model: {escape(base['name'])}{commit}.",
        text,
    ]
    if figures:
        rows = ((*place, with_interval(figure), figure["n"]) for *place, figure in figures)
        blocks += ["## Results", table(("evaluation", "split", "metric", "mean (95% interval)", "n"), rows)]
    if stages:
        blocks += [*_sections(stages, is_timed), "## To reproduce", _commands(stages[-1], is_timed)]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"


def _front_matter(title: str, base: Mapping[str, Any], stages: list[Link], figures: list[Any]) -> str:
    is_scorer = bool(stages) and stages[-1]["settings"]["kind"] in ("reward", "prm")
    task = "text-classification" if is_scorer else "text-generation"
    entries = [
        {
            "task": {"type": task},
            "dataset": {"name": name, "type": name, "split": split},
            "metrics": [{"type": metric, "value": round(figure["mean"], 6)}],
        }
        for name, split, metric, figure in figures
    ]
    fields = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "base_model": base["name"] if "commit" in base else None,
        "datasets": list(dict.fromkeys(name.partition("@")[0] for link in stages for name in link["datasets"])),
        "tags": list(
            dict.fromkeys(["burnish", *(link["settings"]["kind"] for link in stages if "steps" in link["counts"])])
        ),
        "model-index": entries and [{"name": title, "results": entries}],
    }
    # JSON is YAML too.
    return "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items() if value), "---"])


def _compute(link: Link) -> str:
    """Say how long a stage took and on what, with the precision if the recipe chose one."""
    chosen = "" if link.get("precision") in (None, "auto") else f" in {link['precision']}"
    return f"{link['seconds']:,.0f} s on {link['device']}{chosen}"


def _sections(stages: list[Link], is_timed: bool) -> Iterator[str]:
    rows = []
    for link in stages:
        work = ", ".join(f"{count:,} {name.replace('_', ' in ')}" for name, count in link["counts"].items())
        rows.append(
            [
                link["stage"],
                link["settings"]["kind"],
                work,
                *([_compute(link)] if is_timed else []),
            ]
        )
    yield "## Stages"
    yield table(["stage", "kind", "work", *["compute"] * is_timed], rows)
    if is_timed:
        yield f"In all, {sum(link['seconds'] for link in stages) / 3600:.3f} hours, not counting work before a resume."
    if read := {name: found for link in stages for name, found in (link["datasets"] | link["files"]).items()}:
        yield "## Datasets and files"
        yield table(("input", "commit or hash"), read.items())
    yield "## Settings"
    for link in reversed(stages):
        yield f"### {escape(link['stage'])}"
        yield table(("setting", "value"), link["settings"].items())


def _commands(link: Link, is_timed: bool) -> str:
    git = link["git"] if is_timed and link["git"] else {}
    checkout = [f"git checkout {git['commit']}" + "  # there were uncommitted changes" * git["is_dirty"]] if git else []
    return "\n".join(f"    {line}" for line in [*checkout, link["command"] or f"burnish run --stage {link['stage']}"])
