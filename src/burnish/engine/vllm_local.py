"""vLLM in the stage's own process, on the stage's device."""

import gc
import os
from collections.abc import Callable, Sequence
from itertools import count

import torch

from burnish.engine.vllm_base import LOOPBACK, Launch, Order, Reply, VllmFailure, VllmSampler
from burnish.errors import BurnishError


class LocalVllm(VllmSampler):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        # In this very process, where a trainer can reach its weights.
        os.environ |= LOOPBACK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        self._ids = count()
        try:
            from vllm import LLM

            self.llm = LLM(**launch.engine_arguments(), distributed_executor_backend="uni")
        except BurnishError:
            raise
        except Exception as error:
            raise VllmFailure(f"vLLM did not start ({type(error).__name__}: {str(error)[:300]}).") from error

    def serve(self, orders: Sequence[Order], replied: Callable[[int, Reply], None]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, waiting = self.llm.llm_engine, {}
        for index, (prompt, fields) in enumerate(orders):
            waiting[name := str(next(self._ids))] = index
            params = SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            # A trainer's autocast is not meant for vLLM's kernels.
            with torch.autocast(self.launch.hardware.device.type, enabled=False):
                outputs = engine.step()
            for output in (output for output in outputs if output.finished):
                answer = output.outputs[0]
                scored = zip(answer.token_ids, answer.logprobs or (), strict=False)
                if output.prompt_logprobs:
                    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
                reply = Reply(list(answer.token_ids), [choices[token].logprob for token, choices in scored])
                replied(waiting[output.request_id], reply)

    def close(self) -> None:
        """The check of a saved model needs the memory."""
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()
        torch.cuda.empty_cache()
