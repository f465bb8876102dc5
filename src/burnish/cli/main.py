"""The commands. They parse and print, and import the rest only when they run, so that --help is quick."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli import experiments, models
from burnish.cli.app import (
    AsJson,
    OnFailure,
    OnPromotion,
    OnRefusal,
    RecipeArgument,
    UsesRemote,
    enter_workspace,
    in_prefect,
    load_graph,
    to_stderr,
)
from burnish.cli.pipes import surviving_closed_pipes
from burnish.errors import BurnishError, UserError
from burnish.system.environment import turn_off_usage_reports

if TYPE_CHECKING:
    from burnish.runner.pipeline.experiments import Experiments

app = typer.Typer(
    help="Post-train language models from one YAML recipe.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

_PREPARE, _RUN, _TRY, _LOOK = "Get ready", "Run", "Try changes", "Look back"
_SHIP, _FOR_DVC = "Ship", "What DVC calls"


@app.command(rich_help_panel=_PREPARE)
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to make it.")],
    recipe: Annotated[str, typer.Option(help="The shipped recipe to start from.")] = "quickstart",
) -> None:
    """Make a workspace: git, DVC, a recipe and sample data."""
    from burnish.runner.commands.init import make_workspace

    file = make_workspace(folder, recipe)
    print(f"Made {folder}, with the recipe {file}. Next:\n\n  cd {folder}\n  burnish run")


@app.command(rich_help_panel=_PREPARE)
def inspect(
    file: Annotated[str, typer.Argument(help="A data file, a folder or a glob.")],
    model: Annotated[str | None, typer.Option(help="Also show which of this model's tokens are trained on.")] = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="Reject rows with more tokens.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="How many to show: 10, or all with --json.")] = None,
    recipe: Annotated[Path | None, typer.Option(help="Take the model, chat format and columns from it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a file's rows are read."""
    from burnish.cli.inspect import show_rows

    show_rows(file, model, max_length, rows, recipe, as_json)


@app.command(rich_help_panel=_PREPARE)
def check(
    recipe: RecipeArgument = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="Plan for GPUs of this size, as many as the recipe asks for."),
    ] = None,
) -> None:
    """Validate a recipe, its data and its models, without training."""
    from burnish.cli.printing import print_check_report
    from burnish.runner.commands.check import check_recipe
    from burnish.runner.display import Display

    display = Display()
    print_check_report(check_recipe(*enter_workspace(recipe), display, gpu_memory), display)


@app.command(rich_help_panel=_RUN)
def run(
    recipe: RecipeArgument = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this stage, and stale ones that it needs.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Rerun the stage, or all of them, even if fresh.")] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Edit the recipe first.")
    ] = None,
    refresh: Annotated[
        list[str] | None, typer.Option(metavar="[NAME]", help="Pin one Hub model or dataset again, or all.")
    ] = None,
    is_try: Annotated[
        bool, typer.Option("--try", help="Apply --set to a variant, beside the recipe and its outputs.")
    ] = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="A few steps of every stage on a few rows, in scratch space.")
    ] = False,
    remote: UsesRemote = True,
    on_failure: OnFailure = None,
    on_promotion: OnPromotion = None,
    on_refusal: OnRefusal = None,
) -> None:
    """Run the stages that are stale, or try a variant."""
    from burnish.cli.printing import print_results
    from burnish.runner.display import Display
    from burnish.runner.notifications import Hooks
    from burnish.runner.pipeline.experiments import Experiments
    from burnish.runner.pipeline.run import RunRequest, run_recipe

    display = Display()
    hooks = Hooks(on_failure or (), on_promotion or (), on_refusal or ())
    if is_try or smoke:
        if (is_try and smoke) or force or refresh or hooks != Hooks():
            raise UserError(
                "--try and --smoke go with --set and --stage, and not with each other, --force, --refresh or hooks."
            )
        _try(Experiments(*enter_workspace(recipe), display, in_prefect, stage, remote), assignments or (), smoke)
        return
    request = RunRequest(stage, force, assignments or (), refresh or (), hooks, remote)
    print_results(run_recipe(*enter_workspace(recipe), request, display, in_prefect), display)


def _try(trying: "Experiments", assignments: Sequence[str], is_smoke: bool) -> None:
    from burnish.cli.printing import print_trial

    if is_smoke:
        trying.smoke(assignments)
        trying.display.say("Every stage ran. Its figures mean nothing, and its models are not kept.")
    else:
        print_trial(trying.one(assignments), trying.display)


@app.command(rich_help_panel=_RUN)
def schedule(
    cron: Annotated[str, typer.Option(help="When to run, such as '0 2 * * *'.", show_default=False)],
    recipe: RecipeArgument = None,
    timezone: Annotated[str, typer.Option(help="Such as Europe/Paris.")] = "UTC",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="For Prefect's server, if it starts one.")] = None,
    remote: UsesRemote = True,
    on_failure: OnFailure = None,
    on_promotion: OnPromotion = None,
    on_refusal: OnRefusal = None,
) -> None:
    """Run a recipe on a schedule, until stopped."""
    from burnish.flows.schedule import cron_schedule, serve_recipe
    from burnish.runner.display import Display
    from burnish.runner.dvc.plan import checked_graph
    from burnish.runner.dvc.remote import Remote
    from burnish.runner.notifications import Hooks

    (workspace, file), when, say = enter_workspace(recipe), cron_schedule(cron, timezone), Display().say
    # So that a mistake shows now, and not at night.
    (hooks := Hooks(on_failure or (), on_promotion or (), on_refusal or ())).verify()
    Remote(workspace, say, remote).pull_sources()
    checked_graph(workspace, file, say)
    serve_recipe(workspace, file, when, hooks, remote, port, say)


@app.command(rich_help_panel=_RUN)
def status(
    recipe: RecipeArgument = None,
    as_json: AsJson = False,
    ignore_always: Annotated[
        bool, typer.Option("--ignore-always", help="Do not count `always: true` as a reason to be stale.")
    ] = False,
) -> None:
    """Show which stages are fresh, stale or running, and why."""
    from burnish.cli.printing import print_status
    from burnish.runner.dvc.recovery import recover_if_idle
    from burnish.runner.dvc.status import Freshness

    graph = load_graph(recipe)
    recover_if_idle(graph, to_stderr)
    print_status(Freshness(graph, ignore_always).by_stage(), as_json)


@app.command(rich_help_panel=_RUN)
def clean(
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="Keep the last N results of each stage.")] = 3,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without it, only show.")] = False,
) -> None:
    """Show or free the disk space that nothing refers to."""
    from burnish.cli.printing import print_garbage
    from burnish.recipe.workspace import Workspace
    from burnish.runner.commands.clean import clean_workspace

    print_garbage(clean_workspace(Workspace.around(Path.cwd()), keep, yes, to_stderr), yes)


app.command("import", rich_help_panel=_PREPARE)(experiments.import_config)
app.command(rich_help_panel=_PREPARE)(experiments.schema)
app.command(rich_help_panel=_TRY)(experiments.sweep)
app.command(rich_help_panel=_TRY)(experiments.score)
app.command(rich_help_panel=_LOOK)(experiments.history)
app.command(rich_help_panel=_LOOK)(experiments.compare)
app.command(rich_help_panel=_LOOK)(experiments.restore)


@app.command(rich_help_panel=_LOOK)
def ui(
    mlflow_port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 5000, or a free one.")] = None,
    prefect_port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 4200, or a free one.")] = None,
) -> None:
    """Start MLflow's and Prefect's pages, until stopped."""
    from burnish.flows.dashboards import show
    from burnish.recipe.workspace import Workspace
    from burnish.runner.display import Display

    show(Workspace.around(Path.cwd()).stores, mlflow_port, prefect_port, Display().say)


for command in (models.chat, models.serve, models.export, models.rollback, models.reconcile):
    app.command(rich_help_panel=_SHIP)(command)


@app.command(rich_help_panel=_FOR_DVC)
def plan(
    recipe: RecipeArgument = None,
    expect: Annotated[str | None, typer.Option(help="Fail unless the wiring has this digest.")] = None,
) -> None:
    """Validate a recipe, and write its dvc.yaml and each stage's spec."""
    from burnish.runner.dvc.plan import plan_for_dvc
    from burnish.runner.pipeline.run import plan_recipe

    if expect:
        plan_for_dvc(*enter_workspace(recipe), expect, print)
    else:
        print(f"Wrote {plan_recipe(*enter_workspace(recipe), print)}.")


@app.command(rich_help_panel=_FOR_DVC)
def stage(spec: Annotated[Path, typer.Argument(help="A spec that `plan` wrote.")]) -> None:
    """Run one stage from its spec."""
    from burnish.recipe.workspace import Workspace
    from burnish.runner.job.main import run_stage

    exit_status = run_stage(Workspace.around(Path.cwd()), spec)
    # Everything is on disk, and tearing torch down takes seconds.
    os._exit(exit_status)


def _with_bare_refresh(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    following = [*arguments[1:], "-"]
    return [
        "--refresh=*" if word == "--refresh" and (after.startswith("-") or after.endswith((".yaml", ".yml"))) else word
        for word, after in zip(arguments, following, strict=False)
    ]


def main() -> None:
    turn_off_usage_reports()
    # Once installed, DeepSpeed is imported with any model, and would say this in the midst of a command's output.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())
    # A scheduler often runs commands in an ASCII locale, and users' text is not ASCII.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding == "ascii":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    # These two only print, so without a reader they have nothing left to do.
    with nullcontext() if sys.argv[1:2] in (["inspect"], ["chat"]) else surviving_closed_pipes():
        _dispatch()


def _dispatch() -> None:
    try:
        app(_with_bare_refresh(sys.argv[1:]), prog_name="burnish")
    except BurnishError as error:
        to_stderr(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        from burnish.runner.processes.lifecycle import disk_full

        to_stderr(str(disk_full(error, Path.cwd()) or error))
        sys.exit(1)
