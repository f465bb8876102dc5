"""The memory and the disk that a stage needs, added up from what it holds. docs/memory.md has the terms."""

from typing import NamedTuple

from burnish.core.settings import Resources
from burnish.models.hardware import Hardware
from burnish.models.loading import ModelHead
from burnish.models.source import ModelSource
from burnish.sampling.vllm.memory import ASLEEP, OVERHEAD, ModelSize
from burnish.sampling.vllm.start import SHARE_ALONE, SHARE_BESIDE_A_TRAINER
from burnish.training.job import TrainingJob
from burnish.training.memory import activations
from burnish.training.memory.model_dims import ModelDims, adapter_weights
from burnish.training.memory.rank_memory import RankMemory, moments, trained_weights
from burnish.training.memory.workload import RolloutSize, RowLengths, TrainingWorkload, Workload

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
    base = _PROCESS if is_cpu else _CONTEXT
    if work.training is None:
        every = first = base + _answering(work, hardware, resources, capacity)
        on_host = 0.0
    else:
        rank = RankMemory(work, work.training, hardware, resources)
        every, on_host = base + _training(rank, _vllm(work, hardware, resources, capacity)), rank.on_host()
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


def _training(rank: RankMemory, vllm: float) -> float:
    """Return a trainer's peak beside a vLLM of that size, which on a GPU sleeps during the steps."""
    if rank.is_cpu or not vllm:
        return rank.training() + vllm
    return max(rank.training() + ASLEEP, rank.between_steps() + vllm)


def _answering(work: Workload, hardware: Hardware, resources: Resources, capacity: int) -> float:
    answers, with_vllm = work.answers, resources.samples_with_vllm(hardware.device.type)
    split = resources.sampler_devices or resources.tensor_parallel

    def answering(model: ModelDims, hardware: Hardware, beside: int = 0) -> float:
        size = hardware.dtype.itemsize
        if with_vllm and model.vocabulary and (answers is not None or resources.tensor_parallel > 1):
            return beside + _vllm_for(model, work, hardware, resources, capacity, split)
        if answers is None or not model.vocabulary:
            return beside + model.weights * size + activations.reading(model, 2 * hardware.batch_tokens, hardware)
        return beside + model.weights * size + activations.sampling(model, answers, resources.ranks, hardware)

    def measuring(model: ModelDims) -> Hardware:
        return hardware.for_measuring(model.stored, resources.precision) if work.is_measured else hardware

    scorers = sum(one.weights * hardware.dtype.itemsize for one in work.held_as("scorer"))
    origin = sum(one.weights * measuring(one).dtype.itemsize for one in work.held_as("origin"))
    first = answering(work.model, measuring(work.model), max(scorers, origin))
    return max([first, *(answering(one, hardware) for one in work.held_as("afterwards"))])


def _vllm(work: Workload, hardware: Hardware, resources: Resources, capacity: int) -> float:
    """Return the bytes that vLLM needs on a trainer's device while it is awake."""
    if not work.uses_vllm(resources, hardware.device.type) or resources.sampler_devices:
        return 0
    return _vllm_for(work.model, work, hardware, resources, capacity, 1)


def _vllm_for(
    model: ModelDims, work: Workload, hardware: Hardware, resources: Resources, capacity: int, split: int
) -> float:
    """Count the weights and one answer's cache. On a GPU the rest of the cache takes only memory that is free."""
    tokens = work.answers.prompt + work.answers.new_tokens if work.answers else 0
    least = _size(model, hardware).on_each_device(tokens, split)
    if hardware.device.type == "cuda":
        return max(least, (resources.sampler_memory or 0) * capacity)
    share = resources.sampler_memory or (SHARE_BESIDE_A_TRAINER if work.training else SHARE_ALONE) / split
    return max(least - OVERHEAD, share * capacity)


def _size(model: ModelDims, hardware: Hardware) -> ModelSize:
    size = hardware.dtype.itemsize
    return ModelSize(model.weights * size, model.blocks * model.cached * size, model.key_heads)


def training_footprint(job: TrainingJob, head: ModelHead, step_tokens: int, longest: int) -> Footprint:
    """For a plugin's own training of one model, on steps of that many tokens."""
    adapter = None if job.lora is None else adapter_weights(job.source, head, job.lora)
    rows = RowLengths(mean := step_tokens / job.batch_size, max(longest, int(mean), 1))
    training = TrainingWorkload(job.batch_size, rows, adapter=adapter, is_quantised=bool(job.quantize))
    work = Workload(ModelDims.of(job.source, head), training)
    return Footprint(memory_for(work, job.hardware, job.resources).device, disk_for(work))


def inference_memory(source: ModelSource, hardware: Hardware) -> int:
    """With the sampler's cache full."""
    work = Workload(ModelDims.of(source, "language"), answers=RolloutSize(1, 1, activations.cached_tokens(hardware)))
    return memory_for(work, hardware, Resources(sampler="builtin")).device
