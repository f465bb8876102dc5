"""Run a job's ranks on Ray Train, which finds their devices and restarts them all when one is lost.

A Ray worker does not run the stage itself, because reward functions need a main thread. It starts the rank as a
subprocess, and forwards the rank's events:

- rank process -> Ray worker (`_WorkerTask`) -> `_Relay` actor -> the job's process (`run`)

A request to stop travels the other way.
"""

import shutil
import signal
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from burnish.core.world import LONGEST_WAIT
from burnish.errors import BurnishError, SettingError, UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import Result
from burnish.runner.launch.devices import RAY_ADDRESS
from burnish.runner.launch.staging import StagingArea, on_node, send_inputs
from burnish.runner.launch.supervisor import PAUSE, rank_environment, supervise
from burnish.runner.launch.worker import Event, Exchange, Failure, Rendezvous, WorkerArgs

RESTARTS = 3
_SILENCE_SECONDS = 10  # if no worker has reported for this long, none is running


@dataclass(frozen=True)
class Cluster:
    """What a job needs to know about the Ray cluster that it has joined."""

    has_gpus: bool
    cores: int  # how many each rank gets when it runs on the CPU
    environment: dict[str, str] = field(default_factory=dict)  # variables to add to each rank's environment


@contextmanager
def joined(address: str, ranks_a_node: int) -> Iterator[Cluster]:
    """Connect to the Ray cluster at `address` for the block. The ranks on a node, `ranks_a_node`, share its cores."""
    import ray

    if "://" in address:
        raise UserError(f"{RAY_ADDRESS} is {address}. Ray Train needs burnish on a node, and the head's HOST:PORT.")
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # fail fast, since Ray would retry an unreachable address for minutes
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(address, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise BurnishError(f"Could not join the Ray cluster at {address}: {error}") from error
    # `ray.init` installs a SIGTERM handler that would exit without saving a checkpoint.
    signal.signal(signal.SIGTERM, on_stop)
    try:
        cores = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
        yield Cluster("GPU" in ray.cluster_resources(), max(1, int(min(cores, default=1)) // ranks_a_node))
    finally:
        ray.shutdown()


def run(cluster: Cluster, order: WorkerArgs, context: Context) -> Result:
    """Run the stage's ranks on the cluster, and return the result. The outputs end up in `context.out`."""
    import ray

    staging = send_inputs(replace(order, context=context)) if context.resources.storage else None
    token = uuid.uuid4().hex
    (context.scratch / token).touch()
    relay = ray.remote(_Relay).options(num_cpus=0, label_selector=_this_node()).remote()
    trainer = _trainer(_WorkerTask(order, relay, staging, token, cluster), context)
    fit_errors: list[Exception] = []

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:  # noqa: BLE001 - `exchange` raises it in the main thread
            fit_errors.append(error)

    def exchange(should_stop: bool) -> list[Event]:
        events, is_running = ray.get(relay.take.remote(should_stop))
        if should_stop and not (is_running or events):
            context.watch.check()  # raises, since there is no rank whose checkpoint to wait for
        if fit_errors and not events:
            last_line = str(fit_errors[0]).strip().splitlines()[-1]
            raise BurnishError(f"Ray gave the stage up: {last_line} Run again to go on from its last checkpoint.")
        return events

    resource, per_rank = ("GPU", 1) if context.device == "cuda" else ("CPU", cluster.cores)
    if ray.available_resources().get(resource, 0) < context.resources.ranks * per_rank:
        context.reporter.note(f"Waiting for Ray to have {resource}s for {context.resources.ranks} ranks.")
    fit_thread = threading.Thread(target=fit, daemon=True)
    fit_thread.start()
    try:
        result = supervise(exchange, context)
    finally:
        has_workers = ray.get(relay.end.remote())
        if has_workers:
            fit_thread.join(60)
        (context.scratch / token).unlink()
    if staging:
        staging.download(context.out)
        if context.resources.keep_checkpoints:
            shutil.rmtree(context.scratch / "checkpoints", ignore_errors=True)
            staging.download(context.scratch / "checkpoints")
        staging.remove(staging.local)
    return result


def _this_node() -> dict[str, str]:
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def _trainer(task: "_WorkerTask", context: Context) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    on_gpus = context.device == "cuda"
    per_worker = {"GPU": 1, "CPU": 1} if on_gpus else {"CPU": task.cluster.cores}
    storage = {"storage_path": str(context.scratch)}
    if task.staging:
        storage = {"storage_path": task.staging.base, "storage_filesystem": task.staging.files}
    return DataParallelTrainer(
        lambda: task.work(),
        scaling_config=ScalingConfig(
            num_workers=context.resources.ranks, use_gpu=on_gpus, resources_per_worker=per_worker
        ),
        run_config=RunConfig(name=f"ray-{task.token}", failure_config=FailureConfig(max_failures=RESTARTS), **storage),
    )


class _Relay:
    """A Ray actor on the job's own node, which passes events from the workers to the job, and stop requests back."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.nodes: dict[int, str] = {}  # by rank
        self.should_stop = False
        self.is_over = False
        self.starts = 0
        self.last_report = -float("inf")

    # Called by the workers.

    def arrive(self, rank: int, node: str) -> None:
        self.nodes[rank] = node

    def start(self, rank: int) -> list[str]:
        """Return each rank's node id. Call it once all have arrived.

        Ray's own local ranks will not do: they go by IP address, which several nodes can share.
        """
        if rank == 0:
            self.starts += 1
            count = len(set(self.nodes.values()))
            message = f"Ray has put the ranks on {count} {'nodes' if count > 1 else 'node'}."
            if self.starts > 1:
                message = f"A worker was lost; restart {self.starts - 1} of at most {RESTARTS}. {message}"
            self.events.append(("note", (message,)))
        return [node for _, node in sorted(self.nodes.items())]

    def give(self, events: list[Event]) -> tuple[bool, bool]:
        """Queue a worker's events. Return whether its rank should stop, and whether the job is over."""
        self.events += events
        self.last_report = time.monotonic()
        return self.should_stop, self.is_over

    # Called by the job's process.

    def take(self, should_stop: bool) -> tuple[list[Event], bool]:
        """Pass on a request to stop. Return the queued events, and whether any worker is running."""
        self.should_stop = should_stop or self.should_stop
        events = self.events
        self.events = []
        return events, self._is_running()

    def end(self) -> bool:
        """Tell the workers that the job is over, and return whether any is running."""
        self.is_over = True
        return self._is_running()

    def _is_running(self) -> bool:
        return time.monotonic() < self.last_report + _SILENCE_SECONDS


@dataclass(frozen=True)
class _WorkerTask:
    """What each Ray worker runs."""

    args: WorkerArgs
    relay: Any
    staging: StagingArea | None
    token: str  # names a file in the job's scratch folder. A node that finds it can see the workspace.
    cluster: Cluster

    def work(self) -> None:
        """Run one rank and forward its events until the job is over. If this raises, Ray restarts all workers."""
        import ray

        with ExitStack() as stack:
            exchange = self._start(stack)
            should_stop = is_over = False
            while not is_over:
                time.sleep(2 * PAUSE)
                events = exchange(should_stop)
                failures = [content for name, content in events if name == "failed"]
                for failure in failures:
                    # A restart can replace a lost rank. It would only repeat an error of the stage's own.
                    if (failure.is_death or failure.is_echo) and not should_stop:
                        raise RuntimeError(f"{failure.details}\nRank {failure.rank}: {failure.error}")
                should_stop, is_over = ray.get(self.relay.give.remote(events))

    def _start(self, stack: ExitStack) -> Exchange:
        """Start this worker's rank, and return the function that polls it. `stack` receives the clean-up."""
        import ray
        from ray.train.collective import barrier, broadcast_from_rank_zero

        from burnish.runner.launch.elastic import running_ranks

        rank = ray.train.get_context().get_world_rank()
        host = ray.util.get_node_ip_address()
        node = ray.get_runtime_context().get_node_id()
        address = stack.enter_context(_serving_store(host)) if rank == 0 else None
        ray.get(self.relay.arrive.remote(rank, node))
        # The broadcast also waits until every worker has arrived.
        rendezvous = Rendezvous(address=broadcast_from_rank_zero(address))
        args = replace(self.args, rank=rank, meeting=rendezvous, is_local_main_process=rank == 0)
        nodes = ray.get(self.relay.start.remote(rank))

        sees_inputs = self.staging.has_inputs() if self.staging else (args.context.scratch / self.token).exists()
        if self.staging and sees_inputs:
            args = replace(args, is_local_main_process=nodes.index(node) == rank)
            folder = Path(tempfile.gettempdir(), f"burnish-{self.token[:12]}-{node[:12]}")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            args = on_node(args, self.staging, folder)
        barrier()  # until every node has downloaded the inputs
        if not sees_inputs:
            problem = f"is needed, since the node {host} does not see the workspace at {args.context.root}."
            if self.staging:
                problem = f"must be a place that every node sees, and {host} does not find the stage's inputs there."
            return lambda _: [("failed", Failure(rank, SettingError(("resources", "storage"), problem)))]

        # The worker's own CUDA_VISIBLE_DEVICES may name all of the node's GPUs, depending on Ray's settings.
        device = ",".join(ray.get_runtime_context().get_accelerator_ids()["GPU"])
        environment = rank_environment(host, device, self.cluster.cores) | self.cluster.environment
        return stack.enter_context(running_ranks([args], [environment]))


@contextmanager
def _serving_store(host: str) -> Iterator[tuple[str, int]]:
    """Serve the `TCPStore` through which the ranks find each other, and yield its host and port."""
    from torch.distributed import TCPStore

    # If the store opened its own socket, it would listen on every interface.
    server = socket.create_server((host, 0))
    port = server.getsockname()[1]
    store = TCPStore(host, port, is_master=True, timeout=LONGEST_WAIT, master_listen_fd=server.detach())
    yield store.host, store.port
