"""vLLM in the stage's own process, on the stage's device."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.sampling.vllm.base import LOOPBACK, VllmArgs, VllmFailure, VllmOutput, VllmRequest, VllmSampler
from burnish.system.environment import environment_defaults


class ColocatedVllm(VllmSampler):
    """vLLM as a library in this process.

    If torch's default process group is open, as under FSDP, all of its ranks must start vLLM together. vLLM then takes
    that group as its world, in which each rank is a separate replica.
    """

    def __init__(self, launch: VllmArgs) -> None:
        super().__init__(launch)
        # Keep vLLM's engine in this process, where a trainer can reach its weights.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._ids = count()
        self._is_asleep = False
        self._borrows_world = torch.distributed.is_initialized()
        try:
            with environment_defaults(self._loopback()):
                self.llm = self._start()
        except BurnishError:
            raise
        except Exception as error:
            raise VllmFailure(f"vLLM did not start ({type(error).__name__}: {str(error)[:300]}).") from error

    def _loopback(self) -> dict[str, str]:
        """Return the variables that keep vLLM on loopback, without those that would cut the ranks off."""
        chosen = dict(LOOPBACK)
        if self.launch.has_other_ranks:
            # NCCL reads this once per process, so the value meant for vLLM would apply to the ranks too.
            del chosen["NCCL_SOCKET_IFNAME"]
            if self._borrows_world:
                # vLLM's world then reaches every rank, which may be on another node.
                del chosen["GLOO_SOCKET_IFNAME"]
        return chosen

    def _start(self) -> Any:
        import vllm

        arguments = self.launch.engine_arguments()
        # From vLLM 0.34 on, a cache that can grow limits torch's allocator in the whole process, also while it sleeps.
        if hasattr(vllm.EngineArgs, "enable_extensible_kv_cache"):
            arguments["enable_extensible_kv_cache"] = False
        return vllm.LLM(**arguments, distributed_executor_backend="uni")

    def serve(self, orders: Sequence[VllmRequest], replied: Callable[[int, VllmOutput], None]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        index_of = {}
        for index, (prompt, fields) in enumerate(orders):
            name = str(next(self._ids))
            index_of[name] = index
            if "structured_outputs" in fields:
                from vllm.sampling_params import StructuredOutputsParams

                fields = fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])}
            params = SamplingParams(**fields, detokenize="stop" in fields, output_kind=RequestOutputKind.FINAL_ONLY)
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            # A trainer's autocast is not meant for vLLM's kernels.
            with torch.autocast(self.launch.hardware.device.type, enabled=False):
                outputs = engine.step()
            for output in outputs:
                if output.finished:
                    replied(index_of[output.request_id], _reply(output))

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Replace all of the weights, and wake vLLM if it sleeps."""
        if self._is_asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        method = "take_weights" if self.launch.hardware.device.type == "cpu" else "reload_weights"
        self.llm.collective_rpc(method, kwargs={"weights_iterator": weights})
        if self._is_asleep:
            # The cache comes last, so that the weights in transit can use its room.
            torch.cuda.empty_cache()
            self.llm.wake_up()
            self._is_asleep = False
        self.llm.reset_prefix_cache()

    def sleep(self) -> None:
        """Free the weights and the cache until the next `load_weights`, if vLLM was started to sleep."""
        if self.launch.sleeps and not self._is_asleep:
            # Level 1 would copy the weights to the host, and they are out of date after the next step anyway.
            self.llm.sleep(level=2)
            self._is_asleep = True

    def close(self) -> None:
        """Stop vLLM and free its memory, which the next model needs."""
        with _sparing_default_group() if self._borrows_world else nullcontext():
            self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def _sparing_default_group() -> Iterator[None]:
    """Let only subgroups be destroyed. vLLM's shutdown ends the default group too, which FSDP still needs to save."""
    destroy = torch.distributed.destroy_process_group

    def destroy_subgroup(group: Any = None) -> None:
        if group is not None:
            destroy(group)

    torch.distributed.destroy_process_group = destroy_subgroup
    try:
        yield
    finally:
        torch.distributed.destroy_process_group = destroy


def _reply(output: Any) -> VllmOutput:
    if output.prompt_logprobs:
        choices = [
            {token: entry.logprob for token, entry in position.items()} for position in output.prompt_logprobs[1:]
        ]
        return VllmOutput.of_prompt(output.prompt_token_ids, choices)
    completion = output.outputs[0]
    scored = zip(completion.token_ids, completion.logprobs or (), strict=False)
    return VllmOutput(list(completion.token_ids), [position[token].logprob for token, position in scored])
