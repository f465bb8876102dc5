"""Start vLLM for a stage, if its resources call for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import torch

from burnish.data.encoder import Encoder
from burnish.engine.vllm_base import Launch, VllmFailure, VllmSampler
from burnish.engine.vllm_local import LocalVllm
from burnish.engine.vllm_server import VllmServer
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, fit_to_tokenizer, load_config, load_model
from burnish.models.saving import save_model
from burnish.models.source import ModelSource
from burnish.reporting import Reporter
from burnish.settings import Resources
from burnish.storage import try_lock

# vLLM's share of a device's memory. The rest is for a trainer, or for reward models.
SHARE_BESIDE_A_TRAINER, SHARE_ALONE = 0.3, 0.8


@dataclass(frozen=True)
class VllmPlan:
    source: ModelSource
    encoder: Encoder
    hardware: Hardware
    resources: Resources
    devices: Sequence[str]  # those held for a server
    scratch: Path
    reporter: Reporter

    def start(self, longest: int, follow: Callable[[VllmSampler], None] | None = None) -> VllmSampler | None:
        """None means the built-in sampler. `follow` ties a trainer to it, and fails if that cannot be done."""
        if not self.resources.samples_with_vllm(self.hardware.device.type):
            return None
        sampler = None
        try:
            sampler = self._start(longest, is_trained=follow is not None)
            if follow:
                follow(sampler)
        except BaseException as failure:
            if sampler:
                sampler.close()
            if not isinstance(failure, VllmFailure):
                raise
            if self.resources.sampler == "vllm" or self.resources.sampler_devices:
                raise VllmFailure(f"{failure} `resources.sampler: builtin` does without vLLM.") from failure
            self.reporter.note(f"{failure} Using the built-in sampler.")
            return None
        self.reporter.note(f"Sampling with vLLM{', as a server' if self.resources.sampler_devices else ''}.")
        return sampler

    def _start(self, longest: int, is_trained: bool) -> VllmSampler:
        config, resources = load_config(self.source), self.resources
        is_crowded = is_trained and not resources.sampler_devices
        launch = Launch(
            self._with_room_for_new_tokens(config.get_text_config().vocab_size),
            self.hardware,
            self.encoder.stop_ids,
            min(longest, context_length(config) or longest),
            resources.sampler_memory or (SHARE_BESIDE_A_TRAINER if is_crowded else SHARE_ALONE),
        )
        if not resources.sampler_devices:
            return LocalVllm(launch)
        self.scratch.mkdir(parents=True, exist_ok=True)
        return VllmServer(launch, self.devices, resources.sampler_timeout, self.scratch / "vllm.log")

    def _with_room_for_new_tokens(self, vocabulary: int) -> ModelSource:
        if not (self.encoder.added_token_ids and len(self.encoder.tokenizer) > vocabulary):
            return self.source
        folder = self.scratch / "for-vllm"
        # The stage's other ranks want it too.
        with try_lock(folder.with_suffix(".lock"), patience=inf):
            if not folder.exists():
                model = load_model(self.source, "language", self.hardware.dtype, torch.device("cpu"))
                fit_to_tokenizer(model, self.encoder)
                save_model(model, self.encoder, draft := folder.with_suffix(".draft"))
                draft.rename(folder)
        return replace(self.source, location=str(folder), commit=None)
