"""What `burnish compare` knows of a run, from the history, and of a version, from the registry."""

import json
from collections.abc import Callable

from burnish.errors import UserError
from burnish.metrics.measurement import Measurement
from burnish.recipe.graph import Graph
from burnish.runner.release.versions import Registry, find_version, is_version
from burnish.tracking import versions
from burnish.tracking.history import History, Run
from burnish.views.comparison import Side


def sides_of(
    history: History, graph: Graph | None, names: tuple[str, str], registered: str | None, note: Callable[[str], None]
) -> tuple[Side, Side]:
    """Only a version needs the `graph`, for its name in the registry."""
    for name in (name for name in names if not (name.isdecimal() or (graph and is_version(graph, name)))):
        raise UserError(
            f"{name} is neither a run's number from `burnish history`, nor `champion` or a version such as v2."
        )
    if names[0] == names[1]:
        raise UserError(f"Both sides are {names[0]}. Name two.")
    released = {name: find_version(graph, name, registered, note) for name in names if graph and not name.isdecimal()}
    # A champion is measured again on its challenger's rows, so two versions often have an exam in common.
    exams = [version.tags[versions.EXAM] for _, version in released.values() if versions.EXAM in version.tags][::-1]
    shared = [
        one
        for one in exams
        if all(registry.attachment(version, versions.EXAM_FILE.format(one)) for registry, version in released.values())
    ]
    a, b = (
        _of_version(*released[name], shared) if name in released else _of_run(history.run(int(name))) for name in names
    )
    return a, b


def _of_run(run: Run) -> Side:
    record = run.record
    files: dict[str, str] = {}
    for job in (name for name, one in record.jobs.items() if one.outs):
        manifest = run.read(job, "manifest.json")
        files |= {path: md5 for path, md5 in manifest["inputs"].items() if not path.startswith("out/")}
        files |= manifest["spec"].get("dataset_commits", {})
        files |= {one["hub"]: one["commit"] for one in manifest["spec"].get("inputs", {}).values() if "hub" in one}
    models = {
        f"{stage}: {name}": one for stage in run.stages("evaluation") for name, one in run.measurements(stage).items()
    }
    candidates = [run.read(stage, "receipt.json").get("candidate") for stage in run.stages("release")]
    main = [name for name in models if name.partition(": ")[2] in candidates] or list(models)
    return Side(f"run {record.number}", record.settings, files | record.code, models, main[-1] if main else None)


def _of_version(registry: Registry, version: versions.Version, shared: list[str]) -> Side:
    exam = registry.attachment(
        version, versions.EXAM_FILE.format(shared[0] if shared else version.tags.get(versions.EXAM))
    )
    if (lineage := registry.attachment(version, versions.LINEAGE)) is None:
        raise UserError(
            f"Version {version.number} was registered without its settings and scores, so it cannot be compared."
        )
    links = [link for link in json.loads(lineage) if "stage" in link]
    settings = {f"{link['stage']}.{name}": value for link in links for name, value in link["settings"].items()}
    files = {name: found for link in links for name, found in (link["datasets"] | link["files"]).items()}
    files |= {link["base"]["name"]: link["base"]["commit"] for link in links if "commit" in link["base"]}
    models = {str(version.model): Measurement.from_data(json.loads(exam))} if exam else {}
    return Side(f"version {version.number}", settings, files, models, next(iter(models), None), is_version=True)
