"""A GPU's precision, on the CPU."""

import shutil

import pytest
import torch
from rank_jobs import largest_while_saving
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from worlds import on_ranks, run_ranks

from burnish.models.outputs import HALF_TOLERANCE, distance

FSDP = {"devices": 2, "strategy": "fsdp"}


@pytest.mark.parametrize(
    ("kind", "settings", "resources"),
    [
        ("reward", {"lora": True}, {}),
        *(
            pytest.param(*case, marks=pytest.mark.wide)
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
    settings["save_dtype"] = "float32"
    resources = {"devices": 1, "precision": "bfloat16", "gradient_checkpointing": True} | resources
    ran = run_ranks(kind, settings, tmp_path, resources=resources, **inputs(kind) | {"base": base})
    assert not ran.reporter.said("plain forward pass")
    # Updates this small would vanish in bfloat16.
    saved = load_file(ran.out / "model" / "model.safetensors")
    trained = saved["score.weight" if kind == "reward" else "model.layers.0.mlp.up_proj.weight"]
    assert (trained != trained.bfloat16().float()).float().mean() > 0.5


def test_a_sharded_model_is_saved_without_ever_being_whole(tmp_path, tiny, inputs):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny, num_hidden_layers=24))
    model.save_pretrained(base := shutil.copytree(tiny, tmp_path / "base"))
    # Files in float32 are rounded for training, and what that took away is put back in saving.
    given = inputs("sft") | {"base": base, "resources": FSDP | {"precision": "bfloat16"}}
    size, most = on_ranks(2, largest_while_saving, tmp_path, given)[0]
    assert 0 < most < size / 3
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model").state_dict()
    for name, weight in model.state_dict().items():
        # Adam's first step moves each weight by the learning rate, or not at all.
        assert (saved[name] - weight).abs().max() == pytest.approx(1e-3, rel=0.01)
