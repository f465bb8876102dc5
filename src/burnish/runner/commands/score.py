"""`burnish score`: try a reward on the completions that a stage has stored."""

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
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.cache import fetch_past_outputs
from burnish.runner.dvc.remote import Remote
from burnish.scoring.functions import Rollout
from burnish.scoring.responses import Response
from burnish.scoring.scorer import Scorer
from burnish.scoring.settings import Reward
from burnish.system.storage import read_lines
from burnish.tracking.history import History


@dataclass(frozen=True)
class Rescored:
    """A reward's scores on stored completions."""

    metric: str
    series: dict[str, Series]  # by model and split, where the stage has them
    answers: list[tuple[float, Rollout]]  # from the lowest score to the highest


def rescore(graph: Graph, name: str, args: dict[str, Any], stage: str, reporter: Reporter) -> Rescored:
    """Score the completions of `stage`, which may be `STAGE@RUN`, with the reward `name` and its `args`."""
    lines = list(read_lines(_completions_file(graph, stage, reporter.note)))
    if not lines:
        raise UserError(f"{stage} stored no completions, so there is nothing to score.")
    if "token_ids" not in lines[0]:
        reporter.note(
            "These completions were stored without their tokens, so `completion_ids` holds placeholders of the right "
            "length."
        )
    rollouts = [_rollout_from(line) for line in lines]
    rows = [rollout.row for rollout in rollouts]
    try:
        reward = validated(Reward, {"name": name, "args": args}, "reward")
        scorer = Scorer([reward], rows, graph.recipe.workspace.root, graph.recipe.resources.reward_timeout, _no_model)
    except SettingError as error:
        separator = ": " if error.key else " "
        raise UserError(f"The reward {name}{separator}{error}") from error
    scores = [score.total for score in scorer(rollouts)]
    scorer.report(reporter)

    series: dict[str, Series] = defaultdict(Series)
    scored = []
    for line, rollout, score in zip(lines, rollouts, scores, strict=True):
        if score is not None:
            group = ", ".join(line[key] for key in ("model", "split") if key in line) or stage
            series[group].add("", prompt_key(rollout.row), score)
            scored.append((score, rollout))
    if not scored:
        raise UserError(f"The reward {name} gave no score to any of the {len(lines)} completions.")
    return Rescored(reward.metric, series, sorted(scored, key=lambda pair: pair[0]))


def _rollout_from(line: dict[str, Any]) -> Rollout:
    """Rebuild what a reward reads from one line of answers.jsonl."""
    row = {"prompt": line["prompt"], **line["columns"]}
    if "tools" in line:
        row["tools"] = line["tools"]
    token_ids = line.get("token_ids") or [-1] * line["tokens"]
    parsed = Response(**line["parts"], tools=row.get("tools")) if "parts" in line else None
    return Rollout(row, line["answer"], token_ids, line.get("turns", ()), parsed=parsed, refusal=line.get("refusal"))


def _no_model(name: str) -> Any:
    raise UserError(f"{name} is a model, and `burnish score` takes only reward functions.")


def _completions_file(graph: Graph, stage: str, note: Callable[[str], None]) -> Path:
    workspace = graph.recipe.workspace
    if past_runs.is_past(stage):
        return _past_completions_file(workspace, stage, note)
    known = [name for name, entry in graph.recipe.entries.items() if ANSWERS in entry.stage.outputs()]
    if stage not in known:
        raise UserError(f"--on {stage}: that is not a stage that stores completions.{suggest(stage, known)}")
    file = workspace.root / graph.jobs[stage].spec.folder / ANSWERS
    if not file.exists():
        raise UserError(f"{stage} has no completions yet. `burnish run --stage {stage}` makes them.")
    return file


def _past_completions_file(workspace: Workspace, stage_at_run: str, note: Callable[[str], None]) -> Path:
    """Fetch the completions of `STAGE@RUN` from DVC's cache or remote, and return their file."""
    stage, _, number = stage_at_run.partition("@")
    record = History(workspace.stores).run(int(number)).record
    jobs = {name: job for name, job in record.jobs.items() if ANSWERS in job.outs}
    if stage not in jobs:
        raise UserError(f"In run {number}, {stage} stored no completions.{suggest(stage, jobs)}")
    md5 = jobs[stage].outs[ANSWERS]
    fetch_past_outputs(workspace.root, stage_at_run, {md5: f"{jobs[stage].folder}/{ANSWERS}"}, Remote(workspace, note))
    return workspace.root / past_runs.FOLDER / md5
