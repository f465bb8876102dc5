"""Report a trainer's progress and metrics."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback, TrainerState

from burnish.core.reporter import Reporter

# These differ between two runs that give the same model.
_UNREPEATABLE = ("step_time", "num_tokens", "num_input_tokens_seen")


class ProgressCallback(TrainerCallback):
    """Send each step's metrics to the reporter, and show the primary one on the progress bar."""

    def __init__(self, reporter: Reporter, primary_metric: str) -> None:
        self.reporter = reporter
        self.primary_metric = primary_metric

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.reporter.progress(state.global_step, state.max_steps)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        metrics = _finite(logs)
        self.reporter.metrics(metrics, state.global_step)
        detail = f"{self.primary_metric} {metrics[self.primary_metric]:.3f}" if self.primary_metric in metrics else ""
        self.reporter.progress(state.global_step, state.max_steps, detail)


def curves(state: TrainerState) -> list[dict[str, float]]:
    """Return the metrics of every step, including the steps from before a resume."""
    steps = [_finite(logs) for logs in state.log_history if "loss" in logs]
    return [{name: step[name] for name in sorted(step) if name not in _UNREPEATABLE} for step in steps]


def _finite(logs: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if isinstance(value, int | float) and math.isfinite(value)}
