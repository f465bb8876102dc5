"""A GPU's precision, on the CPU."""

import shutil

import pytest
import torch
from rank_jobs import in_bfloat16
from safetensors.torch import load_file
from teams import on_ranks
from transformers import AutoConfig, AutoModelForCausalLM

from burnish.models.outputs import HALF_TOLERANCE, distance

FSDP = {"devices": 2, "strategy": "fsdp"}


@pytest.mark.parametrize(
    ("kind", "settings", "resources"),
    [
        ("reward", {"lora": True}, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("sft", {"lora": True}, {}),
                ("sft", {"trainer": {"max_steps": 4, "learning_rate": 2e-4}}, FSDP),
                ("reward", {"lora": True}, FSDP),
                ("dpo", {"lora": True, "quantize": "nf4"}, FSDP | {"context_parallel": 2}),
                ("dpo", {}, {"devices": 2, "strategy": "deepspeed"}),
                (
                    "grpo",
                    {"rewards": ["sums.py:total"], "generation": {"max_new_tokens": 8}, "trainer": {"beta": 0.1}},
                    FSDP,
                ),
                ("distill", {"teacher": "tiny", "generation": {"max_new_tokens": 8}}, FSDP),
            ]
        ),
    ],
    ids=str,
)
def test_a_model_that_bfloat16_puts_off_passes_the_guards(tmp_path, tiny, inputs, kind, settings, resources):
    """Its outputs are further from float32's than the guards' limit, as SmolLM2-360M's are."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tiny, num_hidden_layers=8, initializer_range=0.3)
    model = AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(base := shutil.copytree(tiny, tmp_path / "base"))
    rounded, exact = (model.to(dtype)(torch.arange(3, 40)[None]).logits for dtype in (torch.bfloat16, torch.float))
    assert distance(rounded.detach(), exact.detach()) > HALF_TOLERANCE

    (tmp_path / "sums.py").write_text("def total(completion_ids):\n    return [sum(ids) for ids in completion_ids]\n")
    settings = settings | {"trainer": {"max_steps": 2, "learning_rate": 1e-5} | settings.get("trainer", {})}
    given = inputs(kind) | {"base": base, "resources": resources}
    ran, *_ = on_ranks(resources.get("devices", 1), in_bfloat16, kind, settings, tmp_path, given)
    assert not ran.reporter.said("plain forward pass")
    # Updates this small would vanish in bfloat16.
    saved = load_file(ran.out / "model" / "model.safetensors")
    trained = saved["score.weight" if kind == "reward" else "model.layers.0.mlp.up_proj.weight"]
    assert (trained != trained.bfloat16().float()).float().mean() > 0.5
