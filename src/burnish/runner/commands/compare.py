"""`burnish compare`: load each side, either a run from the history or a version from the registry."""

import json
from collections.abc import Callable
from typing import Any

from burnish.core.settings import EffectiveSettings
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
    """Return the two sides that `names` stand for. Each is a run's number, `champion` or a version such as v2.

    Only a version needs `graph`, which gives its name in the registry. `registered` chooses among several such names.
    """
    for name in names:
        if not (name.isdecimal() or (graph and is_version(graph, name))):
            raise UserError(
                f"{name} is not a run or a version. Give a number from `burnish history`, `champion`, or a version "
                "such as v2."
            )
    if names[0] == names[1]:
        raise UserError(f"Both sides are {names[0]}. Name two different runs or versions.")
    released = {name: find_version(graph, name, registered, note) for name in names if graph and not name.isdecimal()}
    shared = _shared_evaluations(list(released.values()))

    def side(name: str) -> Side:
        if name in released:
            registry, version = released[name]
            return _version_side(registry, version, shared)
        return _run_side(history.run(int(name)))

    return side(names[0]), side(names[1])


def _shared_evaluations(released: list[tuple[Registry, versions.Version]]) -> list[str]:
    """Return the keys of the evaluations for which all these versions have scores, starting with the last version's.

    A champion is measured again on its challenger's rows, so two versions often have an evaluation in common.
    """
    keys = [version.tags[versions.EXAM] for _, version in reversed(released) if versions.EXAM in version.tags]
    return [
        key
        for key in keys
        if all(registry.attachment(version, versions.EXAM_FILE.format(key)) for registry, version in released)
    ]


def _run_side(run: Run) -> Side:
    record = run.record
    files: dict[str, str] = {}
    for name, job in record.jobs.items():
        if not job.outs:
            continue
        manifest = run.read(name, "manifest.json")
        files |= {path: md5 for path, md5 in manifest["inputs"].items() if not path.startswith("out/")}
        files |= manifest["spec"].get("dataset_commits", {})
        for location in manifest["spec"].get("inputs", {}).values():
            if "hub" in location:
                files[location["hub"]] = location["commit"]

    models = {}
    for stage in run.stages("evaluation"):
        for name, measurement in run.measurements(stage).items():
            models[f"{stage}: {name}"] = measurement
    # The gate's candidate stands for the run. Without one, the last model evaluated does.
    candidates = [run.read(stage, "receipt.json").get("candidate") for stage in run.stages("release")]
    main = [name for name in models if name.partition(": ")[2] in candidates] or list(models)
    effective = _by_dotted_name(run.effective_settings())
    main_model = main[-1] if main else None
    return Side(f"run {record.number}", record.settings, files | record.code, models, main_model, effective=effective)


def _by_dotted_name(by_stage: dict[str, EffectiveSettings]) -> EffectiveSettings:
    return {f"{stage}.{name}": setting for stage, settings in by_stage.items() for name, setting in settings.items()}


def _version_side(registry: Registry, version: versions.Version, shared_evaluations: list[str]) -> Side:
    evaluation = shared_evaluations[0] if shared_evaluations else version.tags.get(versions.EXAM)
    scores = registry.attachment(version, versions.EXAM_FILE.format(evaluation))
    lineage = registry.attachment(version, versions.LINEAGE)
    if lineage is None:
        raise UserError(
            f"Version {version.number} was registered without its settings and scores, so it cannot be compared."
        )
    links = [link for link in json.loads(lineage) if "stage" in link]
    settings: dict[str, Any] = {}
    files: dict[str, str] = {}
    for link in links:
        settings |= {f"{link['stage']}.{name}": value for name, value in link["settings"].items()}
        files |= link["datasets"] | link["files"]
    files |= {link["base"]["name"]: link["base"]["commit"] for link in links if "commit" in link["base"]}
    models = {str(version.model): Measurement.from_data(json.loads(scores))} if scores else {}
    effective = _by_dotted_name({link["stage"]: link.get("facts", {}).get("settings", {}) for link in links})
    main_model = next(iter(models), None)
    return Side(f"version {version.number}", settings, files, models, main_model, is_version=True, effective=effective)
