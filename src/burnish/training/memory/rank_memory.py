"""Estimate the bytes that one rank of a training stage holds on its device, term by term."""

from burnish.core.settings import Resources
from burnish.models.hardware import Hardware
from burnish.models.weight_files import SHARD_BYTES
from burnish.sampling.packed_weights import MOST_REPACKED_BYTES
from burnish.training.job import keeps_freed_memory
from burnish.training.memory import activations
from burnish.training.memory.model_dims import ModelDims
from burnish.training.memory.workload import TrainingWorkload, Workload

_ZERO_BUCKET = 2**26  # the most numbers in DeepSpeed's bucket
# How many numbers an optimiser keeps for each weight, by the start of its name.
_MOMENTS = {"sgd": 0, "adafactor": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}


def trained_weights(model: ModelDims, training: TrainingWorkload) -> int:
    """Return how many of the model's weights are trained: an adapter's, its top blocks' or all."""
    return model.top(training.top_blocks) if training.adapter is None else training.adapter


def moments(optimiser: str) -> float:
    """Return the bytes of optimiser state for each weight. An unknown optimiser is taken to be Adam."""
    name = optimiser.removeprefix("paged_")
    count = next((count for prefix, count in _MOMENTS.items() if name.startswith(prefix)), 2)
    if "8bit" in optimiser:
        return count
    if "4bit" in optimiser:
        return count * 0.5
    return count * 4


class RankMemory:
    """The terms of one rank's memory while it trains. Every method returns bytes."""

    def __init__(self, work: Workload, plan: TrainingWorkload, hardware: Hardware, resources: Resources) -> None:
        self.work = work
        self.model = work.model
        self.plan = plan
        self.hardware = hardware
        self.resources = resources
        self.is_cpu = hardware.device.type == "cpu"
        self.has_lora = plan.adapter is not None
        self.is_fsdp = resources.strategy == "fsdp"
        self.is_zero = resources.strategy == "deepspeed"
        self.has_heap_gaps = self.is_cpu and keeps_freed_memory(resources, plan.is_quantised)
        self.is_placed_late = self.is_fsdp or plan.is_quantised
        self.copies_model = plan.has_reference and not self.has_lora
        self.shards = resources.ranks if self.is_fsdp else 1
        self.size = hardware.dtype.itemsize  # bytes of a number that is computed
        self.stored = self.size if self.has_lora else 4  # bytes of a weight between passes
        self.stream = self.size if self.is_fsdp else self.stored  # bytes of a number in the residual stream
        self.critics = work.held_as("critic")
        self.aux_models = work.held_as("companion")
        self.trained = trained_weights(work.model, plan) + sum(critic.top(plan.top_blocks) for critic in self.critics)
        self.trains_embeddings = not self.has_lora and plan.top_blocks is None
        self.largest = activations.largest_pass(plan, hardware, resources)

    def training(self) -> float:
        """Return the peak during training."""
        return self.between_steps() + max(self.step(), self.sampling())

    def between_steps(self) -> float:
        """Return what the rank holds all the time: the models and the optimiser's state."""
        averages = self._own_shard(2 * 4 * self.trained) if self.plan.is_averaged else 0
        return self.weights() + self.aux_models_in() + self.optimiser() + averages + self.plan.head_bytes

    def saving(self) -> float:
        """Return the main process's peak while it saves. The saving happens in RAM, so it counts only on a CPU."""
        return self.between_steps() + (self._writing() if self.is_cpu else 0)

    def _writing(self) -> float:
        """Count two float32 copies of the embeddings and a block, and either a shard or the check's third copy."""
        copy = 4 * (self.model.rest + self.model.block)
        return 2 * copy + max(min(self.work.saved_bytes(), SHARD_BYTES), copy)

    def on_host(self) -> float:
        """Return the RAM that the main process's machine needs, if it trains on another device."""
        whole = 4 * self.model.weights
        ranks = self.resources.devices
        # Unless the model is sharded, each rank converts its own copy there, before it moves that to its device.
        loading = 0 if self.is_placed_late or self.has_lora else ranks * whole
        offloaded = ranks * self._block_inputs(self.model) if self.resources.activation_offloading else 0
        return max(self._writing(), loading, offloaded)

    def weights(self) -> float:
        """Return the model's weights, with its adapter."""
        # Quantised weights have a byte of scale for each 64. FSDP shards neither those nor an adapter.
        scales = self.model.linear / 64 if self.plan.is_quantised else 0
        unsharded = scales + 4 * (self.plan.adapter or 0)
        return (self._blocks(self.stored) + self.model.rest * self.stored) / self.shards + unsharded

    def aux_models_in(self) -> float:
        """Return the weights of the other models: the reference, teachers, reward models and critics."""
        reference = 0
        if self.copies_model:
            is_float32 = self.plan.syncs_reference or self.plan.top_blocks
            reference = (4 if is_float32 else self.size) * self.model.top(self.plan.top_blocks)
        aux_models = self.size * sum(model.weights for model in self.aux_models)
        scorers = self.size * sum(model.weights for model in self.work.held_as("scorer"))
        critics = 4 * sum(model.weights for model in self.critics)
        return (reference + aux_models) / self.shards + scorers + critics

    def optimiser(self) -> float:
        """Return the optimiser's state."""
        state = moments(self.plan.optimiser) * self.trained
        if "8bit" in self.plan.optimiser and self.trains_embeddings:
            # Transformers keeps the embeddings' state in 32 bits.
            state += 3 * moments(self.plan.optimiser) * self.model.embeddings
        if self.is_zero:
            # ZeRO steps a copy of its shard of the weights.
            state += 4 * self.trained
        return self._own_shard(state)

    def gradient(self) -> float:
        """Return the gradient."""
        shard = self._own_shard(4 * self.trained)
        # ZeRO holds its shard twice, as it is summed and in one piece for the step, and the bucket that brings it.
        return 2 * shard + 4 * min(self.trained, _ZERO_BUCKET) if self.is_zero else shard

    def step(self) -> float:
        """Return what an optimiser step adds at its peak: the gradient, and the activations or the update's arrays."""
        kept = sum(self._kept(model) for model in (self.model, *self.critics))
        # glibc's heap is left with gaps about as large as the activations between them, and the gradient goes there.
        gradient = max(self.gradient(), kept) if self.has_heap_gaps else self.gradient()
        kept += activations.logits(self.model, self.plan, self.largest, self.hardware, self.resources)
        kept = max(kept, self._buffers())
        if self.trains_embeddings:
            # The embeddings' gradient is computed whole, before it is added to the one that is there.
            kept += 4 * self.model.embeddings
        if self.plan.is_quantised:
            # A quantised layer is at full size while it runs.
            kept += 2 * self.size * self.model.widest * self.model.width
        # On a GPU, these optimisers take the square root of all their moments at once.
        is_unfused = self.plan.optimiser in ("adamw_torch", "rmsprop", "adagrad") and not self.is_cpu
        update = self._own_shard(4 * self.trained) if is_unfused else 0
        return gradient + max(kept + self._casts() + self._gathered(), update)

    def sampling(self) -> float:
        """Return what generating and scoring rollouts adds at its peak. There is no gradient meanwhile."""
        rollouts = self.work.answers
        if rollouts is None:
            return 0
        model, hardware = self.model, self.hardware
        scorers = self.work.held_as("scorer")
        scoring = max((activations.scoring(scorer, rollouts, hardware) for scorer in scorers), default=0)
        if self.work.uses_vllm(self.resources, hardware.device.type):
            return scoring
        copies = self._casts()
        if self.is_fsdp:
            copies += self._blocks(self.size) + self._gathered()
        repacked = 4 * (model.embeddings if self.plan.is_quantised else model.linear + model.embeddings)
        if self.is_cpu and repacked <= MOST_REPACKED_BYTES:
            copies += repacked
        return max(copies + activations.sampling(model, rollouts, self.resources.ranks, hardware), scoring)

    def _blocks(self, size: int) -> float:
        """Return the blocks' weights, at `size` bytes each or at 4 bits where they are quantised."""
        quantised = self.model.linear if self.plan.is_quantised else 0
        return quantised / 2 + (self.model.in_blocks - quantised) * size

    def _own_shard(self, of_trained: float) -> float:
        """Return this rank's share of something that is held for each trained weight."""
        is_sharded = self.is_zero or (self.is_fsdp and not self.has_lora)
        return of_trained / (self.resources.ranks if is_sharded else 1)

    def _kept(self, model: ModelDims) -> float:
        """Return the activations that are held when the forward pass has ended."""
        tokens = self.largest.tokens
        block = activations.of_block(model, self.hardware, self.resources)
        if not activations.is_checkpointed(self.hardware, self.resources):
            return tokens * (self.plan.top_blocks or model.blocks) * block
        inputs = 0 if self.resources.activation_offloading else self._block_inputs(model)
        # One block is computed again, and its gradients flow back through it.
        return inputs + tokens * block + activations.reading(model, tokens, self.hardware)

    def _block_inputs(self, model: ModelDims) -> float:
        return self.largest.tokens * (self.plan.top_blocks or model.blocks) * model.width * self.stream

    def _casts(self) -> float:
        """Return autocast's bfloat16 copies of the trained weights. FSDP gathers them in that type instead."""
        has_copies = self.hardware.bfloat16 and (self.has_lora or not self.is_fsdp)
        return 2 * self.trained if has_copies else 0

    def _gathered(self) -> float:
        """Return what FSDP has gathered: the embeddings and heads, and the running block with the next one."""
        if not self.is_fsdp:
            return 0
        blocks = [self._blocks(self.size) / self.model.blocks, *(self.size * model.block for model in self.aux_models)]
        return self._rests() + 3 * max(blocks)

    def _buffers(self) -> float:
        """Return FSDP's buffers for gathering the embeddings and heads, or for summing their gradients."""
        if not self.is_fsdp:
            return 0
        gradients = 0 if self.has_lora else (self.size + 4) * (self.model.rest + self.model.block)
        return max(self._rests(), gradients)

    def _rests(self) -> float:
        """Return the embeddings and heads of all the sharded models."""
        copies = 2 if self.copies_model else 1
        return self.size * (self.model.rest * copies + sum(model.rest for model in self.aux_models))
