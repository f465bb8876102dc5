"""Attach the engine to a model, after testing that it gives the same outputs as the model's plain forward pass.

The decision rests on the model's behaviour, never on its name.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

from burnish.core.reporter import Reporter
from burnish.engine.attention import TreeLayout, Unsupported
from burnish.engine.fused import fused_forward
from burnish.engine.image_probe import batch_with_image, plain_hidden_states
from burnish.engine.prefix_tree import PrefixTree
from burnish.engine.shared_prefix import SharedPrefix, wrap_forward
from burnish.engine.tail import Call, tail_of
from burnish.models.outputs import evaluating, tolerance
from burnish.models.placement import backbone_of
from burnish.models.precision import in_float32
from burnish.models.vision import image_inputs_of

Outputs = tuple[torch.Tensor, torch.Tensor]  # the backbone's last hidden states, and the head's logits


def try_attach_engine(model: PreTrainedModel, reporter: Reporter) -> SharedPrefix | None:
    """Attach the engine to `model` and return it. If it cannot run the model, report why and return None."""
    try:
        engine = attach(model)
    except Unsupported as reason:
        reporter.note(f"Using the plain forward pass: the shared-prefix engine cannot run this model, since {reason}.")
        return None
    engine.note = reporter.note
    for remark in engine.remarks:
        reporter.note(remark)
    return engine


def attach(model: PreTrainedModel) -> SharedPrefix:
    """Attach the engine to `model` and return it, or raise `Unsupported` and leave the model as it was."""
    input_ids = _branching_batch(model)
    with evaluating(model):
        with in_float32(model):
            expected = _plain_outputs(model, input_ids)
            if images := image_inputs_of(model):
                with_image = batch_with_image(images, input_ids[0])
                expected_with_image = plain_hidden_states(images, with_image)
        engine = SharedPrefix(model)
        try:
            with in_float32(model), torch.no_grad():
                _compare(engine, input_ids, expected)
                if images:
                    _require_close(engine, engine.run_batch(with_image).hidden[None], expected_with_image)
                _add_shortcuts(engine, input_ids, expected)
            _check_isolation(engine, input_ids)
        except (Unsupported, torch.OutOfMemoryError):
            engine.close()
            raise
        except (RuntimeError, TypeError, AttributeError, ValueError, LookupError) as error:
            # The plain pass has just run, so it is the flat layout that the model cannot take.
            engine.close()
            raise Unsupported(f"it fails on a flat batch ({type(error).__name__}: {error})") from error
    engine.distinct_tokens = 0
    return engine


def _branching_batch(model: PreTrainedModel) -> torch.Tensor:
    """Return three random rows that share prefixes of different lengths."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    input_ids = torch.randint(vocabulary, (3, 14), generator=torch.Generator().manual_seed(0))
    # A multimodal model would look for an image in place of these.
    for name, token in vars(model.config).items():
        if isinstance(token, int) and name.startswith(("image_token", "video_token", "audio_token")):
            input_ids[input_ids == token] = 0
    input_ids[1, :4] = input_ids[0, :4]
    input_ids[2, :9] = input_ids[1, :9]
    return input_ids.to(model.device)


@torch.no_grad()
def _plain_outputs(model: PreTrainedModel, input_ids: torch.Tensor) -> Outputs:
    hidden: list[torch.Tensor] = []
    with backbone_of(model).register_forward_hook(lambda _module, _inputs, output: hidden.append(output[0])):
        logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)).logits
    if len(hidden) != 1:
        raise Unsupported("its head does not call its backbone once")
    return hidden[0], logits


@torch.no_grad()
def _compare(engine: SharedPrefix, input_ids: torch.Tensor, expected: Outputs, every: int = 1) -> None:
    """Raise `Unsupported` unless the engine gives the `expected` outputs at each `every`-th column."""
    hidden, logits = expected
    read = np.zeros(input_ids.shape, dtype=bool)
    read[:, ::every] = True
    tree = engine.run_batch(input_ids, read=read)
    pairs = [(tree.hidden[tree.nodes[:, ::every]], hidden[:, ::every])]
    if logits.dim() == 3:
        pairs.append((engine.logits(tree.hidden)[tree.nodes[:, ::every]], logits[:, ::every]))
    else:
        scores = engine.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)).logits
        # A score may be near 0. Appending a 1 keeps its relative error from blowing up.
        pairs.append((pad(scores, (0, 1), value=1), pad(logits, (0, 1), value=1)))
    for on_engine, plain in pairs:
        _require_close(engine, on_engine, plain)


def _require_close(engine: SharedPrefix, on_engine: torch.Tensor, plain: torch.Tensor) -> None:
    exact = engine.model.dtype == torch.float32 and not torch.is_autocast_enabled(plain.device.type)
    error = float((on_engine.float() - plain.float()).abs().max() / plain.float().abs().max())
    if not error <= tolerance(exact):
        raise Unsupported(f"its outputs differ from the plain pass by {error:.1e}")


@torch.no_grad()
def _add_shortcuts(engine: SharedPrefix, input_ids: torch.Tensor, expected: Outputs) -> None:
    """Fuse norms and MLPs, and skip unread tokens in the last layer. Undo both if the outputs change."""
    calls, attentions = _calls(engine, input_ids)
    shortcuts = engine.undo.enter_context(ExitStack())
    token_wise = {call.module: call.arguments for call in calls if call.is_token_wise}
    for module, arguments in token_wise.items():
        if forward := fused_forward(module, arguments):
            wrap_forward(module, forward, shortcuts)
    engine.trim(tail_of(calls, attentions), shortcuts)
    engine.reads_last_token = expected[1].dim() == 2
    try:
        _compare(engine, input_ids, expected, every=3)
    except Unsupported as reason:
        shortcuts.close()
        engine.remark(f"The model keeps its own norms and MLPs and its whole last layer, since otherwise {reason}.")


def _calls(engine: SharedPrefix, input_ids: torch.Tensor) -> tuple[list[Call], int]:
    """Run the backbone once, and return its modules' calls and the number of times that it attended."""
    tree = PrefixTree.of(list(input_ids.cpu().numpy()))
    calls: list[Call] = []
    attentions = 0
    attentions_before: dict[torch.nn.Module, int] = {}

    def count_attention(*_: object) -> None:
        nonlocal attentions
        attentions += 1

    def record_start(module: torch.nn.Module, _arguments: object) -> None:
        attentions_before[module] = attentions

    def record_call(module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        tensors = [*arguments, output]
        is_flat = all(torch.is_tensor(x) and x.dim() == 3 and x.shape[:2] == (1, len(tree.tokens)) for x in tensors)
        is_token_wise = is_flat and len(arguments) == 1 and not options
        calls.append(Call(module, arguments, attentions_before[module], is_token_wise))

    with ExitStack() as hooks:
        for module in list(backbone_of(engine.model).modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(record_start))
            hooks.enter_context(module.register_forward_hook(record_call, with_kwargs=True))
        for layer in engine.recurrent_layers:  # these mix tokens too
            hooks.enter_context(layer.register_forward_hook(count_attention))
        layout = TreeLayout(tree, input_ids.device, count_attention)
        engine.run(tree.tokens, tree.positions, layout, recurrence=engine.recurrence_of(tree))
    return calls, attentions


@torch.enable_grad()
def _check_isolation(engine: SharedPrefix, input_ids: torch.Tensor) -> None:
    """Check that no gradient reaches a token from another branch. That holds exactly, so it works in any precision."""
    embedded: list[torch.Tensor] = []

    def watch(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with engine.model.get_input_embeddings().register_forward_hook(watch):
        tree = engine.run_batch(input_ids)
    last_branch = tree.nodes[tree.nodes[:, -1].argmax()]
    (gradient,) = torch.autograd.grad(tree.hidden[last_branch][:, 0].sum(), embedded[0])
    if gradient[0].index_fill(0, last_branch, 0).any():
        raise Unsupported("tokens reach each other outside attention and the recurrent layers that it knows")
