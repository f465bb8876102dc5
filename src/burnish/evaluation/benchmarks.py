"""Check and run benchmarks with lm-evaluation-harness, and turn its results into scores by row."""

from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import yaml

from burnish.errors import SettingError, suggest
from burnish.metrics.measurement import Series
from burnish.scoring.settings import Benchmark
from burnish.system.environment import environment_defaults
from burnish.system.storage import digest

if TYPE_CHECKING:
    from burnish.sampling.vllm.start import VllmLauncher

_NO_FILTER = "none"
# The metric behind HumanEval and MBPP wants its own consent, already when their tasks are loaded.
_CODE_ALLOWED = {"HF_ALLOW_CODE_EVAL": "1"}


def check_task(benchmark: Benchmark, root: Path) -> None:
    """Refuse a task that is unknown, or that runs code without the recipe's consent. None of its code is imported."""
    if not find_spec("lm_eval"):
        raise SettingError((), "needs lm-evaluation-harness. Install burnish with its `benchmarks` extra.")
    _check_task(benchmark, root, _task_manager(benchmark))


def _check_task(benchmark: Benchmark, root: Path, manager: Any) -> None:
    if not benchmark.is_file and benchmark.task not in manager.all_tasks:
        problem = f"is {benchmark.task}, which is neither a task of the harness nor a .yaml file."
        raise SettingError(("task",), problem + suggest(benchmark.task, manager.all_tasks))
    # A file that is missing may be an earlier stage's output.
    if benchmark.allow_code_execution or (benchmark.is_file and not (root / benchmark.task).is_file()):
        return
    try:
        task = _read_task_file(root / benchmark.task) if benchmark.is_file else benchmark.task
        runs_code = _runs_code(task, manager.task_index)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingError(("task",), f"is {benchmark.task}, which the harness cannot load: {error}") from error
    if runs_code:
        raise SettingError(
            ("task",),
            f"is {benchmark.task}, which the harness marks as running code that the model writes. That code would "
            "run on this machine, without a sandbox. To agree, give the benchmark `allow_code_execution: true`.",
        )


def _runs_code(task: str | Mapping[str, Any], index: Mapping[str, Any]) -> bool:
    """Return whether a task, or any member of a group or a tag, has `unsafe_code`. `task` is a name or a config."""
    if isinstance(task, str):
        entry = index.get(task)
        if entry is None:
            return False
        if entry.yaml_path is None:  # a tag, whose `tags` are its members
            return any(_runs_code(member, index) for member in entry.tags)
        task = _read_task_file(entry.yaml_path)
        members = task.get("task") if "group" in task else None
    else:
        # An entry in a group's list may name a known task or group, and change some of its settings.
        members = task.get("task", task.get("group"))
    members = [members] if isinstance(members, str) else members or []
    return bool(task.get("unsafe_code")) or any(_runs_code(member, index) for member in members)


def _read_task_file(file: Path) -> dict[str, Any]:
    from lm_eval.tasks._yaml_loader import load_yaml

    return load_yaml(file, resolve_func=False)


def _task_manager(benchmark: Benchmark) -> Any:
    from lm_eval.tasks import TaskManager

    # Reading the harness's own thousands of tasks takes seconds.
    return TaskManager(include_defaults=not benchmark.is_file)


class Harness:
    """Run benchmarks on vLLM if the stage uses it, and otherwise on the model that `load` returns."""

    def __init__(self, load: Callable[[], Any], vllm: "VllmLauncher", root: Path, seed: int) -> None:
        self.load = load
        self.vllm = vllm
        self.root = root
        self.seed = seed

    @cached_property
    def _model(self) -> Any:
        from burnish.evaluation.benchmark_models import TransformersModel, VllmModel

        if on_vllm := VllmModel.start(self.vllm, self.seed):
            return on_vllm
        return TransformersModel(self.load(), self.vllm.encoder.tokenizer, self.vllm.hardware, self.vllm.reporter.note)

    def close(self) -> None:
        """Release the model, if a task has loaded it."""
        model = vars(self).pop("_model", None)  # where `cached_property` keeps it
        if hasattr(model, "close"):
            model.close()

    def run(self, benchmark: Benchmark) -> dict[str, Series]:
        """Return every metric of the task. A group's rows are pooled."""
        with environment_defaults(_CODE_ALLOWED if benchmark.allow_code_execution else {}):
            report = self._evaluate(benchmark)
        metrics: dict[str, Series] = {}
        for task, samples in report["samples"].items():
            # The harness scores each row once for each filter, which is a way to extract the result from its text.
            measured = [(metric, sample["filter"]) for sample in samples for metric in sample["metrics"]]
            for metric, filter_name in dict.fromkeys(measured):
                full_name = f"{metric},{filter_name}"
                is_cost = report["higher_is_better"][task].get(metric) is False
                series = metrics.setdefault(metric if filter_name == _NO_FILTER else full_name, Series(is_cost=is_cost))
                values = {
                    sample["doc_hash"] + str(sample["doc_id"]): sample[metric]
                    for sample in samples
                    if sample["filter"] == filter_name
                }
                for row, value in _values_by_row(values, float(report["results"][task][full_name])).items():
                    key = digest(task, row)
                    series.add(key[:16], int(key[:15], 16), value)
        return metrics

    def _evaluate(self, benchmark: Benchmark) -> dict[str, Any]:
        from lm_eval import simple_evaluate

        task = str(self.root / benchmark.task) if benchmark.is_file else benchmark.task
        manager = _task_manager(benchmark)
        _check_task(benchmark, self.root, manager)
        try:
            tasks = manager.load([task])["tasks"]
        except (KeyError, ValueError, TypeError, FileNotFoundError) as error:
            raise SettingError(("task",), f"is {benchmark.task}, which the harness cannot load: {error}") from error
        return simple_evaluate(
            self._model,
            tasks=list(tasks.values()),
            task_manager=manager,
            num_fewshot=benchmark.shots,
            limit=benchmark.limit,
            apply_chat_template=benchmark.chat,
            bootstrap_iters=0,
            fewshot_random_seed=self.seed,
            confirm_run_unsafe_code=benchmark.allow_code_execution,
        )


def _values_by_row(values: dict[str, Any], overall: float) -> dict[str, float]:
    """Return the rows' values, if the task's overall result is their mean.

    Any other metric, such as BLEU or perplexity, counts as one row and so gets no interval.
    """
    are_numbers = all(hasattr(value, "__float__") for value in values.values())
    if are_numbers and abs(fmean(values.values()) - overall) < 1e-6:
        return values
    return {"all": overall}
