"""Three ways to run PPO's reference model, which give the same numbers at different costs."""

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
    """Return the model's blocks, or raise a `SettingError` for `train_layers` if it has none."""
    blocks = blocks_of(model)
    if blocks is None:
        raise SettingError(("train_layers",), "needs a model with a list of blocks, and this one has none.")
    return blocks


def train_only_top(model: PreTrainedModel, count: int) -> None:
    """Freeze all of the model but its last `count` blocks."""
    blocks = find_blocks(model)
    if count > len(blocks):
        raise SettingError(("train_layers",), f"is {count}, and the model has {len(blocks)} blocks.")
    model.requires_grad_(False)
    blocks[-count:].requires_grad_(True)


class CopiedReference:
    """A frozen copy of the whole policy. Create it before the engine is attached to the policy."""

    def __init__(self, policy: PreTrainedModel) -> None:
        self.policy = policy
        self.model = copy.deepcopy(policy).eval().requires_grad_(False)

    def both(self, run: Pass[T]) -> tuple[T, T]:
        """Return the result of `run` on the policy, and on the reference."""
        return run(self.policy), run(self.model)


class DisabledAdapterReference:
    """The policy with its LoRA adapter switched off."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def both(self, run: Pass[T]) -> tuple[T, T]:
        """Return the result of `run` on the policy, and on the reference."""
        of_policy = run(self.policy)
        with self.policy.disable_adapter():
            return of_policy, run(self.policy)


class SharedTrunkReference:
    """The initial weights of the trained top blocks, run on the output of the frozen blocks (the trunk) below them.

    The trunk runs once, in the policy's pass.
    """

    def __init__(self, policy: PreTrainedModel, count: int) -> None:
        blocks = find_blocks(policy)
        self.policy = policy
        self.trunk = list(blocks[:-count])
        self.trained = list(blocks[-count:].parameters())
        self.first = [weight.detach().clone() for weight in self.trained]

    def both(self, run: Pass[T]) -> tuple[T, T]:
        """Return the result of `run` on the policy, and on the reference."""
        outputs: list[Any] = []
        with ExitStack() as undo:
            if self.trunk:
                hook = self.trunk[-1].register_forward_hook(lambda _block, _inputs, output: outputs.append(output))
                undo.enter_context(hook)
            of_policy = run(self.policy)
        with self._with_weights(self.first), ExitStack() as undo:
            # Skip the trunk: each of its blocks returns what the last one returned in the policy's pass.
            for block in self.trunk:
                wrap_forward(block, lambda *_, **__: outputs[-1], undo)
            return of_policy, run(self.policy)

    @torch.no_grad()
    def why_wrong(self, run: Pass[torch.Tensor], limit: float) -> str | None:
        """Return why this reference does not work for the model, or None if it does. Call it before training.

        The untrained policy equals the reference. So the reference must still give those outputs after noise is added
        to the policy's trained weights.
        """
        expected = run(self.policy)
        noise = torch.Generator().manual_seed(0)
        moved = [weight + 0.05 * torch.randn(weight.shape, generator=noise).to(weight) for weight in self.first]
        try:
            with self._with_weights(moved):
                gap = distance(self.both(run)[1], expected)
        except (RuntimeError, TypeError, AttributeError, ValueError, LookupError) as error:
            return f"its top blocks do not run without the others ({type(error).__name__}: {error})"
        return None if gap <= limit else f"its top blocks alone give outputs that are off by {gap:.1e}"

    @contextmanager
    def _with_weights(self, others: list[torch.Tensor]) -> Iterator[None]:
        originals = [weight.data for weight in self.trained]
        self._set(others)
        try:
            yield
        finally:
            self._set(originals)

    def _set(self, values: list[torch.Tensor]) -> None:
        for weight, value in zip(self.trained, values, strict=True):
            weight.data = value
        # Autocast caches its casts by parameter, and would not notice the new data.
        torch.clear_autocast_cache()
