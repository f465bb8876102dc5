"""Keep `TrainingJob.is_smoke`, the opposite of today's `must_learn`."""

from functools import wraps
from typing import Any

from burnish.training.job import TrainingJob

_init = TrainingJob.__init__


@wraps(_init)
def _init_with_is_smoke(job: TrainingJob, *arguments: Any, **fields: Any) -> None:
    if "is_smoke" in fields:
        fields["must_learn"] = not fields.pop("is_smoke")
    _init(job, *arguments, **fields)


TrainingJob.__init__ = _init_with_is_smoke  # type: ignore[method-assign, assignment]
TrainingJob.is_smoke = property(lambda job: not job.must_learn)  # type: ignore[attr-defined]
