"""Sample this machine's CPU, memory and GPU use with MLflow's monitors, under the names that its UI charts."""

import os
import shutil
import time

from mlflow.environment_variables import MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

_SECONDS_BETWEEN_SAMPLES = 10


class SystemMetrics:
    """The monitors of the whole machine. They obey MLflow's variables, except that they are on unless turned off."""

    def __init__(self) -> None:
        is_off = os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("false", "0")
        self._monitors = [] if is_off else [CPUMonitor()]
        self.gpu_fault: str | None = None  # why a GPU that exists is not monitored
        if self._monitors and shutil.which("nvidia-smi"):
            try:
                self._monitors.append(GPUMonitor())
            except RuntimeError as error:
                self.gpu_fault = str(error)
        self._seconds = MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL.get() or _SECONDS_BETWEEN_SAMPLES
        self._values: dict[str, float] = {}
        self._sampled = 0.0
        self._sample()
        self._values.clear()  # CPU use is measured from one sample to the next, so the first means nothing

    def sample_if_due(self, last_logged: float) -> dict[str, float]:
        """Return the machine's metrics, or nothing if too little time has passed since `last_logged`."""
        if time.time() < last_logged + self._seconds:
            return {}
        # Runs that are due at the same time share a sample.
        if time.monotonic() > self._sampled + 0.5:
            self._sample()
        return self._values

    def _sample(self) -> None:
        self._sampled = time.monotonic()
        for monitor in self._monitors:
            monitor.collect_metrics()
            self._values |= {f"system/{name}": value for name, value in monitor.aggregate_metrics().items()}
            monitor.clear_metrics()
