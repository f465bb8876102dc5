"""A model whose backbone runs on the prefix tree of each batch instead of on the batch."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from burnish.engine.attention import IMPLEMENTATION, Layout, TreeLayout, Unsupported, laid_out
from burnish.engine.tree import PrefixTree, sequence_cells


class TreePass(NamedTuple):
    hidden: torch.Tensor  # [nodes, width]
    nodes: torch.Tensor  # [rows, columns]: each cell's node. Padding gets node 0.
    router_logits: tuple[torch.Tensor, ...] | None  # each [cells, experts], as the plain pass gives them


def wrap_forward(module: torch.nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    """Replace `forward` on this instance alone, until `undo` closes."""
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward


class SharedPrefix:
    """Until `close`, calls of the model give what they gave before, with each distinct prefix computed once.

    Get one from `burnish.engine.probe.accelerate`, which checks that the model allows it.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.distinct_tokens = 0
        backbone = model.get_decoder()
        if backbone is model:
            raise Unsupported("it has no backbone apart from its head")
        self._plain_backbone = backbone.forward
        self._output_class: Any = None
        self._replayed: torch.Tensor | None = None
        self.undo = ExitStack()
        self.undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation(IMPLEMENTATION)
        if backbone.config._attn_implementation != IMPLEMENTATION:
            self.close()
            raise Unsupported("it does not use Transformers' attention interface")
        wrap_forward(backbone, self._backbone, self.undo)

    def close(self) -> None:
        self.undo.close()

    def run(self, tokens: np.ndarray, positions: np.ndarray, layout: Layout, **options: Any) -> Any:
        """The backbone's output for flat tokens."""
        input_ids, position_ids = (torch.from_numpy(x).to(self.model.device)[None] for x in (tokens, positions))
        # Without a mask, Transformers would take the jumps in position for packing.
        attention_mask = torch.ones_like(input_ids)
        with laid_out(layout):
            output = self._plain_backbone(
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                use_cache=False,
                **options,
            )
        self._output_class = type(output)
        self.distinct_tokens += len(tokens)
        return output

    def run_batch(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        output_router_logits: bool = False,
    ) -> TreePass:
        cells = sequence_cells(input_ids, attention_mask, position_ids)
        tokens = input_ids.cpu().numpy().ravel()
        tree = PrefixTree.of([tokens[sequence] for sequence in cells])
        options = {"output_router_logits": True} if output_router_logits else {}
        output = self.run(tree.tokens, tree.positions, TreeLayout(tree, self.model.device), **options)
        node_of_cell = np.zeros(len(tokens), dtype=np.int64)
        node_of_cell[np.concatenate(cells)] = np.concatenate(tree.paths)
        nodes = torch.from_numpy(node_of_cell).to(self.model.device)
        routed = None
        if output_router_logits:
            routed = tuple(layer.flatten(0, -2).index_select(0, nodes) for layer in output.router_logits)
        return TreePass(output.last_hidden_state[0], nodes.view_as(input_ids), routed)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[tokens, width] -> [tokens, vocabulary], by the model's own head, with its scaling and capping."""
        self._replayed = hidden[None]
        try:
            placeholder = torch.zeros((1, len(hidden)), dtype=torch.long, device=hidden.device)
            return type(self.model).forward(self.model, input_ids=placeholder, use_cache=False).logits.squeeze(0)
        finally:
            self._replayed = None

    def _backbone(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        if self._replayed is not None:
            return self._output_class(last_hidden_state=self._replayed)
        if any(options.get(name) is not None for name in ("cache", "past_key_values", "inputs_embeds")):
            raise Unsupported("the engine takes token ids, and no cache")
        tree = self.run_batch(input_ids, attention_mask, position_ids, bool(options.get("output_router_logits")))
        hidden = tree.hidden.index_select(0, tree.nodes.flatten()).unflatten(0, tree.nodes.shape)
        routed = {} if tree.router_logits is None else {"router_logits": tree.router_logits}
        return self._output_class(last_hidden_state=hidden, **routed)
