"""The commands for trying changes, and for looking back at what they did."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.app import (
    AsJson,
    RecipeOption,
    RegisteredName,
    UsesRemote,
    enter_workspace,
    in_prefect,
    load_graph,
    to_stderr,
)
from burnish.errors import UserError

_RUN = "A run's number, champion, or a version such as v2."


def sweep(
    arguments: Annotated[
        list[str], typer.Argument(metavar="[RECIPE] KEY=a,b,c...", help="With --random, KEY=LOW..HIGH too.")
    ],
    random: Annotated[int | None, typer.Option(min=1, metavar="N", help="Draw N trials, not the whole grid.")] = None,
    seed: Annotated[int, typer.Option(help="For the draws.")] = 0,
    metric: Annotated[str | None, typer.Option(help="To rank by. By default, the release's.")] = None,
    remote: UsesRemote = True,
) -> None:
    """Try many settings, and rank them on validation."""
    from burnish.cli.printing import print_table
    from burnish.recipe.sweeps import trials_of
    from burnish.runner.commands.sweep import sweep as run_sweep
    from burnish.runner.display import Display
    from burnish.runner.pipeline.experiments import Experiments

    recipe, axes = (None, arguments) if "=" in arguments[0] else (Path(arguments[0]), arguments[1:])
    variants, display = trials_of(axes, random, seed), Display()
    trying = Experiments(*enter_workspace(recipe), display, in_prefect, uses_remote=remote)
    ranking = run_sweep(trying, variants, metric, shlex.join(["burnish", "sweep", *arguments]))
    display.say("\nMeans, and paired differences, with 95% intervals:")
    print_table(display.console, ranking.header, ranking.rows)
    display.say(f"\nThis adopts the first, and trains nothing again:\n  {ranking.adoption}")


def score(
    reward: Annotated[str, typer.Argument(metavar="FILE:FUNCTION", help="Or a built-in reward's name.")],
    on: Annotated[
        str, typer.Option(metavar="STAGE", help="Whose answers to score. STAGE@RUN too.", show_default=False)
    ],
    args: Annotated[
        list[str] | None, typer.Option("--arg", metavar="KEY=VALUE", help="An argument of the reward.")
    ] = None,
    recipe: RecipeOption = None,
) -> None:
    """Try a reward on a stage's stored answers."""
    from burnish.cli.printing import print_rescored
    from burnish.recipe.editing import parse_assignment
    from burnish.runner.commands.score import rescore
    from burnish.runner.display import Display
    from burnish.runner.job.execute import JobReporter

    file, colon, function = reward.rpartition(":")
    whole, graph, display = Path(file).absolute(), load_graph(recipe), Display()
    if colon and not (whole.is_file() or Path(file).is_file()):
        raise UserError(f"{file} is not a file.")
    name = f"{graph.recipe.workspace.relative(whole)}:{function}" if colon and whole.is_file() else reward
    given = dict(parse_assignment(one, "--arg") for one in args or ())
    print_rescored(rescore(graph, name, given, on, JobReporter(on, display)), display)


def history(
    recipe: Annotated[Path | None, typer.Argument(help="Only this recipe's runs.", show_default=False)] = None,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List past runs, with their headline figures."""
    from burnish.cli.printing import print_history
    from burnish.recipe.workspace import Workspace
    from burnish.tracking.history import History, summarize_run

    workspace, file = Workspace.of_recipe(recipe) if recipe else (Workspace.around(Path.cwd()), None)
    runs = [run for run in History(workspace.stores).runs() if file is None or run.record.recipe == file.stem][-last:]
    print(json.dumps(list(map(summarize_run, runs)), indent=2)) if as_json else print_history(runs)


def compare(
    a: Annotated[str, typer.Argument(help=_RUN)],
    b: Annotated[str, typer.Argument(help="The same. Changes are B's, from A.")],
    html: Annotated[Path | None, typer.Option(help="Where the page goes. By default, into out/.")] = None,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Show what differed between two runs or versions, and what it did."""
    from burnish.cli.printing import print_comparison
    from burnish.recipe.workspace import Workspace
    from burnish.runner.commands.compare import sides_of
    from burnish.runner.display import Display
    from burnish.system.storage import write_text
    from burnish.tracking.history import History
    from burnish.views import comparison, report

    target = html and html.absolute()
    # Runs need no recipe, and today's may be in the middle of an edit.
    graph = None if a.isdecimal() and b.isdecimal() and not recipe else load_graph(recipe)
    past = History((workspace := Workspace.around(Path.cwd())).stores)
    sections = comparison.compare(*sides_of(past, graph, (a, b), name, to_stderr), past)
    write_text(target := target or workspace.root / "out" / f"compare.{a}.{b}.html", report.page(**sections))
    print_comparison(sections, display := Display())
    display.say(f"\nAll of it: {html or workspace.relative(target)}")


def restore(
    run: Annotated[int, typer.Argument(help="A number from `burnish history`.")],
    set_aside: Annotated[
        bool, typer.Option("--set-aside", help="Rename uncommitted files that are in the way.")
    ] = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Also revert parent recipes and scripts that other recipes use.")
    ] = False,
) -> None:
    """Bring back a run's recipe, code and outputs, without training."""
    from burnish.cli.printing import print_status
    from burnish.recipe.workspace import Workspace
    from burnish.runner.commands.restore import restore as restore_run
    from burnish.runner.dvc.status import Freshness

    os.chdir((workspace := Workspace.around(Path.cwd())).root)
    graph = restore_run(workspace, run, set_aside, to_stderr, shared)
    print(f"{graph.recipe.document.name} and its outputs are as in run {run}. Data and registry are untouched.")
    print_status(Freshness(graph).by_stage(), False)


def import_config(
    file: Annotated[Path, typer.Argument(help="An Axolotl or TRL config.")],
    out: Annotated[Path | None, typer.Option(help="The recipe to write. By default, params/NAME.yaml.")] = None,
    kind: Annotated[str | None, typer.Option(help="The method, where a TRL config does not show it.")] = None,
) -> None:
    """Turn an Axolotl or TRL config into a recipe."""
    from burnish.errors import suggest
    from burnish.recipe.config_import import KINDS, ConfigImport
    from burnish.recipe.workspace import Workspace
    from burnish.system.storage import write_text

    workspace = Workspace.around(Path.cwd())
    if kind not in (None, *KINDS):
        raise UserError(f"--kind {kind} cannot be imported.{suggest(str(kind), KINDS)}")
    if (target := out or workspace.root / "params" / f"{file.stem}.yaml").exists():
        raise UserError(f"{workspace.relative(target)} exists already, and stays as it is. Name another with --out.")
    try:
        imported = ConfigImport(file, workspace, kind)
    except (TypeError, AttributeError) as error:
        raise UserError(f"{file} has a value of a form that neither Axolotl nor TRL takes: {error}.") from error
    write_text(target, imported.text())
    print("\n".join([*imported.account(), f"Wrote {(name := workspace.relative(target))}. Next: burnish check {name}"]))


def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from burnish.recipe.schema import schema_text

    sys.stdout.write(schema_text())
