"""The memory and the disk that a stage needs, added up from what it holds. docs/memory.md has the terms."""

from typing import NamedTuple

from burnish.engine.vllm_choice import SHARE_ALONE, SHARE_BESIDE_A_TRAINER
from burnish.models.hardware import Hardware
from burnish.models.loading import ModelHead
from burnish.models.source import ModelSource
from burnish.settings import Resources
from burnish.training import activations
from burnish.training.anatomy import Anatomy, adapter_weights
from burnish.training.holdings import Holdings, moments, trained_weights
from burnish.training.job import Job
from burnish.training.workload import Answers, Rows, Training, Workload

# The interpreter with its libraries, and a GPU's context with its kernels and their workspaces.
_PROCESS, _CONTEXT = 550 * 2**20, 800 * 2**20


class Footprint(NamedTuple):
    memory: int
    disk: int


class Memory(NamedTuple):
    device: int  # the peak of the largest rank
    needed: int  # of one device. The ranks of a machine share its CPU.
    host: int = 0  # of the first rank's machine, if the device is not its CPU


def memory_for(work: Workload, hardware: Hardware, resources: Resources, capacity: int = 0) -> Memory:
    """`capacity` is the device's, of which vLLM takes a share."""
    is_cpu = hardware.device.type == "cpu"
    base = (_PROCESS if is_cpu else _CONTEXT) + _vllm(work, hardware, resources, capacity)
    if work.training is None:
        every = first = base + _answering(work, hardware, resources)
        on_host = 0.0
    else:
        rank = Holdings(work, work.training, hardware, resources)
        every, on_host = base + rank.training(), rank.on_host()
        first = max(every, base + rank.saving())
    if not is_cpu:
        return Memory(int(first), int(first), int(resources.devices * _PROCESS + on_host))
    return Memory(int(first), int(first + (resources.devices - 1) * every))


def disk_for(work: Workload) -> int:
    """Count the model, DVC's passing copy of it, and two checkpoints while one replaces the other."""
    if work.training is None:
        return 0
    trained = trained_weights(work.model, work.training)
    return int(2 * work.saved_bytes() + 2 * (4 + moments(work.training.optimiser)) * trained)


def _answering(work: Workload, hardware: Hardware, resources: Resources) -> float:
    size, answers = hardware.dtype.itemsize, work.answers

    def answering(model: Anatomy) -> float:
        if answers is None or not model.vocabulary:
            return model.weights * size + activations.reading(model, 2 * hardware.batch_tokens, hardware)
        return model.weights * size + activations.sampling(model, answers, resources.ranks, hardware)

    own = 0 if work.uses_vllm(resources, hardware.device.type) else answering(work.model)
    beside = sum(one.weights * size for one in work.held_as("scorer"))
    return max([own + beside, *map(answering, work.held_as("afterwards"))])


def _vllm(work: Workload, hardware: Hardware, resources: Resources, capacity: int) -> float:
    """It takes its share of the device, and needs at least the weights and one answer's cache."""
    if work.answers is None or not work.uses_vllm(resources, hardware.device.type):
        return 0
    if work.training and resources.sampler_devices:
        return 0
    model, share = work.model, resources.sampler_memory or (SHARE_BESIDE_A_TRAINER if work.training else SHARE_ALONE)
    cache = (work.answers.prompt + work.answers.new_tokens) * model.blocks * model.cached
    return max(share * capacity, (model.weights + cache) * hardware.dtype.itemsize)


def training_footprint(job: Job, head: ModelHead, step_tokens: int, longest: int) -> Footprint:
    """For a plugin's own training of one model, on steps of that many tokens."""
    adapter = None if job.lora is None else adapter_weights(job.source, head, job.lora)
    rows = Rows(mean := step_tokens / job.batch_size, max(longest, int(mean), 1))
    training = Training(job.batch_size, rows, adapter=adapter, is_quantised=bool(job.quantize))
    work = Workload(Anatomy.of(job.source, head), training)
    return Footprint(memory_for(work, job.hardware, job.resources).device, disk_for(work))


def answering_memory(source: ModelSource, hardware: Hardware) -> int:
    """With the sampler's cache full."""
    work = Workload(Anatomy.of(source, "language"), answers=Answers(1, 1, activations.cached_tokens(hardware)))
    return memory_for(work, hardware, Resources(sampler="builtin")).device
