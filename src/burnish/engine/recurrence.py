"""Run a hybrid model's convolution and recurrent layers on a prefix tree, by carrying their state to each branch.

Transformers gives all such layers (Mamba, gated DeltaNet, short convolutions) one interface to its cache. The engine
calls a layer's own forward pass on stretches of the tree, with a `State` in place of that cache. A `State` changes
nothing in place, so gradients flow through it from a branch back to its prefix.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from burnish.engine.attention import to_device
from burnish.engine.prefix_tree import PrefixTree

# A shorter stretch is computed again for each of its branches, which costs less than a call of its own. It must be at
# least 2, since Mamba's step for a single token has no gradient.
_SHORTEST_STRETCH = 8
_MOST_PADDING = 0.25


@dataclass
class State:
    """One layer's state for a batch of rows. It has the methods that the layer calls on Transformers' cache."""

    tensors: dict[tuple[str, int], torch.Tensor] = field(default_factory=dict)  # each [rows, ...]

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        """Stack states of one row each. An empty one stands for the start of a sequence."""
        like = next((state.tensors for state in states if state.tensors), {})
        return cls(
            {
                key: torch.cat([state.tensors[key] if state.tensors else torch.zeros_like(x) for state in states])
                for key, x in like.items()
            }
        )

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Return nothing, so that the layer calls `update_conv_state` and does not write into the state."""

    def update_conv_state(
        self, inputs: torch.Tensor, _layer: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> torch.Tensor:
        """Return a convolution's inputs after those that came before them, and keep the last."""
        before = self.tensors.get(("conv", state_idx))
        whole = (
            torch.nn.functional.pad(inputs, (conv_kernel_size, 0))
            if before is None
            else torch.cat([before, inputs], -1)
        )
        self.tensors["conv", state_idx] = whole[..., -conv_kernel_size:]
        return whole

    def get_recurrent_state(self, _layer: int, state_idx: int = 0) -> torch.Tensor | None:
        """Return the state after the tokens so far, or None at the start."""
        return self.tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: torch.Tensor, _layer: int, state_idx: int = 0) -> torch.Tensor:
        """Keep the state after the new tokens."""
        self.tensors["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, _layer: int) -> int:
        """Say that no earlier state is wanted, since nothing is rolled back."""
        return 0


# A layer's own forward pass: ([rows, tokens, width], the rows' state, which it updates) -> [rows, tokens, width]
Step = Callable[[torch.Tensor, State], torch.Tensor]


class Recurrence(Protocol):
    """How the flat tokens of one forward pass follow each other, for the layers that carry a state."""

    def __call__(self, layer: torch.nn.Module, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        """Return the layer's output for `hidden`. Both are [1, tokens, width]."""


def recurrent_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the modules that mix tokens outside attention: each has a convolution, and takes the cache."""
    return [
        module
        for module in model.modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        and "cache" in inspect.signature(type(module).forward).parameters
    ]


class _Stretch(NamedTuple):
    """Consecutive nodes of one path, which start from the state after the node `parent`, or from none if that is -1."""

    parent: int
    nodes: np.ndarray


class TreeRecurrence:
    """The `Recurrence` of a prefix tree. With `keep`, each sequence's final state is passed to that function."""

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        keep: Callable[[torch.nn.Module, State], None] | None = None,
    ) -> None:
        self.keep = keep
        self.last_nodes = [int(path[-1]) for path in tree.paths] if keep else []
        inner, leaves = _stretches(tree, self.last_nodes)
        # A stretch whose state is used must end exactly at its last token. The others are padded, and run together.
        self.calls = [[stretch] for stretch in inner] + _in_batches(leaves)
        self.shapes = [(len(call), max(len(stretch.nodes) for stretch in call)) for call in self.calls]
        self.inner_count = len(inner)
        # Padding repeats a row's last node. It comes after the real tokens, and so changes none of their outputs.
        rows = [
            np.pad(stretch.nodes, (0, length - len(stretch.nodes)), mode="edge")
            for call, (_, length) in zip(self.calls, self.shapes, strict=True)
            for stretch in call
        ]
        nodes = np.concatenate(rows)
        self.nodes = to_device(nodes, device)
        self.first_cells = to_device(np.unique(nodes, return_index=True)[1], device)

    def __call__(self, layer: torch.nn.Module, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        """Run the layer on each stretch, and return its output for each node."""
        inputs = hidden[0].index_select(0, self.nodes).split([rows * length for rows, length in self.shapes])
        states = {-1: State()}
        outputs = []
        for index, (call, shape, x) in enumerate(zip(self.calls, self.shapes, inputs, strict=True)):
            state = State.joined([states[stretch.parent] for stretch in call])
            outputs.append(step(x.unflatten(0, shape), state).flatten(0, 1))
            if index < self.inner_count:
                states[int(call[0].nodes[-1])] = state
        if self.keep:
            self.keep(layer, State.joined([states[node] for node in self.last_nodes]))
        return torch.cat(outputs).index_select(0, self.first_cells)[None]


def _stretches(tree: PrefixTree, kept: Sequence[int]) -> tuple[list[_Stretch], list[_Stretch]]:
    """Cut the tree's paths at its forks and at the nodes `kept`.

    Return the stretches whose final state is needed, each after its parent, and then the rest.
    """
    forks = {int(branch.ancestors[-1]) for branch in tree.branches if len(branch.ancestors)}
    is_cut = np.zeros(len(tree.tokens), dtype=bool)
    is_cut[[*forks, *kept]] = True
    inner: dict[int, _Stretch] = {}
    leaves = []
    for branch in tree.branches:
        path = branch.keys
        if tree.ends[path[-1]] > path[-1] + 1 and not kept:
            continue  # a longer sequence goes on from this one
        start, parent = 0, -1
        for end in (np.flatnonzero(is_cut[path]) + 1).tolist():
            node = int(path[end - 1])
            if end - start >= _SHORTEST_STRETCH or node in kept:
                inner.setdefault(node, _Stretch(parent, path[start:end]))
                start, parent = end, node
        if start < len(path):
            leaves.append(_Stretch(parent, path[start:]))
    return list(inner.values()), [leaf._replace(nodes=_at_least_two(leaf.nodes)) for leaf in leaves]


def _at_least_two(nodes: np.ndarray) -> np.ndarray:
    return np.repeat(nodes, 2) if len(nodes) == 1 else nodes


def _in_batches(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """Group stretches of similar length."""
    batches: list[list[_Stretch]] = []
    for stretch in sorted(stretches, key=lambda stretch: -len(stretch.nodes)):
        longest = len(batches[-1][0].nodes) if batches else 0
        if batches and longest - len(stretch.nodes) <= max(_MOST_PADDING * longest, 4 * _SHORTEST_STRETCH):
            batches[-1].append(stretch)
        else:
            batches.append([stretch])
    return batches
