"""Benchmarks, through lm-evaluation-harness."""

from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.errors import SettingError, suggest
from burnish.scoring.measurement import Series
from burnish.scoring.settings import Benchmark
from burnish.storage import digest

_NO_FILTER = "none"


def check_task(benchmark: Benchmark) -> None:
    if not find_spec("lm_eval"):
        raise SettingError((), "needs lm-evaluation-harness. Install burnish with its `benchmarks` extra.")
    if not benchmark.is_file and benchmark.task not in (known := _manager(benchmark).all_tasks):
        problem = f"is {benchmark.task}, which is neither a task of the harness nor a .yaml file."
        raise SettingError(("task",), problem + suggest(benchmark.task, known))


def _manager(benchmark: Benchmark) -> Any:
    from lm_eval.tasks import TaskManager

    # Reading the harness's own thousands of tasks takes seconds.
    return TaskManager(include_defaults=not benchmark.is_file)


class Harness:
    """`load` gives the model and its tokenizer."""

    def __init__(self, load: Callable[[], tuple[Any, Any]], root: Path, seed: int) -> None:
        self.load, self.root, self.seed = load, root, seed

    @cached_property
    def _model(self) -> Any:
        from lm_eval.models.huggingface import HFLM

        model, tokenizer = self.load()
        return HFLM(model, tokenizer=tokenizer, batch_size="auto" if model.device.type == "cuda" else 4)

    def run(self, benchmark: Benchmark) -> dict[str, Series]:
        """Every metric of the task. A group's rows are pooled."""
        from lm_eval import simple_evaluate

        task, manager = str(self.root / benchmark.task) if benchmark.is_file else benchmark.task, _manager(benchmark)
        try:
            tasks = manager.load([task])["tasks"]
        except (KeyError, ValueError, TypeError, FileNotFoundError) as error:
            raise SettingError(("task",), f"is {benchmark.task}, which the harness cannot load: {error}") from error
        found = simple_evaluate(
            self._model,
            tasks=list(tasks.values()),
            task_manager=manager,
            num_fewshot=benchmark.shots,
            limit=benchmark.limit,
            apply_chat_template=benchmark.chat,
            bootstrap_iters=0,
            fewshot_random_seed=self.seed,
        )
        metrics: dict[str, Series] = {}
        for name, samples in found["samples"].items():
            for metric, kind in dict.fromkeys((metric, one["filter"]) for one in samples for metric in one["metrics"]):
                is_cost = found["higher_is_better"][name].get(metric) is False
                series = metrics.setdefault(
                    metric if kind == _NO_FILTER else f"{metric},{kind}", Series(is_cost=is_cost)
                )
                values = {one["doc_hash"] + str(one["doc_id"]): one[metric] for one in samples if one["filter"] == kind}
                for row, value in _rows(values, float(found["results"][name][f"{metric},{kind}"])).items():
                    key = digest(name, row)
                    series.add(key[:16], int(key[:15], 16), value)
        return metrics


def _rows(values: dict[str, Any], whole: float) -> dict[str, float]:
    """A figure that is no mean over the rows, such as BLEU or perplexity, counts as one row and gets no interval."""
    is_mean = all(hasattr(value, "__float__") for value in values.values())
    return values if is_mean and abs(fmean(values.values()) - whole) < 1e-6 else {"all": whole}
