"""The bytes that one rank of a training stage holds on its device, term by term."""

from burnish.core.settings import Resources
from burnish.models.hardware import Hardware
from burnish.models.weight_files import SHARD_BYTES
from burnish.sampling.packed_weights import MOST_REPACKED_BYTES
from burnish.training.job import keeps_freed_memory
from burnish.training.memory import activations
from burnish.training.memory.model_dims import ModelDims
from burnish.training.memory.workload import TrainingWorkload, Workload

_ZERO_BUCKET = 2**26


def trained_weights(model: ModelDims, training: TrainingWorkload) -> int:
    return model.top(training.top_blocks) if training.adapter is None else training.adapter


def moments(optimiser: str) -> float:
    """The bytes of state for each weight. An optimiser that is not known here is taken for Adam."""
    counts = {"sgd": 0, "adafactor": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
    count = next((count for name, count in counts.items() if optimiser.removeprefix("paged_").startswith(name)), 2)
    return count * (1 if "8bit" in optimiser else 0.5 if "4bit" in optimiser else 4)


class RankMemory:
    def __init__(self, work: Workload, plan: TrainingWorkload, hardware: Hardware, resources: Resources) -> None:
        self.work, self.model, self.plan, self.hardware, self.resources = work, work.model, plan, hardware, resources
        self.is_cpu, self.has_lora = hardware.device.type == "cpu", plan.adapter is not None
        self.is_fsdp, self.is_zero = resources.strategy == "fsdp", resources.strategy == "deepspeed"
        self.has_heap_gaps = self.is_cpu and keeps_freed_memory(resources, plan.is_quantised)
        self.is_placed_late = self.is_fsdp or plan.is_quantised
        self.copies_model = plan.has_reference and not self.has_lora
        self.shards = resources.ranks if self.is_fsdp else 1
        # The bytes of a number that is computed, of a weight at rest, and of the residual stream.
        self.size = hardware.dtype.itemsize
        self.stored = self.size if self.has_lora else 4
        self.stream = self.size if self.is_fsdp else self.stored
        self.critics, self.aux_models = work.held_as("critic"), work.held_as("companion")
        self.trained = trained_weights(work.model, plan) + sum(one.top(plan.top_blocks) for one in self.critics)
        self.trains_embeddings = not self.has_lora and plan.top_blocks is None
        self.largest = activations.largest_pass(plan, hardware, resources)

    def training(self) -> float:
        return self.between_steps() + max(self.step(), self.sampling())

    def between_steps(self) -> float:
        return self.weights() + self.aux_models_in() + self.optimiser()

    def saving(self) -> float:
        """Return the first rank's bytes while it saves, which on a CPU come on top of the model."""
        return self.between_steps() + self._writing() * self.is_cpu

    def _writing(self) -> float:
        """Count two float32 copies of the embeddings and a block, and either a shard or the check's third copy."""
        copy = 4 * (self.model.rest + self.model.block)
        return 2 * copy + max(min(self.work.saved_bytes(), SHARD_BYTES), copy)

    def on_host(self) -> float:
        """Return the RAM of the first rank's machine, if it trains on another device."""
        whole, ranks = 4 * self.model.weights, self.resources.devices
        # Unless the model is sharded, each rank converts its own copy there, before it moves that to its device.
        loading = 0 if self.is_placed_late or self.has_lora else ranks * whole
        offloaded = self.resources.activation_offloading * ranks * self._block_inputs(self.model)
        return max(self._writing(), loading, offloaded)

    def weights(self) -> float:
        # Quantised weights have a byte of scale for each 64, which FSDP leaves whole.
        whole = self.model.linear / 64 * self.plan.is_quantised + 4 * (self.plan.adapter or 0)
        return (self._blocks(self.stored) + self.model.rest * self.stored) / self.shards + whole

    def aux_models_in(self) -> float:
        is_float32 = self.plan.syncs_reference or self.plan.top_blocks
        reference = (4 if is_float32 else self.size) * self.model.top(self.plan.top_blocks) * self.copies_model
        aux_models = sum(one.weights for one in self.aux_models) * self.size
        scorers = sum(one.weights for one in self.work.held_as("scorer")) * self.size
        return (reference + aux_models) / self.shards + scorers + 4 * sum(one.weights for one in self.critics)

    def optimiser(self) -> float:
        state = moments(self.plan.optimiser) * self.trained
        if "8bit" in self.plan.optimiser and self.trains_embeddings:
            # Transformers keeps the embeddings' in 32 bits.
            state += 3 * moments(self.plan.optimiser) * self.model.embeddings
        # ZeRO steps a copy of its part of the weights.
        return self._own_part(state + 4 * self.trained * self.is_zero)

    def gradient(self) -> float:
        own = self._own_part(4 * self.trained)
        # ZeRO has its part as it is summed and again in one piece for the step, and the bucket that brings it.
        return 2 * own + 4 * min(self.trained, _ZERO_BUCKET) if self.is_zero else own

    def step(self) -> float:
        kept = sum(self._kept(model) for model in (self.model, *self.critics))
        # glibc's heap is left with gaps about as large as the activations between them, and the gradient goes there.
        gradient = max(self.gradient(), kept * self.has_heap_gaps)
        kept += activations.logits(self.model, self.plan, self.largest, self.hardware, self.resources)
        kept = max(kept, self._buffers())
        # The embeddings' gradient comes whole, before it is added to the one that is there.
        kept += 4 * self.model.embeddings * self.trains_embeddings
        # A quantised layer is at full size while it runs.
        kept += 2 * self.size * self.model.widest * self.model.width * self.plan.is_quantised
        # On a GPU, these take the root of all their moments at once.
        is_unfused = self.plan.optimiser in ("adamw_torch", "rmsprop", "adagrad") and not self.is_cpu
        return gradient + max(kept + self._casts() + self._gathered(), self._own_part(4 * self.trained) * is_unfused)

    def sampling(self) -> float:
        """There is no gradient meanwhile."""
        if (answers := self.work.answers) is None:
            return 0
        model, hardware = self.model, self.hardware
        scoring = max((activations.scoring(one, answers, hardware) for one in self.work.held_as("scorer")), default=0)
        if self.work.uses_vllm(self.resources, hardware.device.type):
            return scoring
        copies = self._casts() + (self._blocks(self.size) + self._gathered()) * self.is_fsdp
        repacked = 4 * (model.linear * (not self.plan.is_quantised) + model.embeddings)
        copies += repacked * (self.is_cpu and repacked <= MOST_REPACKED_BYTES)
        return max(copies + activations.sampling(model, answers, self.resources.ranks, hardware), scoring)

    def _blocks(self, size: int) -> float:
        small = self.model.linear * self.plan.is_quantised
        return small / 2 + (self.model.in_blocks - small) * size

    def _own_part(self, of_trained: float) -> float:
        is_sharded = self.is_zero or (self.is_fsdp and not self.has_lora)
        return of_trained / (self.resources.ranks if is_sharded else 1)

    def _kept(self, model: ModelDims) -> float:
        """The activations, when the forward pass has ended."""
        tokens, block = self.largest.tokens, activations.of_block(model, self.hardware, self.resources)
        if not activations.is_checkpointed(self.hardware, self.resources):
            return tokens * (self.plan.top_blocks or model.blocks) * block
        inputs = 0 if self.resources.activation_offloading else self._block_inputs(model)
        # One block is computed again, and its gradients flow back through it.
        return inputs + tokens * block + activations.reading(model, tokens, self.hardware)

    def _block_inputs(self, model: ModelDims) -> float:
        return self.largest.tokens * (self.plan.top_blocks or model.blocks) * model.width * self.stream

    def _casts(self) -> float:
        """Autocast keeps its copies of the trained weights. FSDP gathers them in that type instead."""
        return 2 * self.trained * (self.hardware.bfloat16 and (self.has_lora or not self.is_fsdp))

    def _gathered(self) -> float:
        """Under FSDP, the embeddings and heads for the whole pass, and the block that runs with the next one."""
        if not self.is_fsdp:
            return 0
        blocks = [self._blocks(self.size) / self.model.blocks, *(self.size * one.block for one in self.aux_models)]
        return self._rests() + 3 * max(blocks)

    def _buffers(self) -> float:
        """FSDP's, for the embeddings and heads: to gather them before a pass, and to sum their gradients after it."""
        gradients = 0 if self.has_lora else (self.size + 4) * (self.model.rest + self.model.block)
        return max(self._rests(), gradients) * self.is_fsdp

    def _rests(self) -> float:
        return self.size * (self.model.rest * (1 + self.copies_model) + sum(one.rest for one in self.aux_models))
