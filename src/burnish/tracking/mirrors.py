"""Log a job's metrics to TensorBoard or Weights & Biases, besides MLflow."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from burnish.tracking.journal import as_metrics

# The module that each mirror imports, by the name of the mirror and of its extra.
MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


@dataclass(frozen=True)
class MirroredRun:
    """The names and settings under which TensorBoard or Weights & Biases records a job."""

    uid: str  # which stays the same when the job resumes
    recipe: str
    title: str  # of the pipeline's run
    job: str
    settings: Mapping[str, Any]


class Mirror(Protocol):
    """One job's run in another tracker."""

    def log(self, values: Mapping[str, float], step: int) -> None:
        """Add a point to each named curve."""

    def summarize(self, metrics: Mapping[str, Any]) -> None:
        """Log the job's final metrics, which may be nested."""

    def close(self, has_failed: bool) -> None:
        """End the run."""


class _TensorBoard:
    def __init__(self, stores: Path, run: MirroredRun) -> None:
        from tensorboardX import SummaryWriter

        title, job = (re.sub(r"[^\w.=-]+", "_", name).strip("_.")[:150] for name in (run.title, run.job))
        self._writer = SummaryWriter(str(stores / "tensorboard" / title / job), flush_secs=10)

    def log(self, values: Mapping[str, float], step: int) -> None:
        for name, value in as_metrics(values).items():
            self._writer.add_scalar(name, value, step)

    def summarize(self, metrics: Mapping[str, Any]) -> None:
        self.log(as_metrics({"final": metrics}), 0)

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, stores: Path, run: MirroredRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", run.recipe),
            group=run.title[:128],
            name=run.job,
            id=run.uid,
            resume="allow",
            config=dict(run.settings),
            dir=os.environ.get("WANDB_DIR", stores),
            settings=wandb.Settings(console="off"),
        )
        # W&B's own step may never go back, and a job that resumes repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def summarize(self, metrics: Mapping[str, Any]) -> None:
        self._run.summary.update(as_metrics(metrics))

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


@contextmanager
def mirroring(
    names: Sequence[str], stores: Path, run: MirroredRun, note: Callable[[str], None]
) -> Iterator[list[Mirror]]:
    """Yield the named mirrors, open for the block. If W&B cannot be reached, say so and go on without it."""
    mirrors: list[Mirror] = []
    if "tensorboard" in names:
        mirrors.append(_TensorBoard(stores, run))
    if "wandb" in names:
        from wandb.errors import Error

        try:
            mirrors.append(_Wandb(stores, run))
        except Error as error:
            note(f"Weights & Biases gets no metrics from this job: {error}")
    has_failed = True
    try:
        yield mirrors
        has_failed = False
    finally:
        for mirror in mirrors:
            mirror.close(has_failed)
