"""The first release's handle on one rank's process, written in terms of today's launcher."""

from collections.abc import Mapping
from contextlib import ExitStack

from burnish.runner.launch.worker import Event, WorkerArgs


class RankProcess:
    """Runs one rank, with `environment` added to its environment, until it is closed."""

    def __init__(self, order: WorkerArgs, environment: Mapping[str, str]) -> None:
        from burnish.runner.launch.elastic import running_ranks

        self.rank = order.rank
        self._running = ExitStack()
        self._exchange = self._running.enter_context(running_ranks([order], [environment]))

    def exchange(self, should_stop: bool) -> list[Event]:
        """Ask the rank to stop if it should, and return its events since the last call."""
        return self._exchange(should_stop)

    def close(self) -> None:
        """Kill the rank and its children."""
        self._running.close()
