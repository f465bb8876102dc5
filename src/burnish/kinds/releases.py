"""Let a stage name a release where it takes a model, and so use that release's champion."""

from dataclasses import replace

from burnish.errors import SettingError
from burnish.kinds.context import Context, Location
from burnish.kinds.stage import BASE, RECEIPT, Input, Product
from burnish.sampling.generation import Generation
from burnish.system.storage import read_json


def model_inputs(model: str) -> list[Input]:
    """Return the inputs for a `model` that may be a release. A smoke run releases nothing, and uses `base`."""
    return [Input(("model",), model, (Product.model, Product.release)), Input((), BASE, (Product.model,))]


def is_release(location: Location) -> bool:
    """Return whether an input is a gate's receipt."""
    return str(location.path).endswith(f"/{RECEIPT}")


def with_champion(context: Context, model: str) -> tuple[Context, Generation | None]:
    """Return a context in which `model` is a model's folder, and the settings that travel with that model, if any."""
    location = context.inputs[model]
    if not is_release(location):
        is_users_folder = location.path and not location.stage and not location.base
        return context, Generation.saved_in(context.path(model)) if is_users_folder else None
    if context.registry is None:
        return replace(context, inputs={**context.inputs, model: context.inputs[BASE]}), Generation(max_new_tokens=8)
    receipt = read_json(context.path(model))
    champion = context.registry.version(receipt["name"], receipt["version"]) if receipt["version"] else None
    if champion is None:
        raise SettingError(("model",), f"is {model}, which has released no model. {receipt['summary']}")
    folder = context.registry.download(champion, context.scratch)
    location = Location(path=str(folder), content=champion.content, has_own_format=True)
    return replace(context, inputs={**context.inputs, model: location}), champion.generation
