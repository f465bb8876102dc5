"""Run a variant of a recipe, such as a try, a sweep's trial or a smoke run, without touching the recipe's outputs.

A variant reuses the recipe's jobs where they are the same. Each of its other jobs is named by a hash of all that it
reads. So variants share those jobs with each other, and such a job is never stale.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from burnish.errors import UserError
from burnish.evaluation.stages import EvaluationStage
from burnish.kinds.context import Location
from burnish.recipe.graph import Graph, Job, build_graph
from burnish.recipe.loading import Recipe
from burnish.recipe.pins import Pins
from burnish.recipe.spec import Spec
from burnish.system.storage import digest

# The folder under out/RECIPE/ that holds the outputs of variants.
FOLDER = ".tries"


def for_smoke(recipe: Recipe) -> Recipe:
    """Return the recipe with every stage that is not frozen cut down to a few rows and steps."""
    entries = {
        name: entry if entry.is_frozen else replace(entry, stage=entry.stage.for_smoke())
        for name, entry in recipe.entries.items()
    }
    return replace(recipe, entries=entries, is_smoke=True)


def for_sweep(graph: Graph, pins: Pins) -> Graph:
    """Return only the jobs that a sweep ranks by: the evaluations of the validation split, and what they need.

    Nothing is measured on the test split or on benchmarks, so their scores cannot sway the choice of a trial.
    """
    recipe = graph.recipe
    narrowed = {
        name: replace(entry, stage=entry.stage.model_copy(update={"splits": ["validation"], "benchmarks": []}))
        for name, entry in recipe.entries.items()
        if isinstance(entry.stage, EvaluationStage) and entry.stage.measures_validation() and not entry.is_frozen
    }
    if not narrowed:
        return graph  # the sweep says what is missing
    needed = {graph.jobs[name].spec.stage for name in graph.upstream(narrowed)}
    entries = {name: narrowed.get(name, entry) for name, entry in recipe.entries.items() if name in needed}
    # The history and MLflow describe the recipe as the user wrote it.
    return replace(build_graph(replace(recipe, entries=entries), pins), recipe=recipe)


def place_variant(
    variant: Graph, main: Graph, current: Collection[str], hash_of: Callable[[str], str | None], nonce: str
) -> Graph:
    """Return the variant's graph with each job either shared with `main`, or moved to a folder of its own.

    `current` names the jobs of `main` that are up to date. Only those are shared, since running a stale one would
    replace the recipe's outputs. `hash_of` gives a path's hash, and `nonce` is new for each run.
    """
    placed: dict[str, Job] = {}  # by the name that the job had in `variant`
    for name, job in variant.jobs.items():
        # A gate and what follows it act on the world, so they are left out. Only a smoke run tries the gate itself.
        follows_gate = any(need not in placed or placed[need].stage.needs_registry() for need in job.needs)
        if follows_gate or (job.stage.needs_registry() and not variant.recipe.is_smoke):
            continue
        spec = job.spec if job.is_frozen else _with_moved_inputs(job.spec, variant, placed)
        if any(placed[need].spec.is_smoke for need in job.needs):
            spec = spec.model_copy(update={"is_smoke": True})
        rewired = replace(job, spec=spec)
        if name in current and _is_same(rewired, main.jobs[name]):
            placed[name] = replace(main.jobs[name], needs=job.needs)
        elif job.is_frozen:
            raise UserError(
                f"{job.spec.stage} is frozen, so it cannot run or change. Add --set {job.spec.stage}.frozen=false."
            )
        else:
            needs = tuple(placed[need].name for need in job.needs)
            placed[name] = _in_own_folder(replace(rewired, needs=needs), hash_of, nonce)
    return replace(variant, jobs={job.name: job for job in placed.values()})


def _in_own_folder(job: Job, hash_of: Callable[[str], str | None], nonce: str) -> Job:
    """Return the job with a name and a folder that hold a hash of all that it reads."""
    spec = job.spec
    tries = f"out/{spec.recipe}/{FOLDER}/"
    # The path of another variant job's output already holds that job's hash.
    hashes = {path: hash_of(path) for path in spec.deps if not path.startswith(tries)}
    # The nonce gives a new name to a job that must run every time.
    always_nonce = nonce if job.stage.always_runs() else False
    smoke_nonce = nonce if spec.is_smoke else False
    tag = digest(spec.data(), list(hashes.values()), always_nonce, smoke_nonce)[:10]
    spec = spec.model_copy(update={"variant": tag, "folder": f"{tries}{job.name}~{tag}"})
    return replace(job, spec=spec, named_by=hashes)


def _is_same(job: Job, main_job: Job) -> bool:
    if job.is_frozen:
        return (job.spec.kind, job.spec.settings) == (main_job.spec.kind, main_job.spec.settings)
    return job.spec.data() == main_job.spec.data()


def _with_moved_inputs(spec: Spec, variant: Graph, placed: dict[str, Job]) -> Spec:
    """Return the spec with each input pointing to where its job has been placed."""
    # In reverse order, so that a part's folder is tried before its stage's, which contains it.
    moves = sorted(((variant.jobs[name].spec.folder, job.spec.folder) for name, job in placed.items()), reverse=True)

    def moved_path(path: str) -> str:
        for old_folder, new_folder in moves:
            if f"{path}/".startswith(f"{old_folder}/"):
                return new_folder + path.removeprefix(old_folder)
        return path

    def moved(location: Location) -> Location:
        changes: dict[str, object] = {}
        if location.stage in placed:
            job = placed[location.stage]
            if job.is_frozen:
                return location  # a frozen adapter keeps the base that it had
            changes = {"stage": job.name, "path": moved_path(str(location.path))}
        changes["base"] = moved(location.base) if location.base else None
        return location.model_copy(update=changes)

    return spec.model_copy(
        update={
            "inputs": {name: moved(location) for name, location in spec.inputs.items()},
            "training_data": {name: moved(location) for name, location in spec.training_data.items()},
            "deps": [moved_path(path) for path in spec.deps],
        }
    )
