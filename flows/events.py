"""The Prefect events of a recipe, on which automations and deployments can trigger."""

from prefect.events import DeploymentEventTrigger, emit_event

from burnish.runner.notifications import HookEvent

_DATA_CHANGED = "burnish.data-changed"


def announce(recipe: str, event: HookEvent) -> None:
    """Emit `burnish.promotion`, `burnish.refusal` or `burnish.failure`, with the payload that a webhook gets."""
    emit_event(f"burnish.{event.event}", _resource(recipe), payload=event.payload(recipe))


def announce_new_data(recipe: str, paths: list[str]) -> None:
    """Emit the event that `new_data_trigger` waits for."""
    emit_event(_DATA_CHANGED, _resource(recipe), payload={"recipe": recipe, "paths": paths})


def new_data_trigger(recipe: str) -> DeploymentEventTrigger:
    """Return the trigger that starts a deployment of the recipe when anyone announces new data for it."""
    return DeploymentEventTrigger(
        name=f"New data for {recipe}", expect={_DATA_CHANGED}, match={"prefect.resource.id": _resource_id(recipe)}
    )


def _resource(recipe: str) -> dict[str, str]:
    return {"prefect.resource.id": _resource_id(recipe), "prefect.resource.name": recipe}


def _resource_id(recipe: str) -> str:
    return f"burnish.recipe.{recipe}"
