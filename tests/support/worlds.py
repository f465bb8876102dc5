"""Run a stage as real processes over gloo. They are forked from one that has done the imports, which takes no time."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import torch
from safetensors.torch import load_file
from stage_runs import Ran, Recorder, context, stage

from burnish.core.watch import Watch
from burnish.core.world import World
from burnish.runner.launch.devices import find_devices

SGD = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_steps": 3}
# So that no import starts CUDA, after which a process cannot be forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_FORKING = multiprocessing.get_context("forkserver")
# The trainers that sample import bitsandbytes, which starts CUDA if it sees a GPU.
_SAMPLING = ("grpo", "kto", "distill") if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else ()
_FORKING.set_forkserver_preload(
    ["burnish.training.train", *(f"burnish.training.methods.{name}" for name in ("sft", "dpo", "reward", *_SAMPLING))]
)


def on_ranks(ranks, function, *arguments, backend="gloo"):
    """What `function(world, ...)` gives on each rank. The first error ends them all, and is raised."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [_FORKING.Pipe() for _ in range(ranks)]
        processes = [
            _FORKING.Process(target=_rank, args=(rank, ranks, backend, folder, line[1], function, arguments))
            for rank, line in enumerate(lines)
        ]
        for process in processes:
            process.start()
        try:
            found, waiting = {}, {line[0]: rank for rank, line in enumerate(lines)}
            while waiting:
                ready = wait([*waiting, *(process.sentinel for process in processes)], 240)
                assert ready and ready[0] in waiting, "the ranks hang, or one has died"
                found[waiting.pop(ready[0])], error = ready[0].recv()
                if error:
                    raise error
            return [found[rank] for rank in range(ranks)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(rank, ranks, backend, folder, line, function, arguments):
    gc.freeze()  # or else a collection would copy every page that the fork shares
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # NCCL needs a GPU for each rank. Over gloo they can share one.
    if backend == "nccl":
        os.environ["CUDA_VISIBLE_DEVICES"] = find_devices("cuda")[rank].id
    world = World(
        rank, ranks, torch.distributed.FileStore(f"{folder}/meeting", ranks), backend, is_local_main_process=rank == 0
    )
    try:
        line.send((function(world, *arguments), None))
    except Exception as error:  # noqa: BLE001 - raised by `on_ranks`
        error.add_note(traceback.format_exc())
        line.send((None, error))
    line.recv()


def run_stage(world, kind, settings, folder, options, stop_after=None):
    watch = Watch()
    # The last rank alone, since the others must follow it.
    stops = stop_after is not None and world.rank == world.size - 1
    reporter = Recorder(on_step=lambda done: stops and done == stop_after and watch.stop("Stopped by SIGTERM."))
    given = replace(context(folder, reporter=reporter, watch=watch, **options), world=world)
    if not world.is_main_process:
        given = replace(given, out=Path(tempfile.mkdtemp(dir=folder)))
    metrics = stage(kind, settings).run(given).metrics
    return Ran(given.out, metrics, replace(reporter, on_step=None))


def run_ranks(kind, settings, folder, *, resources, stop_after=None, backend="gloo", **options):
    """Like `stage_runs.run`, with as many ranks as `resources` has devices."""
    folder.mkdir(parents=True, exist_ok=True)
    arguments = kind, settings, folder, options | {"resources": resources}, stop_after
    return on_ranks(resources["devices"], run_stage, *arguments, backend=backend)[0]


def tensor_gap(ours, theirs):
    """Return the largest difference between two sets of tensors, which must have the same names and shapes."""
    assert ours.keys() == theirs.keys(), f"only one model has {sorted(ours.keys() ^ theirs.keys())}"
    for name in ours:
        assert ours[name].shape == theirs[name].shape, f"the shapes of {name} differ"
    # Python's own `max` would skip a NaN.
    return float(torch.stack([(ours[name].float() - theirs[name].float()).abs().max() for name in ours]).max())


def gap(one, other):
    """Return the largest difference between two saved models, which must have the same tensors."""
    return tensor_gap(load_file(one / "model.safetensors"), load_file(other / "model.safetensors"))


def largest_update(trained, base):
    """Return how far training moved a weight of `base`. A reward model's new head replaces the LM head."""
    after, before = load_file(trained / "model.safetensors"), load_file(base / "model.safetensors")
    if "score.weight" in after and "score.weight" not in before:
        del after["score.weight"]
        before.pop("lm_head.weight", None)  # the files lack it if it is tied to the embeddings
    return tensor_gap(after, before)
