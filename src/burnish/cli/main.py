"""The `burnish` command: its entry point, the list of its commands, and those that set up and run a recipe."""

import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli import experiments, models
from burnish.cli import workspace as workspace_commands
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
from burnish.system.environment import tune_torch_on_cpu, turn_off_usage_reports

if TYPE_CHECKING:
    from burnish.runner.pipeline.experiments import Experiments

app = typer.Typer(
    help="Post-train language models from one YAML recipe.\n\n"
    "A recipe lists stages, such as preparing data, SFT, DPO and evaluation. It lives in a workspace, a folder "
    "with params/ in it.\n\n"
    "To start: `burnish init demo`, `cd demo`, `burnish run`. `burnish COMMAND --help` explains a command.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

# The groups of commands in --help.
_PREPARE = "Set up"
_RUN = "Run"
_TRY = "Try changes"
_LOOK = "Look at past runs"
_SHIP = "Use and release models"
_FOR_DVC = "For plain DVC"


app.command(rich_help_panel=_PREPARE)(workspace_commands.init)


@app.command(rich_help_panel=_PREPARE)
def inspect(
    file: Annotated[str, typer.Argument(help="A data file, a folder or a quoted glob.")],
    model: Annotated[
        str | None, typer.Option(help="Also show which tokens this model (a Hub id or a folder) is trained on.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(min=1, help="Reject rows with more tokens than this. Needs a model.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help="How many rows to show. By default 10, or all with --json.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="Use this recipe's model, chat format and source settings.")
    ] = None,
    as_json: AsJson = False,
    encoding: Annotated[
        str | None, typer.Option(help="The file's text encoding, such as cp1250. By default it is guessed.")
    ] = None,
    delimiter: Annotated[
        str | None, typer.Option(help="The character between a CSV file's cells, or `tab`. By default it is guessed.")
    ] = None,
) -> None:
    """Show how a data file's rows are read, and which are rejected."""
    from burnish.cli.inspect import show_rows

    show_rows(file, model, max_length, rows, recipe, as_json, encoding, delimiter)


@app.command(rich_help_panel=_PREPARE)
def check(
    recipe: RecipeArgument = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="Plan for GPUs with this much memory each, instead of for this machine."),
    ] = None,
) -> None:
    """Validate a recipe, its data and its models, without training.

    It estimates each stage's rows, tokens, steps and memory, and says what to
    change if a stage would not fit.
    """
    from burnish.cli.printing import print_check_report
    from burnish.runner.commands.check import check_recipe
    from burnish.runner.display import Display

    display = Display()
    workspace, file = enter_workspace(recipe)
    print_check_report(check_recipe(workspace, file, display, gpu_memory), display)


@app.command(rich_help_panel=_RUN)
def run(
    recipe: RecipeArgument = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run only this stage, and the stale stages that it needs.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Rerun the --stage, or else every stage, even if it is up to date.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting in the recipe's file, then run. Repeatable."),
    ] = None,
    refresh: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME]",
            help="Update the pinned Hub commit of one model, dataset or stage. Without NAME, update all.",
        ),
    ] = None,
    is_try: Annotated[
        bool,
        typer.Option(
            "--try",
            help="Apply --set to this run only. The recipe and its outputs stay as they are, and no model is promoted.",
        ),
    ] = False,
    smoke: Annotated[
        bool,
        typer.Option("--smoke", help="Test that every stage works, with a few steps on a few rows. No model is kept."),
    ] = False,
    remote: UsesRemote = True,
    on_failure: OnFailure = None,
    on_promotion: OnPromotion = None,
    on_refusal: OnRefusal = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for any other run in the workspace to end, instead of failing.")
    ] = False,
) -> None:
    """Run the recipe's stages that are not up to date.

    Outputs go to out/RECIPE/STAGE/. A run that was stopped resumes from its
    last checkpoint. For example:

    burnish run --stage sft
    burnish run --try --set dpo.trainer.beta=0.3
    """
    from burnish.cli.printing import print_evaluations, print_results
    from burnish.runner.display import Display
    from burnish.runner.notifications import Hooks
    from burnish.runner.pipeline.experiments import Experiments
    from burnish.runner.pipeline.run import RunRequest, run_recipe

    display = Display()
    hooks = Hooks(on_failure or (), on_promotion or (), on_refusal or ())
    if is_try or smoke:
        if (is_try and smoke) or force or refresh or hooks != Hooks():
            raise UserError(
                "--try and --smoke cannot be combined with each other, --force, --refresh or --on-... hooks. "
                "They take --set and --stage."
            )
        workspace, file = enter_workspace(recipe)
        _run_variant(Experiments(workspace, file, display, in_prefect, stage, remote, wait), assignments or (), smoke)
        return
    request = RunRequest(
        stage,
        force,
        assignments or (),
        refresh or (),
        hooks,
        remote,
        wait,
        after_failure=partial(print_evaluations, display=display),
    )
    workspace, file = enter_workspace(recipe)
    graph = run_recipe(workspace, file, request, display, in_prefect)
    print_results(graph, display)


def _run_variant(experiments: "Experiments", assignments: Sequence[str], is_smoke: bool) -> None:
    """Do `run --smoke` or `run --try`."""
    from burnish.cli.printing import print_trial

    if is_smoke:
        experiments.smoke(assignments)
        experiments.display.say(
            "Every stage ran. This was a smoke run, so its metrics mean nothing and its models are deleted."
        )
    else:
        print_trial(experiments.one(assignments), experiments.display)


@app.command(rich_help_panel=_RUN)
def schedule(
    cron: Annotated[
        str | None,
        typer.Option(
            help="When to run, as a cron expression. '0 2 * * *' is every night at 02:00.", show_default=False
        ),
    ] = None,
    recipe: RecipeArgument = None,
    timezone: Annotated[str, typer.Option(help="The time zone of --cron, such as Europe/Paris.")] = "UTC",
    port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            help="The port of the Prefect server that burnish starts if you have none. By default 4200, or a free one.",
        ),
    ] = None,
    remote: UsesRemote = True,
    on_failure: OnFailure = None,
    on_promotion: OnPromotion = None,
    on_refusal: OnRefusal = None,
    on_new_data: Annotated[
        bool, typer.Option("--on-new-data", help="Run when one of the recipe's data files changes, and once now.")
    ] = False,
) -> None:
    """Run a recipe on a schedule or when its data changes, until Ctrl-C.

    Each run reads the recipe and the data again, and runs only what is stale.
    Meanwhile you can also start a run, or one stage, from Prefect's UI.
    """
    from burnish.flows.schedule import cron_schedule, serve_recipe
    from burnish.runner.display import Display
    from burnish.runner.dvc.plan import checked_graph
    from burnish.runner.dvc.remote import Remote
    from burnish.runner.notifications import Hooks

    workspace, file = enter_workspace(recipe)
    when = None if cron is None else cron_schedule(cron, timezone)
    say = Display().say
    hooks = Hooks(on_failure or (), on_promotion or (), on_refusal or ())
    # Check the hooks and the recipe here, so that a mistake shows now and not at night.
    hooks.verify()
    Remote(workspace, say, remote).pull_sources()
    checked_graph(workspace, file, say)
    serve_recipe(workspace, file, when, hooks, remote, port, say, on_new_data)


@app.command(rich_help_panel=_RUN)
def status(
    recipe: RecipeArgument = None,
    as_json: AsJson = False,
    ignore_always: Annotated[
        bool, typer.Option("--ignore-always", help="Do not count `always: true` as a reason to be stale.")
    ] = False,
) -> None:
    """Show which stages are fresh (up to date), stale or running, and why."""
    from burnish.cli.printing import print_status
    from burnish.runner.dvc.recovery import recover_if_idle
    from burnish.runner.dvc.status import Freshness

    graph = load_graph(recipe)
    recover_if_idle(graph, to_stderr)
    print_status(Freshness(graph, ignore_always).by_stage(), as_json)


@app.command(rich_help_panel=_RUN)
def clean(
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="Keep the last N results of each stage.")] = 3,
    yes: Annotated[bool, typer.Option("--yes", help="Delete the files. Without this, nothing is deleted.")] = False,
) -> None:
    """Show how much disk old results and caches take, and free it with --yes.

    Your data, the current outputs and every released version are kept.
    """
    from burnish.cli.printing import print_garbage
    from burnish.recipe.workspace import Workspace
    from burnish.runner.commands.clean import clean_workspace

    garbage = clean_workspace(Workspace.around(Path.cwd()), keep, delete=yes, note=to_stderr)
    print_garbage(garbage, is_deleted=yes)


app.command(rich_help_panel=_RUN)(workspace_commands.dag)
app.command(rich_help_panel=_PREPARE)(workspace_commands.default)
app.command("import", rich_help_panel=_PREPARE)(experiments.import_config)
app.command(rich_help_panel=_PREPARE)(experiments.schema)
app.command(rich_help_panel=_TRY)(experiments.sweep)
app.command(rich_help_panel=_TRY)(experiments.score)
app.command(rich_help_panel=_LOOK)(experiments.history)
app.command(rich_help_panel=_LOOK)(experiments.compare)
app.command(rich_help_panel=_LOOK)(experiments.restore)


@app.command(rich_help_panel=_LOOK)
def ui(
    mlflow_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="MLflow's port. By default 5000, or a free one.")
    ] = None,
    prefect_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Prefect's port. By default 4200, or a free one.")
    ] = None,
    recipe: Annotated[
        Path | None,
        typer.Argument(help="The recipe whose runs MLflow's link opens. By default, the one that ran last."),
    ] = None,
) -> None:
    """Serve MLflow's and Prefect's web UIs on 127.0.0.1, until Ctrl-C."""
    from burnish.flows.dashboards import show
    from burnish.recipe.workspace import Workspace
    from burnish.runner.display import Display

    workspace, file = Workspace.of_recipe(recipe) if recipe else (Workspace.around(Path.cwd()), None)
    show(workspace.stores, mlflow_port, prefect_port, Display().say, file.stem if file else None)


for command in (models.chat, models.predict, models.serve, models.export, models.rollback, models.reconcile):
    app.command(rich_help_panel=_SHIP)(command)


@app.command(rich_help_panel=_FOR_DVC)
def plan(
    recipe: RecipeArgument = None,
    expect: Annotated[
        str | None, typer.Option(help="Set by dvc.yaml. Fail if the stages' wiring no longer has this digest.")
    ] = None,
) -> None:
    """Validate a recipe and write its dvc.yaml, so that `dvc repro` can run it.

    `burnish run` does this by itself.
    """
    from burnish.runner.dvc.plan import plan_for_dvc
    from burnish.runner.pipeline.run import plan_recipe

    workspace, file = enter_workspace(recipe)
    if expect:
        plan_for_dvc(workspace, file, expect, print)
    else:
        dvc_file = plan_recipe(workspace, file, print)
        print(f"Wrote {dvc_file}.")


@app.command(rich_help_panel=_FOR_DVC)
def stage(spec: Annotated[Path, typer.Argument(help="The job's spec file, which `burnish plan` wrote.")]) -> None:
    """Run one job. DVC calls this; to run a stage yourself, use `run --stage`."""
    from burnish.recipe.workspace import Workspace
    from burnish.runner.job.main import run_stage

    exit_status = run_stage(Workspace.around(Path.cwd()), spec)
    # Everything is on disk, and tearing torch down takes seconds.
    os._exit(exit_status)


@app.command(rich_help_panel=_FOR_DVC)
def summarize(
    out: Annotated[Path, typer.Argument(help="The file to write.")],
    evaluations: Annotated[list[Path], typer.Argument(help="Each evaluation's metrics.json.")],
    metric: Annotated[
        list[str] | None, typer.Option(help="A metric to keep. By default, each evaluation's first.")
    ] = None,
) -> None:
    """Write the few metrics that DVC's tables show. DVC calls this."""
    from burnish.metrics.summary import write_summary

    write_summary(out, evaluations, metric or [])


def _with_bare_refresh(arguments: list[str]) -> list[str]:
    """Turn a --refresh without a name into --refresh=*. Typer has no option whose value may be left out."""
    rewritten = []
    for word, next_word in zip_longest(arguments, arguments[1:], fillvalue="-"):
        has_no_name = next_word.startswith("-") or next_word.endswith((".yaml", ".yml"))
        rewritten.append("--refresh=*" if word == "--refresh" and has_no_name else word)
    return rewritten


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # Importing torch or MLflow would otherwise set off several full garbage collections, which free nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    turn_off_usage_reports()
    tune_torch_on_cpu()
    # Once installed, DeepSpeed is imported with any model, and would say this in the midst of a command's output.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())
    # A scheduler often runs commands in an ASCII locale, and users' text is not ASCII.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding == "ascii":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    # A command that only prints has nothing left to do once its reader has gone. The others finish their work.
    only_prints = sys.argv[1:2] in (["inspect"], ["chat"])
    with nullcontext() if only_prints else surviving_closed_pipes():
        _dispatch()


def _dispatch() -> None:
    """Run the command, and print an expected error without a traceback."""
    try:
        app(_with_bare_refresh(sys.argv[1:]), prog_name="burnish")
    except BurnishError as error:
        to_stderr(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        from burnish.runner.processes.lifecycle import disk_full

        to_stderr(str(disk_full(error, Path.cwd()) or error))
        sys.exit(1)
