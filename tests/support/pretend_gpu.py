"""A test double for a GPU: the CPU does the arithmetic, under CUDA's rules on where tensors may meet.

The device is `cpu:1`. PyTorch forgets that index, so a mark on each storage remembers it, and every call of a torch
function is checked against the marks. Backward passes run inside PyTorch's engine, and are not checked.
"""

from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from accelerate import Accelerator
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves, tree_map
from transformers import TrainingArguments

from burnish.engine import attention
from burnish.engine.varlen import Branches
from burnish.models.hardware import Hardware
from burnish.sampling import sampler

GPU, HOST = torch.device("cpu", 1), torch.device("cpu")

# These read only the shape or type of their other tensors, or are meant to cross devices.
_CROSSING = {"copy_", "view_as", "expand_as", "reshape_as", "type_as", "_has_compatible_shallow_copy_type", "__set__"}
# The fused optimiser's step counters are made where the weights are, by a route that the double does not see.
_UNCHECKED = {"backward", "grad", "_fused_adamw_", "_foreach_add_"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class WrongDevice(BaseException):
    """Not an `Exception`, so that no fallback in the code under test can swallow it."""


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_pretend_gpu", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _mark(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_on_pretend_gpu = True


def _destination(name, arguments, options):
    """The device that a call asks for, if it names one."""
    if name == "cpu":
        return HOST
    if options.get("device") is not None:
        return torch.device(options["device"])
    for argument in arguments[1:] if name == "to" else ():
        if isinstance(argument, torch.Tensor):
            return GPU if is_on_gpu(argument) else HOST
        if isinstance(argument, str | torch.device):
            return torch.device(argument)
    return None


def _check(name, arguments, options):
    tensors = _tensors((arguments, options))
    if name in ("numpy", "__array__") and is_on_gpu(arguments[0]):
        raise WrongDevice("NumPy cannot read a tensor on the GPU.")
    if name in _INDEXING:
        # Indices may come from the host, and an assignment copies its value across.
        if not is_on_gpu(arguments[0]) and any(x.dim() and is_on_gpu(x) for x in _tensors(arguments[1])):
            raise WrongDevice("A tensor on the host is indexed by one on the GPU.")
        return
    # A single number on the host goes with anything.
    places = {is_on_gpu(x) for x in tensors if is_on_gpu(x) or (x.dim() and x.numel() and not x.is_meta)}
    if len(places) == 2 and name not in _CROSSING | _UNCHECKED:
        raise WrongDevice(f"{name} got tensors on the GPU and on the host.")


class _CudaRules(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name == "__get__" and is_on_gpu(arguments[0]):
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cpu"):
                return GPU if attribute == "device" else False
        if (destination := _destination(name, arguments, options)) is not None:
            return self._send(function, arguments, options, destination)
        _check(name, arguments, options)
        result = function(*arguments, **options)
        inputs = arguments[:1] if name in _CROSSING | _INDEXING else (arguments, options)
        if any(map(is_on_gpu, _tensors(inputs))):
            _mark(result)
        return result

    def _send(self, function, arguments, options, destination):
        arguments, options = tree_map(
            lambda x: HOST if isinstance(x, torch.device) and x == GPU else x, (arguments, options)
        )
        result = function(*arguments, **options)
        if not isinstance(result, torch.Tensor) or result.is_meta:
            return result
        if is_on_gpu(result) != (destination == GPU):
            # A real transfer makes a copy, and leaves its source where it was.
            if any(result.untyped_storage() is x.untyped_storage() for x in _tensors(arguments)):
                result = result.clone()
            if destination == GPU:
                _mark(result)
        return result


def varlen_kernel(query, key, value, query_bounds, key_bounds, *_, scale, window_size, enable_gqa):
    """What FlashAttention's variable-length kernel computes, one sequence at a time."""
    assert window_size == (-1, 0)
    assert query.dtype == key.dtype == value.dtype
    outputs = []
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        sees = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(scaled_dot_product_attention(q, k, v, sees, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


def use_varlen_kernel(patch, kernel=varlen_kernel):
    """Have the engine attend through `kernel` wherever it would use the real one."""
    build = attention.TreeLayout.__init__

    def with_branches(layout, tree, device, *arguments):
        build(layout, tree, device, *arguments)
        layout.branches = Branches(tree, device, kernel)

    patch.setattr(attention.TreeLayout, "__init__", with_branches)
    patch.setattr(attention, "varlen_fault", lambda *_: None)


@contextmanager
def pretend_gpu():
    """Within this, a stage on the CPU runs as on a GPU: in bfloat16, with checkpointing and the varlen kernel."""
    hardware, set_up_devices = replace(Hardware.planned(), device=GPU), TrainingArguments.device.fget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hardware, "named", lambda *_: hardware)
        patch.setattr(sampler, "free_memory", lambda _: 2**30)
        patch.setattr(Accelerator, "device", GPU)
        patch.setattr(TrainingArguments, "device", property(lambda self: set_up_devices(self) and GPU))
        # A recomputed tensor has no mark, so checkpointing must not compare devices.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: {"is": (x.shape, x.dtype)})
        use_varlen_kernel(patch)
        with _CudaRules():
            yield
