"""This year's architectures train, with all weights and with LoRA, and come out as what they were."""

import json
import runpy
from functools import cache

import pytest
import torch
import transformers
from architectures import MULTIMODAL, random_model
from peft import PeftModel
from safetensors.torch import load_file, save_file
from stage_runs import ROOT, context, edit_json, reward_file, run, stage, store, turn
from worlds import gap, run_ranks

from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import UserError
from burnish.models.lora_merge import merge_lora
from burnish.models.source import ModelSource

FAMILIES = [
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "mistral3",
    "llama4",
    "llama4_text",
    "gpt_oss",
    "lfm2",
    "falcon_h1",
    "nemotron_h",
]
PAIRS = [
    {
        "prompt": [turn("user", f"Paint the door {number}")],
        "chosen": [turn("assistant", "red")],
        "rejected": [turn("assistant", "I want")],
    }
    for number in range(8)
]
IDS = torch.arange(3, 20)[None]


@cache
def tokenizer():
    return runpy.run_path(str(ROOT / "params/smoke/make_model.py"))["make_tokenizer"]()


def saved(name, folder, **changes):
    random_model(name, vocab_size=len(tokenizer()) + 8, **changes).save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    return folder / "base"


def train(base, kind="sft", pairs=PAIRS, name="run", resources=None, chat=None, **settings):
    folder = base.parent / name
    settings = {"batch_size": 4, "trainer": {"learning_rate": 1e-2, "num_train_epochs": 1}} | settings
    if kind == "grpo":
        reward_file(folder, "def odd(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n")
        settings |= {"rewards": ["rewards.py:odd"], "generation": {"max_new_tokens": 5, "fixed_length": True}}
        settings["trainer"] |= {"num_generations": 4, "beta": 0.1}
    data = store(folder / "data", train=pairs)
    return run(kind, settings, folder, base=base, data=data, chat=chat or ChatFormat(), resources=resources)


def weights(folder):
    return load_file(folder / "model.safetensors")


def as_declared(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not info["missing_keys"]
    return model


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_on_the_engine_and_reloads_as_its_own_class(name, kind, lora, tmp_path):
    base = saved(name, tmp_path)
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    ran = train(base, kind, lora=lora)

    assert not ran.reporter.said("plain forward pass")
    before, after = weights(base), weights(ran.out / "model")
    assert {key: x.shape for key, x in after.items()} == {key: x.shape for key, x in before.items()}
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert not [key for key in changed if "vis" in key or "projector" in key]
    for part in (".experts.", "in_proj", "q_proj"):
        assert any(part in key for key in changed) == any(part in key and "vis" not in key for key in before)
    assert (ran.out / "model/preprocessor_config.json").read_text() == '{"size": 28}'
    trained, original = as_declared(ran.out / "model"), as_declared(base)
    assert type(trained) is type(original)
    assert ("ConditionalGeneration" in type(trained).__name__) == (name in MULTIMODAL)
    if lora:
        untrained = original(input_ids=IDS).logits
        adapted = PeftModel.from_pretrained(original, ran.out / "adapter")(input_ids=IDS).logits
        assert torch.allclose(adapted, trained(input_ids=IDS).logits, atol=1e-3)
        assert not torch.allclose(adapted, untrained, atol=1e-2)


@pytest.mark.parametrize("name", ["llama4", "llama4_text", "qwen3_5", "gemma4", "falcon_h1"])
def test_the_plain_pass_has_the_engines_losses(name, tmp_path):
    base = saved(name, tmp_path)
    plain = train(base, name="plain", resources={"shared_prefix": False})
    assert train(base).curve("loss") == pytest.approx(plain.curve("loss"), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("qwen3_5_moe", {"r": 4}), ("nemotron_h", None)])
def test_sharded_ranks_give_the_weights_of_one_process(name, lora, tmp_path):
    inputs = {"base": saved(name, tmp_path), "data": store(tmp_path / "data", train=PAIRS)}
    settings = {"batch_size": 4, "lora": lora, "trainer": {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1}}
    alone = run("sft", settings, tmp_path / "alone", **inputs)
    together = run_ranks("sft", settings, tmp_path, resources={"devices": 2, "strategy": "fsdp"}, **inputs)
    assert not together.reporter.said("plain forward pass")
    assert gap(together.out / "model", alone.out / "model") < 1e-4


def test_named_targets_stay_in_the_text_model_and_their_coverage_is_reported(tmp_path):
    ran = train(saved("qwen3_5", tmp_path), lora={"target_modules": ["q_proj", "v_proj"]})
    assert ran.reporter.said("LoRA adapts 1 of 2 blocks")
    assert ran.reporter.said("linear_attn.in_proj_qkv")

    ran = train(saved("gemma3", tmp_path / "gemma"), lora={"target_modules": ["q_proj"]})
    assert all("language_model" in key for key in load_file(ran.out / "adapter/adapter_model.safetensors"))


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral", "qwen3_5_moe"])
def test_the_usual_names_of_projections_reach_fused_experts(name, tmp_path):
    base = saved(name, tmp_path)
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    before, after = weights(base), weights(train(base, lora={"target_modules": targets}).out / "model")
    experts = [key for key in before if ".experts." in key and "bias" not in key]
    assert sum(not torch.equal(before[key], after[key]) for key in experts) > len(experts) / 2


def test_experts_can_be_excluded(tmp_path):
    assert train(saved("qwen3_5_moe", tmp_path), lora={"exclude_modules": ["experts"]}).reporter.said(
        "experts.down_proj"
    )


@pytest.mark.parametrize("save", ["model", "adapter"])
def test_layers_that_transformers_does_not_load_are_kept(save, tmp_path):
    base = saved("llama", tmp_path)
    edit_json(base / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    out = train(base, lora=True, save=save).out
    if save == "adapter":
        merge_lora(
            out / "adapter",
            ModelSource(str(base)),
            json.loads((out / "adapter/base.json").read_text())["content"],
            out / "model",
        )
    before, after = weights(base), weights(out / "model")
    assert after.keys() == before.keys()
    assert all(torch.equal(before[key], after[key]) for key in before if ".layers.1." in key)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_lora_learns_a_stop_token_that_the_base_never_learnt(tmp_path, precision):
    base = saved("llama", tmp_path)
    tensors = weights(base)
    tensors["lm_head.weight"] *= 4
    for table in (tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]):
        table[[2, *range(-8, 0)]] = table[1].clone()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    trainer = {"learning_rate": 1e-2, "num_train_epochs": 60}
    ran = train(base, lora=True, batch_size=8, trainer=trainer, resources={"precision": precision})

    assert ran.reporter.said("never learnt")
    text = tokenizer().apply_chat_template(PAIRS[0]["prompt"], add_generation_prompt=True, tokenize=False) + "red"
    assert as_declared(ran.out / "model")(**tokenizer()(text, return_tensors="pt")).logits[0, -1].softmax(-1)[2] > 0.9


@pytest.mark.parametrize("setting", ["modules_to_save", "target_modules"])
@pytest.mark.parametrize("names", [["embed_tokens", "lm_head"], ["embed_tokens"]])
def test_lora_can_train_tied_embeddings(setting, names, tmp_path):
    base = saved("llama", tmp_path, tie_word_embeddings=True)
    after = weights(
        train(base, lora={setting: [*names, "q_proj"]}, chat=ChatFormat(chat_template="chatml")).out / "model"
    )
    before = weights(base)
    assert after.keys() == before.keys()
    assert not torch.equal(after["model.embed_tokens.weight"][:9], before["model.embed_tokens.weight"][:9])


def test_a_generation_config_that_transformers_would_not_save_is_kept(tmp_path):
    base = saved("llama", tmp_path)
    edit_json(base / "generation_config.json", do_sample=False, temperature=0.8, _from_model_config=False)
    assert json.loads((train(base).out / "model/generation_config.json").read_text())["temperature"] == 0.8


def in_mxfp4(tensors):
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
    return {"quant_method": "mxfp4"}


def in_fp8(tensors):
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        tensors[f"{key}_scale_inv"] = torch.full([side // 16 for side in tensors[key].shape], 0.01)
        tensors[key] = (tensors[key].float() / 0.01).to(torch.float8_e4m3fn)
    return {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("name", "quantise"), [("gpt_oss", in_mxfp4), ("llama", in_fp8)])
def test_a_quantised_original_is_trained_and_saved_as_plain_weights(name, quantise, lora, tmp_path):
    base = saved(name, tmp_path, intermediate_size=64)
    plain = weights(base)
    tensors = {key: x.bfloat16() for key, x in plain.items()}
    edit_json(base / "config.json", quantization_config=quantise(tensors), dtype="bfloat16")
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    if name == "llama":  # its second layer becomes one for multi-token prediction
        edit_json(base / "config.json", num_hidden_layers=1)
    out = train(base, lora=lora, trainer={"learning_rate": 1e-4}).out

    after = weights(out / "model")
    assert {key: (x.shape, x.dtype) for key, x in after.items()} == {
        key: (x.shape, torch.bfloat16) for key, x in plain.items()
    }
    assert "quantization_config" not in (out / "model/config.json").read_text()
    if name == "llama":
        assert all(torch.allclose(after[key].float(), plain[key], rtol=0.1, atol=0.01) for key in plain)
    else:
        assert float(after["model.layers.0.mlp.experts.down_proj"].abs().max()) == pytest.approx(6 / 64, rel=0.05)


def test_another_quantised_format_is_refused_from_the_config(tmp_path):
    base = saved("llama", tmp_path)
    edit_json(base / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(UserError, match="quantised with awq"):
        stage("sft", {}).estimate_from_config(context(tmp_path, base=base))


def test_a_pairs_margin_enters_the_reward_models_loss(tmp_path):
    base, settings = saved("llama", tmp_path), {"batch_size": 8, "resources": {"micro_batch": 3}}
    plain = train(base, "reward", **settings)
    wide = train(base, "reward", [pair | {"margin": 20.5} for pair in PAIRS[:4]] + PAIRS[4:], "wide", **settings)
    assert plain.curve("loss")[0] < 2
    assert wide.curve("loss")[0] == pytest.approx(10.25 + plain.curve("loss")[0] / 2, abs=1)
