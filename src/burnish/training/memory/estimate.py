"""Estimate the memory and disk that a stage needs, by adding up what it holds. docs/guides/memory.md has the terms."""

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

_PROCESS = 550 * 2**20  # the interpreter with its libraries
_CONTEXT = 800 * 2**20  # a GPU's context, with its kernels and their workspaces


class Footprint(NamedTuple):
    """The bytes that a stage needs on one device, and on disk."""

    memory: int
    disk: int


class Memory(NamedTuple):
    """A stage's peak memory, in bytes."""

    device: int  # of the rank that needs most
    needed: int  # on one device. On a CPU that is the sum over the machine's ranks.
    host: int = 0  # the RAM of the main process's machine, if the stage runs on a GPU


def memory_for(work: Workload, hardware: Hardware, resources: Resources, capacity: int = 0) -> Memory:
    """Return the peak memory of a workload. `capacity` is the device's memory, of which vLLM takes a share."""
    is_cpu = hardware.device.type == "cpu"
    base = _PROCESS if is_cpu else _CONTEXT
    if work.training is None:
        other_rank = main_rank = base + _inference(work, hardware, resources, capacity)
        on_host = 0.0
    else:
        rank = RankMemory(work, work.training, hardware, resources)
        other_rank = base + _training(rank, _vllm(work, hardware, resources, capacity))
        on_host = rank.on_host()
        main_rank = max(other_rank, base + rank.saving())
    if not is_cpu:
        return Memory(int(main_rank), int(main_rank), int(resources.devices * _PROCESS + on_host))
    return Memory(int(main_rank), int(main_rank + (resources.devices - 1) * other_rank))


def disk_for(work: Workload) -> int:
    """Return the disk that training needs: the model, DVC's temporary copy, and an old and a new checkpoint."""
    if work.training is None:
        return 0
    trained = trained_weights(work.model, work.training)
    return int(2 * work.saved_bytes() + 2 * (4 + moments(work.training.optimiser)) * trained)


def _training(rank: RankMemory, vllm: float) -> float:
    """Return a trainer's peak beside a vLLM of that size, which on a GPU sleeps during the steps."""
    if rank.is_cpu or not vllm:
        return rank.training() + vllm
    return max(rank.training() + ASLEEP, rank.between_steps() + vllm)


def _inference(work: Workload, hardware: Hardware, resources: Resources, capacity: int) -> float:
    """Return the peak of a stage that runs models without training them."""
    rollouts = work.answers
    with_vllm = resources.samples_with_vllm(hardware.device.type)
    split = resources.sampler_devices or resources.tensor_parallel

    def peak(model: ModelDims, hardware: Hardware, beside: int = 0) -> float:
        size = hardware.dtype.itemsize
        if with_vllm and model.vocabulary and (rollouts is not None or resources.tensor_parallel > 1):
            return beside + _vllm_for(model, work, hardware, resources, capacity, split)
        if rollouts is None or not model.vocabulary:
            return beside + model.weights * size + activations.reading(model, 2 * hardware.batch_tokens, hardware)
        return beside + model.weights * size + activations.sampling(model, rollouts, resources.ranks, hardware)

    def measuring(model: ModelDims) -> Hardware:
        return hardware.for_measuring(model.stored, resources.precision) if work.is_measured else hardware

    scorers = sum(scorer.weights * hardware.dtype.itemsize for scorer in work.held_as("scorer"))
    origin = sum(model.weights * measuring(model).dtype.itemsize for model in work.held_as("origin"))
    peaks = [peak(work.model, measuring(work.model), beside=max(scorers, origin))]
    peaks += [peak(model, hardware) for model in work.held_as("afterwards")]
    return max(peaks)


def _vllm(work: Workload, hardware: Hardware, resources: Resources, capacity: int) -> float:
    """Return the bytes that vLLM needs on a trainer's device while it is awake."""
    if not work.uses_vllm(resources, hardware.device.type) or resources.sampler_devices:
        return 0
    return _vllm_for(work.model, work, hardware, resources, capacity, 1)


def _vllm_for(
    model: ModelDims, work: Workload, hardware: Hardware, resources: Resources, capacity: int, split: int
) -> float:
    """Return vLLM's bytes: the weights and one sequence's cache. On a GPU more cache takes only free memory."""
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
    """Return what a plugin needs to train one model, on steps of `step_tokens` tokens."""
    adapter = None if job.lora is None else adapter_weights(job.source, head, job.lora)
    mean = step_tokens / job.batch_size
    rows = RowLengths(mean, max(longest, int(mean), 1))
    training = TrainingWorkload(job.batch_size, rows, adapter=adapter, is_quantised=bool(job.quantize))
    work = Workload(ModelDims.of(job.source, head), training)
    return Footprint(memory_for(work, job.hardware, job.resources).device, disk_for(work))


def inference_memory(source: ModelSource, hardware: Hardware) -> int:
    """Return the bytes needed to generate with the built-in sampler, with its cache full."""
    work = Workload(ModelDims.of(source, "language"), answers=RolloutSize(1, 1, activations.cached_tokens(hardware)))
    return memory_for(work, hardware, Resources(sampler="builtin")).device
