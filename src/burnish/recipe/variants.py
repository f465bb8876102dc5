"""A variant of a recipe as steps that stand beside the recipe's own, and share those that are the same.

A variant's step is named by a hash of all that it reads. So variants share it too, and it is never stale.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from burnish.errors import UserError
from burnish.kinds.context import Location
from burnish.recipe.graph import Graph, Job
from burnish.recipe.loading import Recipe
from burnish.recipe.spec import Spec
from burnish.system.storage import digest

FOLDER = ".tries"


def for_smoke(recipe: Recipe) -> Recipe:
    entries = {
        name: one if one.is_frozen else replace(one, stage=one.stage.for_smoke())
        for name, one in recipe.entries.items()
    }
    return replace(recipe, entries=entries, is_smoke=True)


def beside(
    variant: Graph, main: Graph, current: Collection[str], hash_of: Callable[[str], str | None], nonce: str
) -> Graph:
    """`current` are the steps of `main` that are up to date. To share another would replace its outputs."""
    placed: dict[str, Job] = {}
    for name, job in variant.jobs.items():
        # What follows a release acts on the world.
        follows_release = any(need not in placed or placed[need].stage.needs_registry() for need in job.needs)
        if follows_release or (job.stage.needs_registry() and not variant.recipe.is_smoke):
            continue
        spec = job.spec if job.is_frozen else _reading(job, variant, placed)
        if any(placed[need].spec.is_smoke for need in job.needs):
            spec = spec.model_copy(update={"is_smoke": True})
        if name in current and _is_same(replace(job, spec=spec), main.jobs[name]):
            placed[name] = replace(main.jobs[name], needs=job.needs)
        elif job.is_frozen:
            raise UserError(
                f"{job.spec.stage} is frozen, so it cannot run or change. Add --set {job.spec.stage}.frozen=false."
            )
        else:
            prefix = f"out/{spec.recipe}/{FOLDER}/"
            hashes = {path: hash_of(path) for path in spec.deps if not path.startswith(prefix)}
            tag = digest(spec.data(), [*hashes.values()], job.stage.always_runs() and nonce, spec.is_smoke and nonce)[
                :10
            ]
            spec = spec.model_copy(update={"variant": tag, "folder": f"{prefix}{name}~{tag}"})
            needs = tuple(placed[need].name for need in job.needs)
            placed[name] = replace(job, spec=spec, needs=needs, named_by=hashes)
    return replace(variant, jobs={job.name: job for job in placed.values()})


def _is_same(ours: Job, theirs: Job) -> bool:
    if ours.is_frozen:
        return (ours.spec.kind, ours.spec.settings) == (theirs.spec.kind, theirs.spec.settings)
    return ours.spec.data() == theirs.spec.data()


def _reading(job: Job, variant: Graph, placed: dict[str, Job]) -> Spec:
    """Its spec, with each input where it now is."""
    # A part's folder lies inside its stage's.
    folders = sorted(((variant.jobs[name].spec.folder, one.spec.folder) for name, one in placed.items()), reverse=True)

    def path(old: str) -> str:
        return next((new + old.removeprefix(was) for was, new in folders if f"{old}/".startswith(f"{was}/")), old)

    def location(old: Location) -> Location:
        if old.stage in placed and placed[old.stage].is_frozen:
            return old  # an adapter, with the base that it had
        moved = {"stage": placed[old.stage].name, "path": path(str(old.path))} if old.stage in placed else {}
        return old.model_copy(update={**moved, "base": old.base and location(old.base)})

    spec = job.spec
    inputs, data = ({name: location(one) for name, one in group.items()} for group in (spec.inputs, spec.training_data))
    return spec.model_copy(update={"inputs": inputs, "training_data": data, "deps": list(map(path, spec.deps))})
