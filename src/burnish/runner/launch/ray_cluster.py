"""Run a stage's ranks on Ray Train, which finds their devices and starts them all again when one is lost.

Each of its workers starts a rank as a process of its own, since rewards need a main thread, and relays what it says.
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
_SILENCE_SECONDS = 10


@dataclass(frozen=True)
class Cluster:
    has_gpus: bool
    cores: int  # of a rank on the CPU
    environment: dict[str, str] = field(default_factory=dict)  # for the ranks, beyond their node's


@contextmanager
def joined(address: str, ranks_a_node: int) -> Iterator[Cluster]:
    import ray

    if "://" in address:
        raise UserError(f"{RAY_ADDRESS} is {address}. Ray Train needs burnish on a node, and the head's HOST:PORT.")
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(address, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise BurnishError(f"Could not join the Ray cluster at {address}: {error}") from error
    # Ray's handler would leave without a checkpoint.
    signal.signal(signal.SIGTERM, on_stop)
    try:
        cores = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
        yield Cluster("GPU" in ray.cluster_resources(), max(1, int(min(cores, default=1)) // ranks_a_node))
    finally:
        ray.shutdown()


def run(cluster: Cluster, order: WorkerArgs, context: Context) -> Result:
    import ray

    mirror = send_inputs(replace(order, context=context)) if context.resources.storage else None
    (context.scratch / (token := uuid.uuid4().hex)).touch()
    relay = ray.remote(_Relay).options(num_cpus=0, label_selector=_this_node()).remote()
    trainer, ended = _trainer(_Task(order, relay, mirror, token, cluster), context), list[BaseException]()

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:  # noqa: BLE001 - raised by `exchange`
            ended.append(error)

    def exchange(should_stop: bool) -> list[Event]:
        events, is_running = ray.get(relay.take.remote(should_stop))
        if should_stop and not (is_running or events):
            context.watch.check()
        if ended and not events:
            last = str(ended[0]).strip().splitlines()[-1]
            raise BurnishError(f"Ray gave the stage up: {last} Run again to go on from its last checkpoint.")
        return events

    wanted, each = ("GPU", 1) if context.device == "cuda" else ("CPU", cluster.cores)
    if ray.available_resources().get(wanted, 0) < context.resources.ranks * each:
        context.reporter.note(f"Waiting for Ray to have {wanted}s for {context.resources.ranks} ranks.")
    (fitting := threading.Thread(target=fit, daemon=True)).start()
    try:
        result = supervise(exchange, context)
    finally:
        if ray.get(relay.end.remote()):
            fitting.join(60)
        (context.scratch / token).unlink()
    if mirror:
        mirror.download(context.out)
        if context.resources.keep_checkpoints:
            shutil.rmtree(context.scratch / "checkpoints", ignore_errors=True)
            mirror.download(context.scratch / "checkpoints")
        mirror.remove(mirror.local)
    return result


def _this_node() -> dict[str, str]:
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def _trainer(task: "_Task", context: Context) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    on_gpus = context.device == "cuda"
    each = {"GPU": 1, "CPU": 1} if on_gpus else {"CPU": task.cluster.cores}
    place = {"storage_path": str(context.scratch)}
    if task.mirror:
        place = {"storage_path": task.mirror.base, "storage_filesystem": task.mirror.files}
    return DataParallelTrainer(
        lambda: task.work(),
        scaling_config=ScalingConfig(num_workers=context.resources.ranks, use_gpu=on_gpus, resources_per_worker=each),
        run_config=RunConfig(name=f"ray-{task.token}", failure_config=FailureConfig(max_failures=RESTARTS), **place),
    )


class _Relay:
    """An actor beside the stage's process, through which that and the workers talk."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.nodes: dict[int, str] = {}
        self.should_stop = self.is_over = False
        self.starts, self.heard = 0, -float("inf")

    def arrive(self, rank: int, node: str) -> None:
        self.nodes[rank] = node

    def start(self, rank: int) -> list[str]:
        """Once all have arrived: each rank's node. Ray's own local ranks go by address, which nodes can share."""
        if rank == 0:
            self.starts, count = self.starts + 1, len(set(self.nodes.values()))
            again = f"A worker was lost; restart {self.starts - 1} of at most {RESTARTS}. " * (self.starts > 1)
            self.events.append(("note", (f"{again}Ray has put the ranks on {count} node{'s' * (count > 1)}.",)))
        return [node for _, node in sorted(self.nodes.items())]

    def give(self, events: list[Event]) -> tuple[bool, bool]:
        self.events += events
        self.heard = time.monotonic()
        return self.should_stop, self.is_over

    def take(self, should_stop: bool) -> tuple[list[Event], bool]:
        events, self.events, self.should_stop = self.events, [], should_stop or self.should_stop
        return events, self._is_running()

    def end(self) -> bool:
        self.is_over = True
        return self._is_running()

    def _is_running(self) -> bool:
        return time.monotonic() < self.heard + _SILENCE_SECONDS


@dataclass(frozen=True)
class _Task:
    order: WorkerArgs
    relay: Any
    mirror: StagingArea | None
    token: str  # a file of this name is in the stage's scratch folder
    cluster: Cluster

    def work(self) -> None:
        """What each worker does. An error from it makes Ray start them all again."""
        import ray

        with ExitStack() as undo:
            exchange, should_stop, is_over = self._start(undo), False, False
            while not is_over:
                time.sleep(2 * PAUSE)
                events = exchange(should_stop)
                for failure in (content for name, content in events if name == "failed"):
                    if (failure.is_death or failure.is_echo) and not should_stop:
                        raise RuntimeError(f"{failure.details}\nRank {failure.rank}: {failure.error}")
                should_stop, is_over = ray.get(self.relay.give.remote(events))

    def _start(self, undo: ExitStack) -> Exchange:
        import ray
        from ray.train.collective import barrier, broadcast_from_rank_zero

        from burnish.runner.launch.elastic import running_ranks

        worker, host = ray.train.get_context(), ray.util.get_node_ip_address()
        rank, node = worker.get_world_rank(), ray.get_runtime_context().get_node_id()
        address = None if rank else undo.enter_context(_serving_store(host))
        ray.get(self.relay.arrive.remote(rank, node))
        meeting = Rendezvous(address=broadcast_from_rank_zero(address))
        order = replace(self.order, rank=rank, meeting=meeting, is_local_main_process=rank == 0)
        nodes = ray.get(self.relay.start.remote(rank))
        is_blind = not (self.mirror.has_inputs() if self.mirror else (order.context.scratch / self.token).exists())
        if self.mirror and not is_blind:
            order = replace(order, is_local_main_process=nodes.index(node) == rank)
            folder = Path(tempfile.gettempdir(), f"burnish-{self.token[:12]}-{node[:12]}")
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            order = on_node(order, self.mirror, folder)
        barrier()
        if is_blind:
            problem = f"is needed, since the node {host} does not see the workspace at {order.context.root}."
            if self.mirror:
                problem = f"must be a place that every node sees, and {host} does not find the stage's inputs there."
            return lambda _: [("failed", Failure(rank, SettingError(("resources", "storage"), problem)))]
        # The worker's own CUDA_VISIBLE_DEVICES may name all of the node's GPUs, depending on Ray's settings.
        device = ",".join(ray.get_runtime_context().get_accelerator_ids()["GPU"])
        environment = rank_environment(host, device, self.cluster.cores) | self.cluster.environment
        return undo.enter_context(running_ranks([order], [environment]))


@contextmanager
def _serving_store(host: str) -> Iterator[tuple[str, int]]:
    """Serve the store at which the ranks meet, and give its address."""
    from torch.distributed import TCPStore

    # With a socket of its own making, the store would listen on every interface.
    server = socket.create_server((host, 0))
    port = server.getsockname()[1]
    store = TCPStore(host, port, is_master=True, timeout=LONGEST_WAIT, master_listen_fd=server.detach())
    yield store.host, store.port
