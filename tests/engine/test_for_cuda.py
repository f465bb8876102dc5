"""What can be shown on a CPU of the code that is there for CUDA."""

import numpy as np
import pytest
import torch
from pretend_gpu import use_varlen_kernel, varlen_kernel
from stage_runs import Recorder
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import causal_mask_function
from transformers.utils import enable_tf32

from burnish.engine import attention
from burnish.engine.attention import Kernel, TreeLayout
from burnish.engine.head import HeadOutputs, serve_shared
from burnish.engine.prefix_tree import PrefixTree
from burnish.engine.probe import try_attach_engine
from burnish.engine.varlen import Branches, varlen_fault
from burnish.models.hardware import Hardware
from burnish.models.loading import load_model
from burnish.models.source import ModelSource
from burnish.sampling.decoder import Decoder
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.sampler import BuiltinSampler, tokens_that_fit
from burnish.sampling.token_sampling import ActiveRequest

CPU = torch.device("cpu")
TREE = PrefixTree.of([np.array(ids) for ids in ([1, 2, 3, 4, 5], [1, 2, 6, 7], [1, 2, 6, 8, 9], [3, 3], [1, 2])])


def kernel_of_pytorch_2_11(query, key, value, *bounds, scale, window_size):
    assert query.shape[1] == key.shape[1] == value.shape[1]
    return varlen_kernel(query, key, value, *bounds, scale=scale, window_size=window_size, enable_gqa=False)


@pytest.mark.parametrize("kernel", [varlen_kernel, kernel_of_pytorch_2_11])
def test_branches_as_variable_length_sequences_give_the_trees_attention(kernel):
    states = [torch.randn(1, heads, len(TREE.tokens), 8) for heads in (4, 2, 2)]
    expected = TreeLayout(TREE, CPU).under(causal_mask_function)(Kernel(0.3, 0, None), *states)
    assert torch.allclose(Branches(TREE, CPU, kernel)(*states, 0.3), expected, atol=1e-6)


@pytest.mark.parametrize(("window", "uses_kernel"), [(20, True), (19, False)])
def test_a_window_keeps_the_kernel_until_a_sequence_outgrows_it(monkeypatch, window, uses_kernel):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("mistral", vocab_size=64, num_hidden_layers=1, sliding_window=window, **sizes)
    model, ids = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), torch.arange(3, 23)[None]
    expected, reporter, calls = model(ids).logits, Recorder(), []
    try_attach_engine(model, reporter)
    use_varlen_kernel(
        monkeypatch, lambda *given, **options: calls.append(1) or kernel_of_pytorch_2_11(*given, **options)
    )
    assert torch.allclose(model(ids).logits, expected, atol=0.02)
    assert bool(calls) == uses_kernel
    assert reporter.said("longer than a layer's window of 19 tokens") != uses_kernel


def test_neither_the_blocks_nor_the_plain_pass_use_cudnns_attention(tiny, monkeypatch):
    allowed = []

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return scaled_dot_product_attention(*arguments, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    torch.backends.cuda.enable_cudnn_sdp(True)
    Kernel(None, 0, None)(*torch.randn(3, 1, 2, 5, 8), None)
    load_model(ModelSource(str(tiny)), "language", torch.float32, CPU)(torch.tensor([[5, 6]]))
    assert allowed == [False] * 3


def test_tf32_does_not_make_the_probe_blame_the_model(tiny, request):
    def as_tf32_would(_module, _inputs, output):
        is_coarse = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return output * (1 + 2**-10 * torch.randn_like(output)) if is_coarse else output

    model, reporter = AutoModelForCausalLM.from_pretrained(tiny, use_kernels=False), Recorder()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(as_tf32_would)
    request.addfinalizer(lambda: enable_tf32(False))
    enable_tf32(True)
    assert try_attach_engine(model, reporter) is not None
    assert reporter.notes == []
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_the_samplers_cache_follows_the_model_and_the_free_memory():
    def llama_8b(key_heads):
        sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
        with torch.device("meta"):
            config = AutoConfig.for_model("llama", num_key_value_heads=key_heads, **sizes)
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    assert Hardware.planned().cached_tokens is None
    grouped, ungrouped = llama_8b(8), llama_8b(32)
    assert tokens_that_fit(grouped, 120 * 2**30) > 2**16
    assert 2**30 < tokens_that_fit(ungrouped, 8 * 2**30) * 32 * 4096 * (4 + 2) <= 4 * 2**30


def test_a_decoding_step_does_not_convert_the_cached_keys(tiny):
    converted = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation in (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype) and arguments[0].dim() == 4:
                converted.append(arguments[0].shape)
            return operation(*arguments, **options or {})

    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16, use_kernels=False)
    decoder = Decoder(try_attach_engine(model, Recorder()), Generation(temperature=0), [], rows=2, trunk=0)
    steps = decoder.steps([ActiveRequest(SampleRequest(list(range(first, first + 40)), [0]), 2) for first in (3, 4)])
    with torch.no_grad():
        next(steps)
        with Watching():
            next(steps)
    # Keys are [rows, heads, tokens, width].
    assert converted
    assert max(shape[2] for shape in converted) < 40


def test_a_device_without_the_kernel_gets_the_blocks_and_a_remark():
    layout, states = TreeLayout(TREE, CPU), [torch.randn(1, 2, len(TREE.tokens), 8).bfloat16() for _ in range(3)]
    expected = layout.under(causal_mask_function)(Kernel(None, 0, None), *states)
    layout.branches = Branches(TREE, CPU)
    assert torch.equal(layout.under(causal_mask_function)(Kernel(None, 0, None), *states), expected)
    assert "attention kernel is not used, since it fails here" in layout.remarks.pop()


@pytest.mark.parametrize(("completions", "uses_kernel"), [(8, True), (128, False)])
def test_the_kernel_is_not_given_a_copy_of_a_long_prompt_for_each_of_many_completions(
    monkeypatch, completions, uses_kernel
):
    monkeypatch.setattr(attention, "varlen_fault", lambda *_: None)
    tree, calls = PrefixTree.of([np.array([*range(600), last]) for last in range(completions)]), []
    layout, states = TreeLayout(tree, CPU), torch.randn(1, 1, len(tree.tokens), 8).bfloat16()
    layout.branches = Branches(tree, CPU, lambda query, *_, **__: calls.append(query) or query)
    layout.under(causal_mask_function)(Kernel(None, 0, None), states, states, states)
    assert bool(calls) == uses_kernel
    assert any("copy a long prompt's keys" in remark for remark in layout.remarks) != uses_kernel


def test_running_out_of_memory_is_not_remembered_as_a_fault_of_the_kernel(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Branches, "__call__", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        varlen_fault(CPU, torch.bfloat16, 6, 3, 24)


def test_the_kernel_can_first_be_tried_inside_a_checkpointed_layer():
    layout, states = TreeLayout(TREE, CPU), torch.randn(1, 2, len(TREE.tokens), 8).bfloat16().requires_grad_()
    attend, layout.branches = layout.under(causal_mask_function), Branches(TREE, CPU)
    varlen_fault.cache_clear()
    checkpoint(attend, Kernel(None, 0, None), states, states, states, use_reentrant=False).sum().backward()
    assert states.grad.any()


def test_under_autocast_decoding_follows_the_plain_pass(tuned):
    model = AutoModelForCausalLM.from_pretrained(tuned, use_kernels=False)
    requests, greedy = (
        [SampleRequest([5, 6, 7, token], [0]) for token in (8, 9)],
        Generation(max_new_tokens=3, temperature=0),
    )
    with torch.autocast("cpu", torch.bfloat16):
        plain = BuiltinSampler(model, None, [2], 1000)(requests, greedy)
        assert BuiltinSampler(model, try_attach_engine(model, Recorder()), [2], 1000)(requests, greedy) == plain


def test_a_pass_has_no_operation_whose_result_the_host_must_wait_for(tiny):
    waits = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            is_by_mask = operation.__name__.startswith("index") and any(
                isinstance(one, list | tuple) and any(getattr(x, "dtype", None) == torch.bool for x in one)
                for one in arguments
            )
            is_read = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags)
            if is_by_mask or (is_read and operation is not torch.ops.aten.index.Tensor):
                waits.append(operation)
            return operation(*arguments, **options or {})

    model = AutoModelForCausalLM.from_pretrained(tiny, use_kernels=False)
    serve_shared(try_attach_engine(model, Recorder()), HeadOutputs(("entropy", "top1")))
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 10, 11]])
    with Watching():
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, fused_lm_head=True).loss.backward()
        assert waits == []
        ids.unique()
        assert len(waits) == 1
