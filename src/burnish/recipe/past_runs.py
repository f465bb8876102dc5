"""`STAGE@RUN`: the model that a stage made in an earlier run, pinned by its content."""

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
    return bool(_NAME.fullmatch(name))


def pin_past(workspace: Workspace, name: str) -> dict[str, Any]:
    """All that a clone without this history needs. `objects` says where each output was when it was made."""
    match = _NAME.fullmatch(name)
    assert match is not None
    try:
        run = History(workspace.stores).run(int(match["run"]))
    except UserError as error:
        raise SettingError((), f"is {name}. {error}") from error
    stage, models = match["stage"], run.stages("model", "reward_model")
    if stage not in models:
        raise SettingError((), f"is {name}, and run {match['run']} made no model {stage}.{suggest(stage, models)}")
    job, objects = run.record.jobs[stage], {}
    output = f"checkpoints{match['step']}" if match["step"] else "model" if "model" in job.outs else "adapter"
    if output.partition("/")[0] not in job.outs:
        raise SettingError((), f"is {name}, and in that run {stage} kept no steps.")

    def path_of(folder: str, inside: str) -> str:
        name, slash, rest = inside.partition("/")
        md5 = next(one for one in run.record.jobs.values() if one.folder == folder).outs[name]
        objects[md5] = f"{folder}/{name}"
        return f"{FOLDER}/{md5}{slash}{rest}"

    def moved(location: dict[str, Any]) -> dict[str, Any]:
        if "stage" not in location:
            return location
        folder = next(one.folder for one in run.record.jobs.values() if location["path"].startswith(f"{one.folder}/"))
        own = {"path": path_of(folder, location["path"].removeprefix(f"{folder}/"))}
        return own | ({"base": moved(location["base"])} if "base" in location else {})

    spec = run.read(stage, "manifest.json")["spec"]
    # It keeps the chat format with which it was made, if it was made with one.
    location = {"path": path_of(job.folder, output), "has_own_format": spec["kind"] != "command"}
    if output == "adapter" or (match["step"] and "adapter" in job.outs):
        location["base"] = moved(spec["inputs"][spec["settings"].get("model", "base")])
    data = {f"{one}@{match['run']}": path_of(run.record.jobs[one].folder, "data") for one in _trained_on(run, stage)}
    for earlier in _pins_behind(run, stage):
        data |= earlier["training_data"]
        objects |= earlier["objects"]
    return {"product": job.product, "location": location, "training_data": data, "objects": objects}


def pinned_location(pin: dict[str, Any], name: str, accepts: tuple[Product, ...]) -> Location:
    if Product[pin["product"]] not in accepts:
        raise SettingError((), f"is {name}, which is a {Product[pin['product']]}. It must be a {accepts[0]}.")
    return Location.model_validate(pin["location"])


def _upstream(run: Run, stage: str) -> list[str]:
    """Return the stage and every finished step behind it, each once."""
    jobs, found = run.record.jobs, [stage]
    for name in found:
        found += [one for one in jobs[name].after if jobs[one].outs and one not in found]
    return found


def _pins_behind(run: Run, stage: str) -> list[dict[str, Any]]:
    """Those of the still earlier runs' models from which this one comes."""
    lock = run.record.code.get(str(PurePosixPath(run.record.file).with_suffix(".lock")))
    pins = read_json(run.history.kept(lock)).get("run", {}).values() if lock else ()
    specs = (run.read(name, "manifest.json")["spec"] for name in _upstream(run, stage))
    paths = {one.get("path") for spec in specs for one in spec.get("inputs", {}).values()}
    return [pin for pin in pins if pin["location"]["path"] in paths]


def _trained_on(run: Run, stage: str) -> list[str]:
    jobs = run.record.jobs
    trained = (jobs[name] for name in _upstream(run, stage) if jobs[name].product in ("model", "reward_model"))
    return sorted({one for job in trained for one in job.after if jobs[one].outs and jobs[one].product == "dataset"})
