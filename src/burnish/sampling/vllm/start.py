"""Start vLLM for a stage, if its resources call for it."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path

import torch

from burnish.core.reporter import Reporter
from burnish.core.settings import Resources
from burnish.core.world import World
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import SettingError
from burnish.models.hardware import Hardware, release_unused_models
from burnish.models.loading import context_length, fit_to_tokenizer, load_config, load_model
from burnish.models.saving import save_model
from burnish.models.source import ModelSource
from burnish.sampling.vllm.base import (
    MAX_COMPLETIONS,
    MAX_PASS_TOKENS,
    VllmArgs,
    VllmFailure,
    VllmSampler,
    on_all_ranks,
)
from burnish.sampling.vllm.colocated import ColocatedVllm
from burnish.sampling.vllm.memory import ModelSize, can_split
from burnish.sampling.vllm.server import VllmServer
from burnish.system.storage import digest, try_lock

# vLLM's share of the memory on a CPU, where it competes with the ranks and the trainer. On a GPU it is computed.
SHARE_BESIDE_A_TRAINER = 0.3
SHARE_ALONE = 0.8


def check_heads(source: ModelSource, devices: int, setting: str = "tensor_parallel") -> None:
    """Refuse a split over that many devices if vLLM cannot make it. `setting` is the resource that asks for it."""
    if devices <= 1:
        return
    config = load_config(source).get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    if not heads:
        return
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if not can_split(heads, key_heads, devices):
        possible = [str(size) for size in range(1, heads + 1) if can_split(heads, key_heads, size)]
        raise SettingError(
            ("resources", setting),
            f"is {devices}, and vLLM cannot split the {heads} attention heads and {key_heads} key heads of "
            f"{source.path or source.location} that way. Choose from: {', '.join(possible)}.",
        )


def check_sampler_devices(source: ModelSource, resources: Resources, device_type: str) -> None:
    """Refuse `sampler_devices` if vLLM cannot split the model over them. On a CPU it makes no split."""
    if device_type == "cuda":
        check_heads(source, resources.sampler_devices, "sampler_devices")


@dataclass(frozen=True)
class VllmLauncher:
    """Decide whether a stage uses vLLM, how much memory it gets and where it runs, and start it."""

    source: ModelSource
    encoder: Encoder
    hardware: Hardware
    resources: Resources
    devices: Sequence[str]  # those that the stage holds besides its own
    scratch: Path
    reporter: Reporter
    world: World = field(default_factory=World)
    tensor_parallel: int = 1  # above 1, a server splits the model over this process's device and `devices`

    def start(
        self,
        longest: int,
        follow: Callable[[VllmSampler], None] | None = None,
        answers: int = MAX_COMPLETIONS,
        reserved: int = 0,
    ) -> VllmSampler | None:
        """Start vLLM, or return None if the built-in sampler is to be used.

        It gets room for `answers` sequences of `longest` tokens at once, and leaves `reserved` bytes free. `follow`
        sets up the weight sync with a trainer; if it is given, every rank must make this call.
        """
        if not self.resources.samples_with_vllm(self.hardware.device.type):
            return None
        if self.encoder.images:
            if self.resources.sampler == "vllm" or self.resources.sampler_devices or self.tensor_parallel > 1:
                raise SettingError(("resources", "sampler"), "must be builtin, since burnish gives vLLM no images.")
            self.reporter.note("It uses the built-in sampler, since burnish gives vLLM no images.")
            return None
        check_heads(self.source, self.tensor_parallel)
        check_sampler_devices(self.source, self.resources, self.hardware.device.type)
        world = self.world if follow else World()

        def start_sampler() -> VllmSampler:
            sampler = self._start(self._launch(longest, follow is not None, answers, reserved))
            undo.callback(sampler.close)
            return sampler

        try:
            with ExitStack() as undo:
                sampler = on_all_ranks(world, start_sampler)
                if follow:
                    follow(sampler)
                undo.pop_all()
        except VllmFailure as failure:
            if self.tensor_parallel > 1:
                raise
            if self.resources.sampler == "vllm" or self.resources.sampler_devices:
                raise VllmFailure(f"{failure} `resources.sampler: builtin` does without vLLM.") from failure
            self.reporter.note(f"{failure} Using the built-in sampler.")
            return None
        if self.tensor_parallel > 1:
            self.reporter.note(f"Sampling with vLLM, with the model split over {self.tensor_parallel} devices.")
        else:
            self.reporter.note(f"Sampling with vLLM{', as a server' if self.resources.sampler_devices else ''}.")
        return sampler

    def start_scoring(self, longest: int) -> VllmSampler | None:
        """Start vLLM with room for the logits of whole prompts, which it leaves out when it measures its needs."""
        vocabulary = load_config(self.source).get_text_config().vocab_size
        # Bytes for each logit: one copy in half precision, and two in float32.
        return self.start(longest, reserved=10 * min(longest, MAX_PASS_TOKENS) * vocabulary)

    def _start(self, launch: VllmArgs) -> VllmSampler:
        if self.tensor_parallel == 1 and not self.resources.sampler_devices:
            return ColocatedVllm(launch)
        self.scratch.mkdir(parents=True, exist_ok=True)
        log = self.scratch / ("vllm.log" if self.world.is_main_process else f"vllm-{self.world.rank}.log")
        stage_device = [os.environ.get("CUDA_VISIBLE_DEVICES", "")] if self.tensor_parallel > 1 else []
        devices = [device for device in (*stage_device, *self.devices) if device]
        return VllmServer(launch, devices, self.resources.sampler_timeout, log)

    def _launch(self, longest: int, is_trained: bool, completions: int, reserved: int) -> VllmArgs:
        """Return the arguments to start vLLM with."""
        config = load_config(self.source)
        is_cuda = self.hardware.device.type == "cuda"
        source = self._with_room_for_new_tokens(config.get_text_config().vocab_size)
        longest = min(longest, context_length(config) or longest)
        is_beside_trainer = is_trained and not self.resources.sampler_devices
        # vLLM cannot use the memory that torch still holds for earlier models.
        release_unused_models()
        if self.resources.sampler_memory:
            share = self.resources.sampler_memory
        elif is_cuda:
            share = self._gpu_share(longest, min(completions, MAX_COMPLETIONS), reserved)
        else:
            share = (SHARE_BESIDE_A_TRAINER if is_beside_trainer else SHARE_ALONE) / self.tensor_parallel
        return VllmArgs(
            source,
            self.hardware,
            self.encoder.stop_ids,
            longest,
            share,
            self.tensor_parallel,
            sleeps=is_beside_trainer and is_cuda,
            has_other_ranks=self.world.size > 1,
            encoder=self.encoder,
        )

    def _gpu_share(self, longest: int, completions: int, reserved: int) -> float:
        size = ModelSize.of(self.source, self.hardware.dtype)
        free, total = torch.cuda.mem_get_info()
        if self.resources.sampler_devices:
            # This process cannot see the server's devices. They are taken to be empty, and as large as its own.
            free = total
            split = self.resources.sampler_devices
        else:
            split = self.tensor_parallel
        return size.memory_share(longest, completions, split, free, total, reserved)

    def _with_room_for_new_tokens(self, vocabulary: int) -> ModelSource:
        """Return the model to load: a copy with larger embeddings, if the chat template adds tokens."""
        if not (self.encoder.added_token_ids and len(self.encoder.tokenizer) > vocabulary):
            return self.source
        folder = self.scratch / f"for-vllm-{digest(self.source.location)[:16]}"
        # The stage's other ranks want it too.
        with try_lock(folder.with_suffix(".lock"), patience=inf):
            if not folder.exists():
                model = load_model(self.source, "language", self.hardware.dtype, torch.device("cpu"))
                fit_to_tokenizer(model, self.encoder)
                draft = folder.with_suffix(".draft")
                save_model(model, self.encoder, draft)
                draft.rename(folder)
        return replace(self.source, location=str(folder), commit=None)
