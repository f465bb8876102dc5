"""Small updates survive wherever weights become bfloat16, and models are no bigger than their base."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from architectures import random_model
from safetensors.torch import load_file, save_file
from stage_runs import SHORT, bfloat16_copy, context, reward_file, run
from transformers import AutoConfig, AutoModelForCausalLM

from burnish.data.tokenization.encoder import Encoder
from burnish.errors import BurnishError, UserError
from burnish.kinds.context import Location
from burnish.kinds.registry import load_kind
from burnish.models.loading import load_model
from burnish.models.outputs import distance
from burnish.models.precision import hold_in_bfloat16
from burnish.models.rounding import round_stochastically
from burnish.models.source import ModelSource
from burnish.system.storage import read_json
from burnish.training.trainer import BaseTrainer

CPU, HALF = torch.device("cpu"), {"precision": "bfloat16"}
SMALL_UPDATE = {"lora": {"r": 8, "lora_alpha": 16}, "limit": 32, "trainer": {"learning_rate": 2e-5, "max_steps": 4}}


@pytest.fixture(scope="module")
def base(tmp_path_factory, tiny):
    """In bfloat16, and wide enough that the luck of the rounding averages out."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("wide") / "model")
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tiny, hidden_size=256, intermediate_size=1024)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def exact(tmp_path_factory, base, requests_data):
    """A small update of `base` in float32, as every model of the first release is stored."""
    settings = SMALL_UPDATE | {"save_dtype": "float32"}
    return run("sft", settings, tmp_path_factory.mktemp("exact"), base=base, data=requests_data).out / "model"


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def kept(base, exact):
    """The share of the exact update that some weights have, along its direction."""
    start, end = weights(base), weights(exact)

    def share(found):
        updates = {name: end[name] - start[name].float() for name in start}
        along = sum(((found[name].float() - start[name].float()) * updates[name]).sum() for name in start)
        return float(along / sum(update.square().sum() for update in updates.values()))

    assert share({name: weight.bfloat16() for name, weight in end.items()}) < 0.5, "plain rounding must lose it"
    return share


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype):
    step = torch.finfo(dtype).eps
    for value, neighbours in [(1 + step / 10, [1, 1 + step]), (-1 + step / 8, [-1, -1 + step / 2]), (3.0, [3])]:
        exact = torch.full((100_000,), value)
        rounded = round_stochastically(exact, dtype, "a")
        assert (rounded.dtype, rounded.unique().tolist()) == (dtype, neighbours)
        assert float(rounded.double().mean()) == pytest.approx(value, abs=step / 200)
        assert torch.equal(rounded, round_stochastically(exact, dtype, "a"))
        assert torch.equal(rounded, round_stochastically(exact, dtype, "b")) == (len(neighbours) == 1)


def test_a_weight_that_float16_cannot_hold_is_an_error():
    with pytest.raises(UserError, match="too large for float16"):
        round_stochastically(torch.tensor([1e5]), torch.float16, "a")


def test_a_model_is_saved_in_its_bases_type_and_keeps_the_update(tmp_path, base, requests_data, kept):
    ran = run("sft", SMALL_UPDATE, tmp_path, base=base, data=requests_data)
    assert len(ran.weights) == (base / "model.safetensors").stat().st_size
    assert read_json(ran.out / "model" / "config.json")["dtype"] == "bfloat16"
    assert kept(weights(ran.out / "model")) == pytest.approx(1, abs=0.05)
    assert ran.metrics["rounding_gap"] > 0


def test_an_adapter_that_is_merged_on_load_gives_the_same_model(tmp_path, base, requests_data):
    given = {"base": base, "data": requests_data}
    merged = run("sft", SMALL_UPDATE, tmp_path / "merged", **given)
    adapter = run("sft", SMALL_UPDATE | {"save": "adapter"}, tmp_path / "alone", **given).out / "adapter"
    location = Location(path=str(adapter), base=Location(path=str(base)))
    reader = replace(context(tmp_path / "reader"), inputs={"sft": location})
    assert (reader.path("sft") / "model.safetensors").read_bytes() == merged.weights


def test_a_float32_model_keeps_its_update_when_it_is_loaded_in_bfloat16(exact, kept):
    loaded = load_model(ModelSource(str(exact)), "language", torch.bfloat16, CPU)
    assert loaded.dtype == torch.bfloat16
    assert kept(loaded.state_dict()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("lora", [False, True])
def test_the_next_stage_trains_on_the_update_and_saves_all_of_it(
    tmp_path, exact, requests_data, kept, monkeypatch, lora
):
    seen, set_up = {}, BaseTrainer.set_up

    def watched(trainer, *arguments):
        for name, weight in trainer.unwrapped_model.named_parameters():
            seen[name.replace(".base_layer", "")] = weight.detach().bfloat16()
        set_up(trainer, *arguments)

    monkeypatch.setattr(BaseTrainer, "set_up", watched)
    settings = {"lora": lora and {"lora_alpha": 8}, "trainer": {"max_steps": 1, "learning_rate": 1e-7}}
    ran = run("sft", settings, tmp_path, resources=HALF, base=exact, data=requests_data)
    assert kept(seen) == pytest.approx(1, abs=0.05)
    before, after = weights(exact), weights(ran.out / "model")
    assert after.keys() == before.keys()
    assert all((after[name] - before[name]).abs().max() < 3e-7 for name in before)


def test_a_merge_of_bfloat16_models_keeps_its_share_of_a_small_update(tmp_path, base, requests_data, kept):
    tuned = run("sft", SMALL_UPDATE, tmp_path / "tuned", base=base, data=requests_data).out / "model"
    settings = {"models": [{"model": "a", "weight": 3}, "b"]}
    load_kind("merge").model_validate(settings).run(given := context(tmp_path, a=base, b=tuned))
    merged = weights(given.out / "model")
    assert {weight.dtype for weight in merged.values()} == {torch.bfloat16}
    assert kept(merged) == pytest.approx(0.25, abs=0.03)


def test_rounding_that_outweighs_the_training_is_pointed_out(tmp_path, base, requests_data):
    def is_pointed_out(rate):
        settings = {"trainer": {"max_steps": 1, "learning_rate": rate}}
        ran = run("sft", settings, tmp_path / str(rate), base=base, data=requests_data)
        return ran.reporter.said("more than training did")

    assert is_pointed_out(1e-8)
    assert not is_pointed_out(1e-3)


def test_a_weight_that_is_off_in_the_files_is_caught(tmp_path, base, requests_data, monkeypatch):
    def spoil(folder):
        if not Path(folder, "model.safetensors").exists():  # the trial before training saves no weights
            return
        found = {name: weight.clone() for name, weight in weights(folder).items()}
        found["model.layers.1.mlp.up_proj.weight"][0, 0] *= 1.05
        save_file(found, folder / "model.safetensors", {"format": "pt"})

    save = Encoder.save
    monkeypatch.setattr(Encoder, "save", lambda self, folder: (save(self, folder), spoil(folder)))
    with pytest.raises(BurnishError, match=r"layers\.1\.mlp\.up_proj\.weight is not the trained one"):
        run("sft", SMALL_UPDATE, tmp_path, base=base, data=requests_data)


@pytest.mark.parametrize(("name", "gap"), [("llama", 0), ("gemma2", 0), ("gpt2", 0), ("qwen3_moe", 0.02)])
def test_a_frozen_copy_in_bfloat16_gives_the_policys_outputs(name, gap):
    policy, ids = random_model(name).eval(), torch.arange(3, 20)[None]
    for weight in policy.parameters():
        weight.data = weight.data.bfloat16().float()
    hold_in_bfloat16(reference := copy.deepcopy(policy))
    assert reference.get_memory_footprint() < 0.7 * policy.get_memory_footprint()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert distance(reference(ids).logits, policy(ids).logits) <= gap


@pytest.mark.parametrize(
    ("kind", "trainer", "dtype"),
    [
        ("grpo", {"beta": 0.1}, torch.bfloat16),
        ("grpo", {"beta": 0.1, "sync_ref_model": True}, torch.float32),
        ("ppo", {}, torch.bfloat16),
    ],
    ids=str,
)
def test_a_reference_that_never_moves_is_held_in_bfloat16(
    tmp_path, tuned, requests_data, monkeypatch, kind, trainer, dtype
):
    seen, step = [], BaseTrainer.training_step

    def watched(self, *arguments):
        reference = self.reference.model if kind == "ppo" else self.ref_model
        seen.append(reference.model.layers[0].mlp.up_proj.weight.dtype)
        return step(self, *arguments)

    monkeypatch.setattr(BaseTrainer, "training_step", watched)
    reward_file(tmp_path, "def total(completion_ids):\n    return [sum(ids) for ids in completion_ids]\n")
    settings = {"rewards": ["rewards.py:total"], "generation": SHORT, "batch_size": 2}
    settings["trainer"] = trainer | {"max_steps": 1, "learning_rate": 1e-3}
    ran = run(
        kind, settings, tmp_path, resources=HALF, base=bfloat16_copy(tuned, tmp_path / "base"), data=requests_data
    )
    assert seen == [dtype]
    assert ran.curve("kl") == [pytest.approx(0, abs=1e-6)]
