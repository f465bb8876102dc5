"""`burnish score`: try a reward on answers that a stage has stored."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.core.reporter import Reporter
from burnish.data.records import prompt_key
from burnish.errors import SettingError, UserError, suggest
from burnish.metrics.measurement import ANSWERS, Series
from burnish.recipe import past_runs
from burnish.recipe.graph import Graph
from burnish.recipe.validation import validated
from burnish.runner.dvc.cache import fetch_past_outputs
from burnish.runner.dvc.remote import Remote
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Scorer
from burnish.scoring.settings import Reward
from burnish.system.storage import read_lines
from burnish.tracking.history import History


@dataclass(frozen=True)
class Rescored:
    metric: str
    series: dict[str, Series]  # by model and split, where the stage has them
    answers: list[tuple[float, Rollout]]  # from the lowest score to the highest


def rescore(graph: Graph, name: str, args: dict[str, Any], stage: str, reporter: Reporter) -> Rescored:
    lines = list(read_lines(_stored_answers(graph, stage, reporter.note)))
    if not lines:
        raise UserError(f"{stage} has no answers.")
    if "token_ids" not in lines[0]:
        reporter.note("These answers were stored without their tokens, so `completion_ids` has only the right lengths.")
    rollouts = [
        Rollout(
            {"prompt": line["prompt"], **line["columns"], **({"tools": line["tools"]} if "tools" in line else {})},
            line["answer"],
            line.get("token_ids") or [-1] * line["tokens"],
            line.get("turns", ()),
        )
        for line in lines
    ]
    try:
        reward = validated(Reward, {"name": name, "args": args}, "reward")
        rows, timeout = [one.row for one in rollouts], graph.recipe.resources.reward_timeout
        scorer = Scorer([reward], rows, graph.recipe.workspace.root, timeout, _no_model)
    except SettingError as error:
        raise UserError(f"The reward {name}{':' * bool(error.key)} {error}") from error
    scores = [score.total for score in scorer(rollouts)]
    scorer.report(reporter)
    series: dict[str, Series] = defaultdict(Series)
    for line, rollout, score in zip(lines, rollouts, scores, strict=True):
        if score is not None:
            group = ", ".join(line[key] for key in ("model", "split") if key in line) or stage
            series[group].add("", prompt_key(rollout.row), score)
    if not series:
        raise UserError(f"The reward {name} scored none of the {len(lines)} answers.")
    scored = [(score, rollout) for score, rollout in zip(scores, rollouts, strict=True) if score is not None]
    return Rescored(reward.metric, series, sorted(scored, key=lambda one: one[0]))


def _no_model(name: str) -> Any:
    raise UserError(f"{name} is a model, and only functions can be tried.")


def _stored_answers(graph: Graph, stage: str, note: Callable[[str], None]) -> Path:
    workspace, (name, _, number) = graph.recipe.workspace, stage.partition("@")
    if past_runs.is_past(stage):
        jobs = {
            name: one
            for name, one in History(workspace.stores).run(int(number)).record.jobs.items()
            if ANSWERS in one.outs
        }
        if name not in jobs:
            raise UserError(f"In run {number}, {name} stored no answers.{suggest(name, jobs)}")
        md5 = jobs[name].outs[ANSWERS]
        fetch_past_outputs(workspace.root, stage, {md5: f"{jobs[name].folder}/{ANSWERS}"}, Remote(workspace, note))
        return workspace.root / past_runs.FOLDER / md5
    known = [name for name, entry in graph.recipe.entries.items() if ANSWERS in entry.stage.outputs()]
    if stage not in known:
        raise UserError(f"--on {stage}: that is no stage with answers.{suggest(stage, known)}")
    if not (file := workspace.root / graph.jobs[stage].spec.folder / ANSWERS).exists():
        raise UserError(f"{stage} has no answers yet. `burnish run --stage {stage}` makes them.")
    return file
