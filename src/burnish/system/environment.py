"""The environment variables that burnish sets for the tools that it runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",  # Prefect's client
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def turn_off_usage_reports() -> None:
    """Turn off the telemetry of Prefect, DVC, MLflow and the other tools, unless the user has set it."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def tune_torch_on_cpu() -> None:
    """Set the variables that speed torch up on a CPU, unless the user has. It must run before torch is imported."""
    # Large tensors then get huge pages, which take far fewer faults. Without them in the kernel, torch would warn.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # OpenMP's idle threads spin for milliseconds. On a busy machine, that keeps a working thread off its core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


@contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set each variable that is not already set, and unset it again when the block ends."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
