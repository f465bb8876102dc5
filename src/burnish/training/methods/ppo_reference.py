"""The reference of a policy that is being trained, at the least cost that gives the same numbers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from burnish.engine.shared_prefix import wrap_forward
from burnish.errors import SettingError
from burnish.models.outputs import distance
from burnish.models.placement import blocks_of

T = TypeVar("T")
Pass = Callable[[torch.nn.Module], T]


def find_blocks(model: PreTrainedModel) -> torch.nn.ModuleList:
    if (blocks := blocks_of(model)) is None:
        raise SettingError(("train_layers",), "needs a model with a list of blocks, and this one has none.")
    return blocks


def train_only_top(model: PreTrainedModel, count: int) -> None:
    blocks = find_blocks(model)
    if count > len(blocks):
        raise SettingError(("train_layers",), f"is {count}, and the model has {len(blocks)} blocks.")
    model.requires_grad_(False)
    blocks[-count:].requires_grad_(True)


class CopiedReference:
    def __init__(self, policy: PreTrainedModel) -> None:
        """Before the engine is attached to the policy."""
        self.policy, self.model = policy, copy.deepcopy(policy).eval().requires_grad_(False)

    def both(self, run: Pass[T]) -> tuple[T, T]:
        """What the pass gives on the policy, and on the reference."""
        return run(self.policy), run(self.model)


class DisabledAdapterReference:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def both(self, run: Pass[T]) -> tuple[T, T]:
        ours = run(self.policy)
        with self.policy.disable_adapter():
            return ours, run(self.policy)


class SharedTrunkReference:
    """The top blocks' first weights, on the frozen trunk's output from the policy's pass."""

    def __init__(self, policy: PreTrainedModel, count: int) -> None:
        blocks = find_blocks(policy)
        self.policy, self.trunk = policy, list(blocks[:-count])
        self.trained = list(blocks[-count:].parameters())
        self.first = [weight.detach().clone() for weight in self.trained]

    def both(self, run: Pass[T]) -> tuple[T, T]:
        outputs: list[Any] = []
        with ExitStack() as undo:
            for block in self.trunk[-1:]:
                undo.enter_context(block.register_forward_hook(lambda _block, _inputs, found: outputs.append(found)))
            ours = run(self.policy)
        with self._with_weights(self.first), ExitStack() as undo:
            # Each block of the trunk gives what the last one gave.
            for block in self.trunk:
                wrap_forward(block, lambda *_, **__: outputs[-1], undo)
            return ours, run(self.policy)

    @torch.no_grad()
    def why_wrong(self, run: Pass[torch.Tensor], limit: float) -> str | None:
        """While the policy is untrained it is a full copy of the reference. The branch must stay so when it is not."""
        expected = run(self.policy)
        noise = torch.Generator().manual_seed(0)
        moved = [x + 0.05 * torch.randn(x.shape, generator=noise).to(x) for x in self.first]
        try:
            with self._with_weights(moved):
                gap = distance(self.both(run)[1], expected)
        except (RuntimeError, TypeError, AttributeError, ValueError, LookupError) as error:
            return f"its top blocks do not run without the others ({type(error).__name__}: {error})"
        return None if gap <= limit else f"its top blocks alone give outputs that are off by {gap:.1e}"

    @contextmanager
    def _with_weights(self, others: list[torch.Tensor]) -> Iterator[None]:
        own = [weight.data for weight in self.trained]
        self._set(others)
        try:
            yield
        finally:
            self._set(own)

    def _set(self, values: list[torch.Tensor]) -> None:
        for weight, value in zip(self.trained, values, strict=True):
            weight.data = value
        # Autocast remembers its casts by the parameter, whatever that holds.
        torch.clear_autocast_cache()
