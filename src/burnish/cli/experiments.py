"""The commands for trying changes and looking back at past runs, and `import` and `schema`."""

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


def sweep(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[RECIPE] KEY=a,b,c...",
            help="The recipe, unless it is the default one, and then each setting with the values to try. "
            "With --random or --search, KEY=LOW..HIGH gives a range.",
        ),
    ],
    random: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run N random trials instead of every combination.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed with which --random and --search draw their trials.")] = 0,
    metric: Annotated[
        str | None,
        typer.Option(help="The metric to rank by. By default, the promote stage's, or else the evaluation's first."),
    ] = None,
    remote: UsesRemote = True,
    search: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run N trials, each chosen from the earlier ones' scores.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Stop a trial's training once it is behind most finished ones.")
    ] = False,
) -> None:
    """Try many settings, and rank them on the validation split.

    The recipe and its outputs stay as they are. For example:

    burnish sweep dpo.trainer.beta=0.05,0.1,0.2
    """
    from burnish.cli.printing import mlflow_line, print_table
    from burnish.recipe.sweeps import trials_of
    from burnish.runner.commands.sweep import search as run_search
    from burnish.runner.commands.sweep import sweep as run_sweep
    from burnish.runner.display import Display
    from burnish.runner.pipeline.experiments import Experiments

    if "=" in arguments[0]:
        recipe, axes = None, arguments
    else:
        recipe, axes = Path(arguments[0]), arguments[1:]
    if random and search:
        raise UserError("Give either --random or --search.")
    variants = [] if search else trials_of(axes, random, seed)
    display = Display()
    workspace, file = enter_workspace(recipe)
    experiments = Experiments(workspace, file, display, in_prefect, uses_remote=remote, prunes=prune)
    command = shlex.join(["burnish", "sweep", *arguments])
    if search:
        ranking = run_search(experiments, axes, search, seed, metric, command)
    else:
        ranking = run_sweep(experiments, variants, metric, command)
    display.say("\nThe trials, best first. Means and paired differences, with 95% intervals:")
    print_table(display.console, ranking.header, ranking.rows)
    display.say(f"\n{mlflow_line(workspace.stores, file.stem)}")
    display.say(f"To adopt the best trial, without training it again:\n  {ranking.adoption}")


def score(
    reward: Annotated[
        str, typer.Argument(metavar="FILE:FUNCTION", help="Your reward function, or the name of a built-in reward.")
    ],
    on: Annotated[
        str,
        typer.Option(
            metavar="STAGE",
            help="The stage whose completions to score. STAGE@RUN takes them from a past run.",
            show_default=False,
        ),
    ],
    args: Annotated[
        list[str] | None, typer.Option("--arg", metavar="KEY=VALUE", help="Pass an argument to the reward. Repeatable.")
    ] = None,
    recipe: RecipeOption = None,
) -> None:
    """Try a reward function on the completions that a stage has stored.

    No model is loaded. For example:

    burnish score rewards.py:short --on eval
    """
    from burnish.cli.printing import print_rescored
    from burnish.recipe.editing import parse_assignment
    from burnish.runner.commands.score import rescore
    from burnish.runner.display import Display
    from burnish.runner.job.execute import JobReporter

    # The file is looked for from the current folder, and then from the workspace, into which `load_graph` changes.
    file, colon, function = reward.rpartition(":")
    from_current_folder = Path(file).absolute()
    graph = load_graph(recipe)
    if colon and from_current_folder.is_file():
        reward = f"{graph.recipe.workspace.relative(from_current_folder)}:{function}"
    elif colon and not Path(file).is_file():
        raise UserError(f"{file} is not a file. Name the reward as FILE:FUNCTION, such as rewards.py:short.")
    reward_args = dict(parse_assignment(assignment, "--arg") for assignment in args or ())
    display = Display()
    print_rescored(rescore(graph, reward, reward_args, on, JobReporter(on, display)), display)


def history(
    recipe: Annotated[Path | None, typer.Argument(help="List only this recipe's runs.", show_default=False)] = None,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="List the last N runs.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List past runs, with their numbers and main metrics.

    `compare`, `restore` and STAGE@RUN take these numbers.
    """
    from burnish.cli.printing import print_history
    from burnish.recipe.workspace import Workspace
    from burnish.tracking.history import History, summarize_run

    if recipe:
        workspace, file = Workspace.of_recipe(recipe)
        runs = [run for run in History(workspace.stores).runs() if run.record.recipe == file.stem]
    else:
        runs = History(Workspace.around(Path.cwd()).stores).runs()
    runs = runs[-last:]
    if as_json:
        print(json.dumps([summarize_run(run) for run in runs], indent=2))
    else:
        print_history(runs)


def compare(
    a: Annotated[
        str, typer.Argument(help="The baseline: a number from `burnish history`, champion, or a version such as v2.")
    ],
    b: Annotated[str, typer.Argument(help="The run or version to compare with the baseline.")],
    html: Annotated[
        Path | None, typer.Option(help="Where to write the HTML page. By default, out/compare.A.B.html.")
    ] = None,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Compare two runs or versions: settings, code, metrics and completions."""
    from burnish.cli.printing import print_comparison
    from burnish.recipe.workspace import Workspace
    from burnish.runner.commands.compare import sides_of
    from burnish.runner.display import Display
    from burnish.system.storage import write_text
    from burnish.tracking.history import History
    from burnish.views import comparison, report

    target = html.absolute() if html else None  # before `load_graph` changes the current folder
    # Two runs can be compared without the recipe, which may be in the middle of an edit.
    graph = None if a.isdecimal() and b.isdecimal() and not recipe else load_graph(recipe)
    workspace = Workspace.around(Path.cwd())
    past_runs = History(workspace.stores)
    before, after = sides_of(past_runs, graph, (a, b), name, to_stderr)
    sections = comparison.compare(before, after, past_runs)
    target = target or workspace.root / "out" / f"compare.{a}.{b}.html"
    write_text(target, report.page(**sections))
    display = Display()
    print_comparison(sections, display)
    display.say(f"\nFull comparison: {html or workspace.relative(target)}")


def restore(
    run: Annotated[int, typer.Argument(help="The run's number, from `burnish history`.")],
    set_aside: Annotated[
        bool,
        typer.Option(
            "--set-aside", help="Keep uncommitted files that would be overwritten as FILE.aside-N, and go on."
        ),
    ] = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Also revert parent recipes and scripts that other recipes use.")
    ] = False,
) -> None:
    """Bring back a past run's recipe, code and outputs, without training.

    Your data and the champion stay as they are.
    """
    from burnish.cli.printing import print_status
    from burnish.recipe.workspace import Workspace
    from burnish.runner.commands.restore import restore as restore_run
    from burnish.runner.dvc.status import Freshness

    workspace = Workspace.around(Path.cwd())
    os.chdir(workspace.root)
    graph = restore_run(workspace, run, set_aside, to_stderr, shared)
    print(f"{graph.recipe.document.name} and its outputs are as in run {run}. Your data and champion are unchanged.")
    print_status(Freshness(graph).by_stage(), as_json=False)


def import_config(
    file: Annotated[Path, typer.Argument(help="An Axolotl or TRL config file.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write the recipe. By default, in params/ under the config's name.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option(help="The training method, such as sft or dpo, if a TRL config does not show it.")
    ] = None,
) -> None:
    """Turn a config of Axolotl, TRL or LLaMA-Factory into a recipe.

    It lists the settings that it could not carry over.
    """
    from burnish.errors import suggest
    from burnish.recipe.config_import import KINDS, ConfigImport
    from burnish.recipe.workspace import Workspace
    from burnish.system.storage import write_text

    workspace = Workspace.around(Path.cwd())
    if kind is not None and kind not in KINDS:
        raise UserError(f"--kind {kind} cannot be imported.{suggest(kind, KINDS)}")
    target = out or workspace.root / "params" / f"{file.stem}.yaml"
    if target.exists():
        raise UserError(f"{workspace.relative(target)} exists already. Name another file with --out.")
    try:
        imported = ConfigImport(file, workspace, kind, target)
    except (TypeError, AttributeError) as error:
        raise UserError(f"{file} has a value of a form that its trainer does not take: {error}.") from error
    if imported.template_text is not None:
        if imported.template_file.exists():
            raise UserError(f"{imported.template_file} exists already. Name another recipe with --out.")
        write_text(imported.template_file, imported.template_text)
    write_text(target, imported.text())
    for line in imported.account():
        print(line)
    name = workspace.relative(target)
    print(f"Wrote {name}. Next: burnish check {name}")


def schema() -> None:
    """Print the JSON Schema of recipes, for completion in editors."""
    from burnish.recipe.schema import schema_text

    sys.stdout.write(schema_text())
