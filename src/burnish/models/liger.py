"""Liger's Triton kernels for a model's norms, MLPs and rotary embedding."""

from collections.abc import Sequence

from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel

from burnish.errors import SettingError
from burnish.models.outputs import distance, outputs_on, tolerance

_KEY = ("resources", "liger")


def use_liger(model: PreTrainedModel, probe_ids: Sequence[int]) -> None:
    """Patch the model with Liger's kernels, and check that its outputs on `probe_ids` stay the same."""
    before = outputs_on(model, probe_ids)
    # The engine has its own head.
    apply_liger_kernel(model, {"fused_linear_cross_entropy": False, "cross_entropy": False})
    # Liger silently skips a model that it does not know.
    if not any(getattr(module.forward, "__module__", "").startswith("liger") for module in model.modules()):
        raise SettingError(_KEY, f"is on, and Liger has no kernels for a {model.config.model_type} model.")
    gap = distance(outputs_on(model, probe_ids), before)
    if not gap <= tolerance(exact=False):
        raise SettingError(_KEY, f"is on, and Liger's kernels change this model's outputs by {gap:.1e}.")
