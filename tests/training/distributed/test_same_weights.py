"""Ranks give what one process gives."""

import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
from rank_jobs import with_a_plugin
from safetensors.torch import load_file, save_file
from stage_runs import SHORT, edit_json, reward_file, run
from transformers import AutoConfig, AutoModelForCausalLM
from worlds import SGD, gap, largest_update, on_ranks, run_ranks, tensor_gap

from burnish.errors import BurnishError, SettingError
from burnish.system.memo import Memo
from burnish.training.batching import partition

ONLINE = {"rewards": ["json_fields"], "generation": SHORT, "batch_size": 3}
# No batch size divides by the number of ranks.
METHODS = {
    "sft": ("sft", {"batch_size": 7}),
    "sft packed": ("sft", {"batch_size": 3, "packing": True, "max_length": 96}),
    "sft lora": ("sft", {"batch_size": 7, "lora": True}),
    "sft qlora": ("sft", {"batch_size": 7, "lora": True, "quantize": "nf4"}),
    "sft of one row": ("sft", {"batch_size": 1}),
    "sft by length": ("sft", {"batch_size": 7, "limit": 14, "trainer": {"train_sampling_strategy": "group_by_length"}}),
    "reward": ("reward", {"batch_size": 5}),
    "reward lora": ("reward", {"batch_size": 5, "lora": True}),
    "dpo": ("dpo", {"batch_size": 5}),
    "dpo lora": ("dpo", {"batch_size": 5, "lora": True}),
    "dpo synced": ("dpo", {"batch_size": 5, "trainer": {"sync_ref_model": True, "ref_model_sync_steps": 2}}),
    "dpo uncut": ("dpo", {"batch_size": 5, "trainer": {"loss_type": "aot"}}),
    **{kind: (kind, {"batch_size": 5}) for kind in ("kto", "orpo", "cpo", "bco", "prm")},
    "grpo": ("grpo", ONLINE | {"trainer": {"beta": 0.1}}),
    "grpo lora": ("grpo", ONLINE | {"lora": True, "trainer": {"beta": 0.1}}),
    "rloo": ("rloo", ONLINE),
    "online_dpo": ("online_dpo", ONLINE | {"batch_size": 7}),
    "distill": ("distill", {"teacher": "tiny", "generation": SHORT, "batch_size": 5}),
    "ppo": ("ppo", ONLINE),
    "grpo refilled": ("grpo", ONLINE | {"dynamic_sampling": True, "replay_buffer": 4}),
    **{kind: (kind, ONLINE) for kind in ("xpo", "nash_md")},
    "ilql": ("ilql", {"batch_size": 7}),
}
LAYOUTS = {
    "ddp": {"devices": 2},
    "fsdp": {"devices": 2, "strategy": "fsdp", "micro_batch": 2},
    "deepspeed": {"devices": 2, "strategy": "deepspeed", "micro_batch": 2},
    "context": {"devices": 2, "context_parallel": 2},
    "all at once": {"devices": 4, "strategy": "fsdp", "context_parallel": 2, "gradient_checkpointing": True},
}
QUICK = {
    *((method, layout) for method in ("sft", "reward", "dpo") for layout in ("ddp", "fsdp")),
    ("sft qlora", "fsdp"),
    ("sft packed", "context"),
}
SLOW = {("sft", "deepspeed"), ("dpo", "all at once"), ("grpo", "fsdp"), ("ppo", "ddp")}
MARKS = dict.fromkeys(QUICK, ()) | dict.fromkeys(SLOW, pytest.mark.slow)
CASES = [
    pytest.param(method, layout, marks=MARKS.get((method, layout), pytest.mark.wide))
    for method in METHODS
    for layout in LAYOUTS
    if method not in ("ppo", "xpo", "nash_md", "ilql") or "strategy" not in LAYOUTS[layout]
]


def assert_same(folder, kind, settings, resources, given):
    settings = settings | {"trainer": SGD | settings.get("trainer", {}), "save_dtype": "float32"}
    alone = run(kind, settings, folder / "alone", **given)
    together = run_ranks(kind, settings, folder / "together", resources=resources, **given)
    assert gap(alone.out / "model", together.out / "model") < 1e-5
    assert largest_update(alone.out / "model", given["base"]) > 5e-5
    for metric in ("loss", "grad_norm"):
        assert together.curve(metric) == pytest.approx(alone.curve(metric), rel=1e-3, abs=1e-5)
    if kind == "reward":
        assert together.curve("min_reward") == pytest.approx(alone.curve("min_reward"), abs=1e-4)
    assert together.metrics.keys() == alone.metrics.keys()
    assert (alone.out / "model/config.json").read_text() == (together.out / "model/config.json").read_text()
    return together


def test_the_comparison_notices_a_lost_reshaped_or_broken_tensor():
    whole = {"a": torch.zeros(2), "b": torch.zeros(2)}
    lacking = {"a": torch.zeros(2)}
    for pair in ((whole, lacking), (lacking, whole)):
        with pytest.raises(AssertionError, match="only one model has"):
            tensor_gap(*pair)
    with pytest.raises(AssertionError, match="the shapes of b differ"):
        tensor_gap(whole, whole | {"b": torch.zeros(1)})
    assert np.isnan(tensor_gap(whole, whole | {"b": torch.full((2,), torch.nan)}))


@pytest.mark.parametrize(("method", "layout"), CASES)
def test_the_weights_are_those_of_one_process(tmp_path, inputs, method, layout):
    kind, settings = METHODS[method]
    together = assert_same(tmp_path, kind, settings, LAYOUTS[layout], inputs(kind))
    assert not together.reporter.said("plain forward pass")
    if layout == "fsdp" and "lora" not in settings:
        assert together.reporter.said("The first of 2 ranks holds 50% of the weights.")


def random_model(folder, tiny, name, dtype=torch.float32, **sizes):
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("config.json", "model.safetensors"))
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "vocab_size": 512} | sizes
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes), dtype=dtype).save_pretrained(folder)
    return folder


# It draws numbers in the first rank alone, which must not make the ranks shuffle differently.
NOISY_RED = """import torch
def red(completions):
    return [float("red" in c[0]["content"]) + 1e-3 * torch.rand(1).item() for c in completions]
"""
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)


@pytest.mark.wide
@pytest.mark.parametrize("layout", ["fsdp", "context"])
@pytest.mark.parametrize(
    ("name", "kind", "sizes"),
    [
        ("llama", "reward", GROUPED | {"dtype": torch.bfloat16}),
        ("mistral", "sft", GROUPED | {"sliding_window": 5}),
        ("mixtral", "sft", GROUPED | {"num_local_experts": 3}),
        ("gemma2", "dpo", GROUPED | {"head_dim": 8, "dtype": torch.bfloat16}),
        ("gpt2", "sft", NO_DROPOUT),
    ],
)
def test_other_architectures_with_three_heads(tmp_path, tiny, inputs, name, kind, sizes, layout):
    given = inputs(kind) | {"base": random_model(tmp_path / "base", tiny, name, **sizes)}
    settings = {"batch_size": 5, "trainer": {"router_aux_loss_coef": 0} if name == "mixtral" else {}}
    assert_same(tmp_path, kind, settings, LAYOUTS[layout], given)


@pytest.mark.slow
@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_files_decide_the_weights_whatever_type_the_config_names(tmp_path, tuned, inputs, is_mixed):
    edit_json((base := shutil.copytree(tuned, tmp_path / "base")) / "config.json", dtype="bfloat16")
    if is_mixed:
        weights = {
            name: x.bfloat16() if x.dim() == 2 else x for name, x in load_file(tuned / "model.safetensors").items()
        }
        save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert_same(tmp_path, "sft", {"batch_size": 5}, LAYOUTS["fsdp"], inputs("sft") | {"base": base})


@pytest.mark.slow
def test_a_plugins_own_weight_and_its_stop_reach_every_rank(tmp_path, inputs):
    settings, ran = {"batch_size": 7, "trainer": SGD | {"max_steps": 5, "learning_rate": 0.3}}, []
    for ranks in (1, 2):
        given = inputs("sft") | {"resources": {"devices": ranks}}
        ran.append(on_ranks(ranks, with_a_plugin, "sft", settings, tmp_path / str(ranks), given)[0])
    assert [one.metrics["steps"] for one in ran] == [3, 3]
    assert gap(*(one.out / "model" for one in ran)) < 1e-5


@pytest.mark.slow
def test_a_model_without_the_engine_is_sharded_and_refuses_context_parallelism(tmp_path, tiny, inputs):
    given = inputs("sft") | {"base": random_model(tmp_path / "base", tiny, "bloom")}
    assert assert_same(tmp_path, "sft", {"batch_size": 5}, LAYOUTS["fsdp"], given).reporter.said("plain forward pass")
    with pytest.raises(SettingError, match="context_parallel needs the engine"):
        run_ranks("sft", {}, tmp_path, resources=LAYOUTS["context"], **given)


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_grpo_learns_on_two_ranks(tmp_path, inputs, layout):
    reward_file(tmp_path, NOISY_RED)
    trainer = {"learning_rate": 3e-3, "num_generations": 4, "max_steps": 20}
    settings = {"rewards": ["rewards.py:red"], "generation": SHORT, "trainer": trainer}
    resources = LAYOUTS[layout] | {"micro_batch": None}
    rewards = run_ranks("grpo", settings, tmp_path, resources=resources, **inputs("grpo")).curve("reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "deepspeed"])
def test_the_guards_stop_every_strategy(tmp_path, inputs, layout):
    def train(name, **options):
        run_ranks("sft", {"trainer": SGD | options}, tmp_path / name, resources=LAYOUTS[layout], **inputs("sft"))

    with pytest.raises(BurnishError, match=r"is (nan|inf) at step"):
        train("wild", learning_rate=1e30, max_grad_norm=0)
    with pytest.raises(BurnishError, match="did not change the model"):
        train("still", learning_rate=1e-30)


def test_sampling_and_evaluating_share_their_rows(tmp_path, inputs):
    given = inputs("sample")
    for kind, settings in {
        "sample": {"limit": 9, "rewards": ["json_fields"], "generation": SHORT},
        "evaluate": {"limit": 5, "rewards": ["json_fields"], "generation": SHORT, "metrics": ["loss"]},
    }.items():
        alone = run(kind, settings, tmp_path / kind, **given)
        together = run_ranks(kind, settings, tmp_path / f"{kind}-2", resources={"devices": 2}, **given)
        assert together.answers == alone.answers
        # A rank reports each completion that it samples. The first has 5 of 9 prompts, or 3 of 5.
        assert 0 < together.reporter.details.count("completions") <= 0.6 * len(alone.answers)
        (folder,) = (tmp_path / f"{kind}-2").glob("cache/answers/*")
        assert len(Memo(folder / "answers.jsonl").known) == len(alone.answers)
    assert together.metrics["test"]["base"]["loss"] == pytest.approx(alone.metrics["test"]["base"]["loss"], rel=1e-5)


def test_ranks_are_dealt_as_many_distinct_tokens_each():
    system = list(range(100))
    rows = [[*system, 1, *[7] * 30], *([*system, 2 + index, *[8] * 9] for index in range(3))]
    assert partition([[np.array(row)] for row in rows], 2) == [[0], [1, 2, 3]]
    assert sorted(partition([[np.array(rows[0])]], 3)) == [[], [], [0]]
