"""A stand-in for vLLM's Python API, on Transformers. `make test-vllm` has the same paths on the real one."""

import operator
import os
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
import worlds
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.evaluation import evaluator
from burnish.sampling.vllm import start
from burnish.sampling.vllm.base import VllmFailure
from burnish.sampling.vllm.colocated import ColocatedVllm


def install(set_item):
    """Put the stand-in into `sys.modules` with `set_item`, and return the list of the engines that get started."""
    # TRL decides at its import whether there is a vLLM, and would then want all of it.
    import trl.generation.vllm_generation  # noqa: F401

    started = []
    vllm, params = ModuleType("vllm"), ModuleType("vllm.sampling_params")
    vllm.__spec__, vllm.EngineArgs = ModuleSpec("vllm", None), object
    vllm.LLM = lambda **arguments: Engine(started, arguments)
    params.SamplingParams, params.RequestOutputKind = dict, SimpleNamespace(FINAL_ONLY=None)
    set_item(sys.modules, "vllm", vllm)
    set_item(sys.modules, "vllm.sampling_params", params)
    return started


def gaps_in_grpo(world, settings, folder, options, failing_rank=None):
    """Run one rank of GRPO on the stand-in, and return the gap at each step or vLLM's failure."""
    install(operator.setitem)
    if world.rank == failing_rank:
        Engine.collective_rpc = None
    try:
        return worlds.run_stage(world, "grpo", settings, folder, options).curve("sampler_gap")
    except VllmFailure as failure:
        return str(failure)


def with_servers(world, kind, settings, folder, options):
    """Run one rank of a stage that may load no model itself. Return it with the devices of each server it started."""
    install(operator.setitem)
    os.environ["CUDA_VISIBLE_DEVICES"], servers, context = f"GPU-{world.rank}", [], worlds.context

    def server(launch, devices, *_):
        assert launch.tensor_parallel == len(devices)
        servers.append(devices)
        return ColocatedVllm(launch)

    start.VllmServer, evaluator.load_model = server, None
    if world.size == 1:
        worlds.context = lambda *given, **named: replace(context(*given, **named), extra_devices=["GPU-held"])
    return worlds.run_stage(world, kind, settings, folder, options), servers


class Engine:
    def __init__(self, started, arguments):
        started.append(self)
        self.arguments, self.environment = arguments, dict(os.environ)
        self.model = AutoModelForCausalLM.from_pretrained(arguments["model"], dtype=arguments["dtype"])
        self.tokenizer = AutoTokenizer.from_pretrained(arguments["model"])
        self.llm_engine = self.engine_core = self
        self.waiting, self.asleep = [], set()

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        for weight in self.model.parameters() if level == 2 else ():
            weight.data.fill_(torch.nan)

    def wake_up(self, tags=("weights", "kv_cache")):
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs):
        assert "weights" not in self.asleep
        own = self.model.state_dict()
        for name, weight in kwargs["weights_iterator"]:
            own[name].copy_(weight)

    def reset_prefix_cache(self):
        pass

    def shutdown(self):
        self.model = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def add_request(self, name, prompt, params):
        assert not self.asleep
        assert len(prompt["prompt_token_ids"]) < self.arguments["max_model_len"]
        self.waiting.append((name, prompt["prompt_token_ids"], params))

    def has_unfinished_requests(self):
        return bool(self.waiting)

    @torch.no_grad()
    def step(self):
        name, prompt, params = self.waiting.pop()
        output = SimpleNamespace(finished=True, request_id=name, prompt_token_ids=prompt, prompt_logprobs=None)
        if "prompt_logprobs" in params:
            rows = zip(self._log_probs(prompt), prompt[1:], strict=False)
            output.prompt_logprobs = [None, *(_known(row, token, int(row.argmax())) for row, token in rows)]
        else:
            output.outputs = [self._completion(prompt, params)]
        return [output]

    def _completion(self, prompt, params):
        tokens, known, random = [], [], torch.Generator().manual_seed(params["seed"])
        while len(tokens) < params["max_tokens"] and not self._has_stopped(tokens, params):
            row = self._log_probs(prompt + tokens)[-1]
            token = torch.multinomial(row.exp(), 1, generator=random) if params["temperature"] else row.argmax()
            tokens.append(int(token))
            known.append(_known(row, int(token)))
        return SimpleNamespace(token_ids=tokens, logprobs=known)

    def _has_stopped(self, tokens, params):
        text = self.tokenizer.decode(tokens)
        return set(tokens) & set(params["stop_token_ids"]) or any(stop in text for stop in params.get("stop", ()))

    def _log_probs(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].float().log_softmax(dim=1)


def _known(row, *tokens):
    return {token: SimpleNamespace(logprob=float(row[token])) for token in tokens}
