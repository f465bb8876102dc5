"""Read a model's sizes from its config. It is built without weights, and judged by its shapes, never its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from transformers import activations

from burnish.errors import SettingError, under
from burnish.models.loading import ModelHead, context_length, empty_model, load_config
from burnish.models.lora import lora_config
from burnish.models.placement import blocks_of
from burnish.models.source import ModelSource


@dataclass(frozen=True)
class ModelDims:
    """The sizes of a model that decide its memory. They count numbers, not bytes."""

    weights: int
    blocks: int
    in_blocks: int  # the weights of all blocks
    linear: int  # those of them that can be quantised
    embeddings: int  # of one table
    width: int
    vocabulary: int  # of the head: 0 for one that gives a score
    # For one token in one block:
    projected: int  # the inputs and outputs of all projections
    widest: int  # the largest of those
    steps: int  # how many further arrays of that size an unfused activation function keeps
    has_silu: bool
    cached: int  # its keys and values
    context: int | None
    stored: torch.dtype = torch.float32  # of its files, as its config says
    heads: int = 1  # of attention
    key_heads: int = 1

    @property
    def block(self) -> int:
        """The weights of one block."""
        return self.in_blocks // self.blocks

    @property
    def rest(self) -> int:
        """The weights outside the blocks: the embeddings and the head."""
        return self.weights - self.in_blocks

    def top(self, blocks: int | None) -> int:
        """Return the weights of that many blocks, or of the whole model for None."""
        return self.weights if blocks is None else blocks * self.block

    @classmethod
    def of(cls, source: ModelSource, head: ModelHead) -> "ModelDims":
        """Measure the model at `source`, with that head."""
        model = empty_model(source, head)
        config = model.config.get_text_config()
        table = model.get_input_embeddings().weight
        blocks = blocks_of(model) or torch.nn.ModuleList([model])
        # Experts are stacked in one weight, and a token meets only some of them.
        experts = getattr(config, "num_experts_per_tok", None) or 1
        sides = []  # the input and output width of every projection
        for weight in blocks.parameters():
            if weight.dim() > 1:
                copies = experts if weight.dim() > 2 else 1
                sides += [side * copies for side in weight.shape[-2:]]
        heads = getattr(config, "num_attention_heads", 1)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_width = getattr(config, "head_dim", None) or table.shape[1] // heads
        functions = [_traced(module) for module in blocks[0].modules() if _is_activation(module)]
        return cls(
            weights=model.num_parameters(),
            blocks=len(blocks),
            in_blocks=sum(weight.numel() for weight in blocks.parameters()),
            linear=sum(layer.weight.numel() for layer in blocks.modules() if type(layer) is torch.nn.Linear),
            embeddings=table.numel(),
            width=table.shape[1],
            vocabulary=table.shape[0] if head == "language" else 0,
            projected=sum(sides) // len(blocks),
            widest=max(sides),
            steps=max((steps for steps, _ in functions), default=0),
            has_silu=any(is_silu for _, is_silu in functions),
            cached=2 * head_width * key_heads,
            context=context_length(model.config),
            stored=load_config(source).dtype or torch.float32,
            heads=heads,
            key_heads=key_heads,
        )


def _is_activation(module: torch.nn.Module) -> bool:
    is_known = type(module).__module__ in (activations.__name__, torch.nn.SiLU.__module__)
    return is_known and not module.state_dict()


@torch.enable_grad()
def _traced(function: torch.nn.Module) -> tuple[int, bool]:
    """Return how many arrays beyond the first an activation function saves, and whether it is SiLU."""
    kept: set[torch.Tensor] = set()
    x = torch.linspace(-2, 2, 8, requires_grad=True).clone()
    expected = torch.nn.functional.silu(x.detach())
    with torch.autograd.graph.saved_tensors_hooks(kept.add, lambda tensor: tensor):
        y = function(x)
    return max(0, len(kept) - 1), y.shape == x.shape and torch.allclose(y, expected)


def adapter_weights(source: ModelSource, head: ModelHead, options: Mapping[str, Any]) -> int:
    """Return how many weights a LoRA adapter with these options trains."""
    model = empty_model(source, head)
    with under("lora"):
        adapter = lora_config(options, model, ())
        try:
            with torch.device("meta"):
                return get_peft_model(model, adapter).get_nb_trainable_parameters()[0]
        except ValueError as error:
            raise SettingError((), f"does not suit the model: {error}") from error
