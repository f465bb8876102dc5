"""Decide from the model's behaviour, never from its name, whether the engine may run it."""

import torch
from transformers import PreTrainedModel

from burnish.engine.attention import Unsupported
from burnish.engine.shared import SharedPrefix
from burnish.models.outputs import evaluating, tolerance
from burnish.reporting import Reporter


def accelerate(model: PreTrainedModel, reporter: Reporter) -> SharedPrefix | None:
    """The engine, attached to `model`, if it reproduces the plain pass. Otherwise say why not."""
    try:
        return attach(model)
    except Unsupported as reason:
        reporter.note(f"Using the plain forward pass: the shared-prefix engine cannot run this model, since {reason}.")
        return None


def attach(model: PreTrainedModel) -> SharedPrefix:
    input_ids = _branching_batch(model)
    with evaluating(model):
        expected = _plain_outputs(model, input_ids)
        engine = SharedPrefix(model)
        try:
            _compare(engine, input_ids, expected)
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
    vocabulary = model.get_input_embeddings().weight.shape[0]
    input_ids = torch.randint(vocabulary, (3, 14), generator=torch.Generator().manual_seed(0))
    input_ids[1, :4] = input_ids[0, :4]
    input_ids[2, :9] = input_ids[1, :9]
    return input_ids.to(model.device)


@torch.no_grad()
def _plain_outputs(model: PreTrainedModel, input_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden: list[torch.Tensor] = []
    with model.get_decoder().register_forward_hook(lambda _module, _inputs, output: hidden.append(output[0])):
        logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)).logits
    if len(hidden) != 1:
        raise Unsupported("its head does not call its backbone once")
    return hidden[0], logits


@torch.no_grad()
def _compare(engine: SharedPrefix, input_ids: torch.Tensor, expected: tuple[torch.Tensor, torch.Tensor]) -> None:
    hidden, logits = expected
    tree = engine.run_batch(input_ids)
    pairs = [(tree.hidden[tree.nodes], hidden)]
    if logits.dim() == 3:
        pairs.append((engine.logits(tree.hidden)[tree.nodes], logits))
    else:
        engine.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
    exact = engine.model.dtype == torch.float32 and not torch.is_autocast_enabled(input_ids.device.type)
    for ours, plain in pairs:
        error = float((ours.float() - plain.float()).abs().max() / plain.float().abs().max())
        if not error <= tolerance(exact):
            raise Unsupported(f"its outputs differ from the plain pass by {error:.1e}")


@torch.enable_grad()
def _check_isolation(engine: SharedPrefix, input_ids: torch.Tensor) -> None:
    """No gradient may reach a token from another branch. This holds exactly, so it works in any precision."""
    embedded: list[torch.Tensor] = []

    def watch(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with engine.model.get_input_embeddings().register_forward_hook(watch):
        tree = engine.run_batch(input_ids)
    last_branch = tree.nodes[tree.nodes[:, -1].argmax()]
    (gradient,) = torch.autograd.grad(tree.hidden[last_branch][:, 0].sum(), embedded[0])
    if gradient[0].index_fill(0, last_branch, 0).any():
        raise Unsupported("tokens reach each other outside attention (a convolution or a recurrence)")
