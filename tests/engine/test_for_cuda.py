"""What can be shown on a CPU of the code that is there for CUDA."""

from itertools import pairwise

import numpy as np
import torch
from stage_runs import Recorder
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.masking_utils import causal_mask_function

from burnish.engine.attention import Kernel, TreeLayout
from burnish.engine.generation import Generation, Request
from burnish.engine.head import Head, serve_shared
from burnish.engine.probe import accelerate
from burnish.engine.sampler import BuiltinSampler
from burnish.engine.tree import PrefixTree
from burnish.engine.varlen import Branches, varlen_fault

CPU = torch.device("cpu")
TREE = PrefixTree.of([np.array(ids) for ids in ([1, 2, 3, 4, 5], [1, 2, 6, 7], [1, 2, 6, 8, 9], [3, 3], [1, 2])])


def one_sequence_at_a_time(query, key, value, query_bounds, key_bounds, *_, scale, window_size, enable_gqa):
    """What FlashAttention's variable-length kernel computes."""
    assert window_size == (-1, 0)
    outputs = []
    for queries, keys in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        sees = causal_lower_right(q.shape[1], k.shape[1])._materialize(CPU)
        outputs.append(scaled_dot_product_attention(q, k, v, sees, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


def test_branches_as_variable_length_sequences_give_the_trees_attention():
    states = [torch.randn(1, heads, len(TREE.tokens), 8) for heads in (4, 2, 2)]
    expected = TreeLayout(TREE, CPU).under(causal_mask_function)(Kernel(0.3, 0, None), *states)
    assert torch.allclose(Branches(TREE, CPU, one_sequence_at_a_time)(*states, 0.3), expected, atol=1e-6)


def test_a_device_without_the_kernel_gets_the_blocks_and_a_remark():
    layout, states = TreeLayout(TREE, CPU), [torch.randn(1, 2, len(TREE.tokens), 8).bfloat16() for _ in range(3)]
    expected = layout.under(causal_mask_function)(Kernel(None, 0, None), *states)
    layout.branches = Branches(TREE, CPU)
    assert torch.equal(layout.under(causal_mask_function)(Kernel(None, 0, None), *states), expected)
    assert "attention kernel is not used, since it fails here" in layout.remarks.pop()


def test_the_kernel_can_first_be_tried_inside_a_checkpointed_layer():
    layout, states = TreeLayout(TREE, CPU), torch.randn(1, 2, len(TREE.tokens), 8).bfloat16().requires_grad_()
    attend, layout.branches = layout.under(causal_mask_function), Branches(TREE, CPU)
    varlen_fault.cache_clear()
    checkpoint(attend, Kernel(None, 0, None), states, states, states, use_reentrant=False).sum().backward()
    assert states.grad.any()


def test_under_autocast_decoding_follows_the_plain_pass(tuned):
    model = AutoModelForCausalLM.from_pretrained(tuned, use_kernels=False)
    requests, greedy = [Request([5, 6, 7, token], [0]) for token in (8, 9)], Generation(max_new_tokens=3, temperature=0)
    with torch.autocast("cpu", torch.bfloat16):
        plain = BuiltinSampler(model, None, [2], 1000)(requests, greedy)
        assert BuiltinSampler(model, accelerate(model, Recorder()), [2], 1000)(requests, greedy) == plain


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
    serve_shared(accelerate(model, Recorder()), Head(("entropy", "top1")))
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 10, 11]])
    with Watching():
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, fused_lm_head=True).loss.backward()
        assert waits == []
        ids.unique()
        assert len(waits) == 1
