"""The shared-prefix engine, which runs a model's backbone on the prefix tree of each batch instead of on its rows."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from burnish.core.world import World
from burnish.data.images import is_image_token
from burnish.engine.attention import (
    IMPLEMENTATION,
    POSITIONS,
    AttentionLayout,
    TreeLayout,
    Unsupported,
    laid_out,
    scales_by_index,
    to_device,
)
from burnish.engine.context_parallel import ContextParallelLayout
from burnish.engine.prefix_tree import PrefixTree, sequence_cells
from burnish.engine.recurrence import Recurrence, State, TreeRecurrence, recurrent_layers
from burnish.engine.tail import on_rows
from burnish.models.placement import backbone_of, is_multimodal
from burnish.models.vision import image_inputs_of

# The keyword under which a pass's `Recurrence` reaches the layers. As an argument, it is still there when activation
# checkpointing runs a layer again.
_RECURRENCE = "burnish_recurrence"


class TreePass(NamedTuple):
    """The backbone's output for one batch. A cell is one position of one row of the batch."""

    hidden: torch.Tensor  # [nodes, width]
    nodes: torch.Tensor  # [rows, columns]: each cell's node. Padding gets node 0.
    router_logits: tuple[torch.Tensor, ...] | None  # each [cells, experts], as the plain pass gives them
    host_nodes: np.ndarray  # `nodes`, on the host


def on_host(*tensors: torch.Tensor | None) -> list[Any]:
    """Copy a batch's tensors to the host in one transfer, since each transfer makes the host wait for the device."""
    given = [tensor for tensor in tensors if tensor is not None]
    copies = iter(torch.stack([tensor.long().expand_as(given[0]) for tensor in given]).cpu())
    return [None if tensor is None else next(copies) for tensor in tensors]


def wrap_forward(module: torch.nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    """Replace `forward` on this instance alone, until `undo` closes."""
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(vars(module).pop, "forward", None)
    module.forward = forward


def _recur(
    layer: torch.nn.Module, forward: Callable[..., torch.Tensor], hidden_states: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Stand in for a recurrent layer's `forward`, and have the pass's `Recurrence` call the real one."""
    if options.get(_RECURRENCE) is None:
        raise Unsupported("a recurrent layer cannot be told how its tokens follow each other")

    def step(hidden: torch.Tensor, state: State) -> torch.Tensor:
        return forward(hidden, cache=state)

    return options[_RECURRENCE](layer, step, hidden_states)


class SharedPrefix:
    """Run a model with each distinct prefix of a batch computed once. Its outputs stay the same. `close` undoes this.

    Get one from `burnish.engine.probe.try_attach_engine`, which checks that the model allows it.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.distinct_tokens = 0
        backbone = backbone_of(model)
        if backbone is model:
            raise Unsupported("it has no backbone apart from its head")
        self._plain_backbone = backbone.forward
        self._output_class: Any = None
        self._replayed: torch.Tensor | None = None  # hidden states that the backbone returns in place of running
        self._read: torch.Tensor | None = None  # the nodes whose outputs the current pass needs. None means all.
        self.remarks: set[str] = set()  # messages for the user on how the model runs
        self.note: Callable[[str], None] = lambda _: None
        self.reads_last_token = False  # as a reward model's head does
        self.cp_group: World | None = None  # the ranks that run each batch together, for context parallelism
        self.undo = ExitStack()
        self.images = image_inputs_of(model)
        attending = backbone if self.images else model  # a vision tower keeps its own attention
        self.undo.callback(attending.set_attn_implementation, attending.config._attn_implementation)
        attending.set_attn_implementation(IMPLEMENTATION)
        if backbone.config._attn_implementation != IMPLEMENTATION:
            self.close()
            raise Unsupported("it does not use Transformers' attention interface")
        wrap_forward(backbone, self._backbone, self.undo)
        self.recurrent_layers = recurrent_layers(backbone)
        for layer in self.recurrent_layers:
            wrap_forward(layer, partial(_recur, layer, layer.forward), self.undo)
        # Gemma 4 cuts its masks to the last `logits_to_keep` tokens if that is a number, and ours are no tensors.
        self._slices_masks = "logits_to_keep" in inspect.signature(type(backbone).forward).parameters
        self._passes_positions = any(map(scales_by_index, backbone.modules()))
        self._checkpointable = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self._batch: tuple[Any, ...] | None = None  # what the multimodal model around the backbone was called with
        if is_multimodal(model.config):
            wrap_forward(model, self._remembering_batch(model.forward), self.undo)
        if self.images:
            self.images.is_on_engine = True
            self.undo.callback(setattr, self.images, "is_on_engine", False)

    def _remembering_batch(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a multimodal model's forward pass. Its text model gets only embeddings, and the engine needs tokens."""

        @wraps(forward)
        def remembering(input_ids: torch.Tensor, *arguments: Any, **inputs: Any) -> Any:
            self._batch = input_ids, inputs.get("attention_mask"), inputs.get("position_ids")
            try:
                return forward(input_ids, *arguments, **inputs)
            finally:
                self._batch = None

        return remembering

    def close(self) -> None:
        """Detach the engine, and give the model its own forward pass back."""
        self.undo.close()

    @property
    def is_recomputing(self) -> bool:
        """Whether the backward pass will run the layers again. Transformers' own property visits every module."""
        return torch.is_grad_enabled() and any(module.gradient_checkpointing for module in self._checkpointable)

    def remark(self, message: str) -> None:
        """Tell the user how the model runs, once."""
        if message not in self.remarks:
            self.remarks.add(message)
            self.note(message)

    def trim(self, tail: Sequence[torch.nn.Module], undo: ExitStack) -> None:
        """Make these modules, which follow the last attention, compute only the nodes that a pass reads."""

        def on_read_nodes(forward: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
            return on_rows(forward, self._read, x)

        for module in tail:
            wrap_forward(module, partial(on_read_nodes, module.forward), undo)

    def run(
        self,
        tokens: np.ndarray | torch.Tensor,
        positions: np.ndarray | torch.Tensor,
        layout: AttentionLayout,
        read: torch.Tensor | None = None,
        recurrence: Recurrence | None = None,
        **options: Any,
    ) -> Any:
        """Run the backbone on a flat row of tokens. If `read` lists some of them, only their outputs are valid.

        Tokens in a tensor are taken to be text, since looking for images among them would make the host wait.
        """
        input_ids, position_ids = (to_device(x, self.model.device)[None] for x in (tokens, positions))
        # Without a mask, Transformers would take the jumps in position for packing.
        attention_mask = torch.ones_like(input_ids)
        # Every token is computed in two cases. Activation checkpointing runs a layer again after `_read` has been
        # reset, and the routers' loss reads every token.
        self._read = None if self.is_recomputing or options.get("output_router_logits") else read
        if self.recurrent_layers:
            options[_RECURRENCE] = recurrence
        if self._slices_masks:
            options["logits_to_keep"] = slice(None)
        if self._passes_positions:
            options[POSITIONS] = position_ids
        if self.images and isinstance(tokens, np.ndarray) and is_image_token(tokens.max()):
            options["inputs_embeds"] = self.images.embeddings(input_ids)
        else:
            options["input_ids"] = input_ids
        try:
            with laid_out(layout):
                output = self._plain_backbone(
                    attention_mask=attention_mask,
                    position_ids=position_ids,
                    use_cache=False,
                    **options,
                )
        finally:
            self._read = None
        self._output_class = type(output)
        self.distinct_tokens += len(tokens)
        return output

    def run_batch(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        output_router_logits: bool = False,
        read: np.ndarray | None = None,
    ) -> TreePass:
        """Run the backbone on a batch's prefix tree. `read` marks the cells whose outputs are used, by default all."""
        device = self.model.device
        input_ids, attention_mask, position_ids = on_host(input_ids, attention_mask, position_ids)
        cells = sequence_cells(input_ids, attention_mask, position_ids)
        tokens = input_ids.numpy().ravel()
        tree = PrefixTree.of([tokens[sequence] for sequence in cells])
        node_of_cell = np.zeros(input_ids.shape, dtype=np.int64)
        node_of_cell.ravel()[np.concatenate(cells)] = np.concatenate(tree.paths)
        wanted = to_device(np.unique(node_of_cell[read]), device) if read is not None and read.any() else None
        options = {"output_router_logits": True} if output_router_logits else {}
        layout = TreeLayout(tree, device)
        if self.cp_group:
            output = self._run_context_parallel(
                tree, ContextParallelLayout(layout, tree.positions, self.cp_group, device), **options
            )
        else:
            output = self.run(tree.tokens, tree.positions, layout, wanted, self.recurrence_of(tree), **options)
        for remark in layout.remarks:
            self.remark(remark)
        nodes = to_device(node_of_cell, device)
        router_logits = None
        if output_router_logits:
            router_logits = tuple(
                layer.flatten(0, -2).index_select(0, nodes.flatten()) for layer in output.router_logits
            )
        return TreePass(output.last_hidden_state[0], nodes, router_logits, node_of_cell)

    def recurrence_of(self, tree: PrefixTree) -> Recurrence | None:
        """Return how the model's recurrent layers run on a tree, or None if it has none."""
        return TreeRecurrence(tree, self.model.device) if self.recurrent_layers else None

    def _run_context_parallel(self, tree: PrefixTree, layout: ContextParallelLayout, **options: Any) -> Any:
        output = self.run(tree.tokens[layout.own], tree.positions[layout.own], layout, **options)
        output.last_hidden_state = layout.whole(output.last_hidden_state[0])[None]
        if options:
            output.router_logits = tuple(layout.whole(layer.flatten(0, -2)) for layer in output.router_logits)
        return output

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Turn [tokens, width] into [tokens, vocabulary] with the model's own head, its scaling and its capping.

        It calls the whole model, while the backbone returns `hidden` without running.
        """
        self._replayed = hidden[None]
        try:
            placeholder = torch.zeros((1, len(hidden)), dtype=torch.long, device=hidden.device)
            # Without a mask, a multimodal model would look for packed sequences, which makes the host wait.
            inputs = {"input_ids": placeholder, "attention_mask": torch.ones_like(placeholder), "use_cache": False}
            return type(self.model).forward(self.model, **inputs).logits.squeeze(0)
        finally:
            self._replayed = None

    def _backbone(
        self,
        input_ids: Any = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Stand in for the backbone's `forward`: run the prefix tree, and return the output in the batch's layout."""
        if self._replayed is not None:
            return self._output_class(last_hidden_state=self._replayed)
        if self._batch:
            input_ids, attention_mask, position_ids = self._batch
        if input_ids is None or any(options.get(name) is not None for name in ("cache", "past_key_values")):
            raise Unsupported("the engine takes token ids, and no cache")
        input_ids, attention_mask, position_ids = on_host(input_ids, attention_mask, position_ids)
        read = self._last_tokens(input_ids, attention_mask) if self.reads_last_token else None
        tree = self.run_batch(input_ids, attention_mask, position_ids, bool(options.get("output_router_logits")), read)
        hidden = tree.hidden.index_select(0, tree.nodes.flatten()).unflatten(0, tree.nodes.shape)
        routed = {} if tree.router_logits is None else {"router_logits": tree.router_logits}
        return self._output_class(last_hidden_state=hidden, **routed)

    def _last_tokens(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> np.ndarray:
        """Mark each row's last token, in each way that a head may find it: by pad token, by mask or by column."""
        ids = input_ids.numpy()
        all_cells = np.ones(ids.shape, dtype=bool)
        in_mask = all_cells if attention_mask is None else attention_mask.numpy() != 0
        not_padding = ids != self.model.config.get_text_config().pad_token_id
        read = np.zeros(ids.shape, dtype=bool)
        for used in (not_padding, in_mask, all_cells):
            last_columns = (used * np.arange(ids.shape[1])).argmax(axis=1)
            read[np.arange(len(ids)), last_columns] = True
        return read
