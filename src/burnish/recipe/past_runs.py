"""Resolve `STAGE@RUN`, the model that a stage made in an earlier run, and pin it by its content."""

import re
from pathlib import PurePosixPath
from typing import Any

from burnish.errors import SettingError, UserError, suggest
from burnish.kinds.context import Location
from burnish.kinds.stage import Product
from burnish.recipe.workspace import Workspace
from burnish.system.storage import read_json
from burnish.tracking.history import History, Run

# Outputs of earlier runs come back here, each under its hash.
FOLDER = "out/.past"
_NAME = re.compile(r"(?P<stage>[^/@]+)(?P<step>/step-\d+)?@(?P<run>\d{1,6})")


def is_past(name: str) -> bool:
    """Return whether a name has the form `STAGE@RUN` or `STAGE/step-N@RUN`."""
    return bool(_NAME.fullmatch(name))


def pin_past(workspace: Workspace, name: str) -> dict[str, Any]:
    """Return the lock file's entry for a past run's model. It holds all that a clone without this history needs.

    Its `objects` give, by hash, the path that each output had when it was made.
    """
    match = _NAME.fullmatch(name)
    assert match is not None
    stage, kept_step, number = match["stage"], match["step"], match["run"]
    try:
        run = History(workspace.stores).run(int(number))
    except UserError as error:
        raise SettingError((), f"is {name}. {error}") from error
    models = run.stages("model", "reward_model")
    if stage not in models:
        raise SettingError((), f"is {name}, and run {number} made no model {stage}.{suggest(stage, models)}")
    jobs = run.record.jobs
    job = jobs[stage]
    if kept_step:
        output = f"checkpoints{kept_step}"
    elif "model" in job.outs:
        output = "model"
    else:
        output = "adapter"
    if output.partition("/")[0] not in job.outs:
        raise SettingError((), f"is {name}, and in that run {stage} kept no steps.")

    objects: dict[str, str] = {}

    def pinned_path(folder: str, inside: str) -> str:
        """Return where a path inside a job's folder will be restored, and note its output in `objects`."""
        output_name, slash, rest = inside.partition("/")
        owner = next(other for other in jobs.values() if other.folder == folder)
        md5 = owner.outs[output_name]
        objects[md5] = f"{folder}/{output_name}"
        return f"{FOLDER}/{md5}{slash}{rest}"

    def pinned_base(base: dict[str, Any]) -> dict[str, Any]:
        """Return the location of an adapter's base, with the outputs of the run's stages pinned too."""
        if "stage" not in base:
            return base
        folder = next(other.folder for other in jobs.values() if base["path"].startswith(f"{other.folder}/"))
        pinned: dict[str, Any] = {"path": pinned_path(folder, base["path"].removeprefix(f"{folder}/"))}
        if "base" in base:
            pinned["base"] = pinned_base(base["base"])
        return pinned

    spec = run.read(stage, "manifest.json")["spec"]
    # The model keeps the chat format with which it was made. A `command` makes it without one.
    location = {"path": pinned_path(job.folder, output), "has_own_format": spec["kind"] != "command"}
    if output == "adapter" or (kept_step and "adapter" in job.outs):
        location["base"] = pinned_base(spec["inputs"][spec["settings"].get("model", "base")])
    data = {f"{dataset}@{number}": pinned_path(jobs[dataset].folder, "data") for dataset in _trained_on(run, stage)}
    for earlier in _earlier_pins(run, stage):
        data |= earlier["training_data"]
        objects |= earlier["objects"]
    return {"product": job.product, "location": location, "training_data": data, "objects": objects}


def pinned_location(pin: dict[str, Any], name: str, accepts: tuple[Product, ...]) -> Location:
    """Return the location that a pin holds. Raise a `SettingError` if its product is not among `accepts`."""
    product = Product[pin["product"]]
    if product not in accepts:
        raise SettingError((), f"is {name}, which is a {product}. It must be a {accepts[0]}.")
    return Location.model_validate(pin["location"])


def _upstream(run: Run, stage: str) -> list[str]:
    """Return the stage and every finished job upstream of it, each once."""
    jobs = run.record.jobs
    names = [stage]
    for name in names:  # the list grows as it is read
        names += [need for need in jobs[name].after if jobs[need].outs and need not in names]
    return names


def _earlier_pins(run: Run, stage: str) -> list[dict[str, Any]]:
    """Return the pins of the models, from still earlier runs, from which this stage's model comes."""
    lock = run.record.code.get(str(PurePosixPath(run.record.file).with_suffix(".lock")))
    pins = read_json(run.history.kept(lock)).get("run", {}).values() if lock else ()
    paths_read = set()
    for name in _upstream(run, stage):
        inputs = run.read(name, "manifest.json")["spec"].get("inputs", {})
        paths_read |= {location.get("path") for location in inputs.values()}
    return [pin for pin in pins if pin["location"]["path"] in paths_read]


def _trained_on(run: Run, stage: str) -> list[str]:
    """Return the run's dataset stages on which this stage's model was trained, directly or not."""
    jobs = run.record.jobs
    datasets = set()
    for name in _upstream(run, stage):
        if jobs[name].product in ("model", "reward_model"):
            datasets |= {need for need in jobs[name].after if jobs[need].outs and jobs[need].product == "dataset"}
    return sorted(datasets)
