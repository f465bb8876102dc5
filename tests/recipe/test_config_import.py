import json
import shutil
from pathlib import Path

import pytest
from stage_runs import ROOT, painting_pairs, reward_file

from burnish.recipe.document import parse_yaml
from burnish.system.storage import write_lines

AXOLOTL = {
    "base_model": "tiny",
    "datasets": [{"path": "pairs.jsonl", "ds_type": "json", "type": "chat_template.default", "split": "train"}],
    "val_set_size": 0.1,
    "sequence_len": 256,
    "micro_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "num_epochs": 2,
    "learning_rate": 2e-4,
    "warmup_ratio": 0.1,
    "wandb_project": None,
}
TRL = {
    "model_name_or_path": "tiny",
    "dataset_name": "pairs.jsonl",
    "per_device_train_batch_size": 16,
    "learning_rate": 2e-4,
}
GRPO = {"num_generations": 4, "max_completion_length": 32, "temperature": 0.7, "beta": 0.01}


@pytest.fixture
def imported(burnish, tiny, tmp_path, monkeypatch):
    # The same checks, without a new process for each.
    monkeypatch.setattr(
        "burnish.runner.dvc.plan.verify_stages",
        lambda graph, _: [one.stage.verify(Path.cwd()) for one in graph.recipe.entries.values()],
    )
    shutil.copytree(tiny, "tiny")
    write_lines(Path("pairs.jsonl"), painting_pairs())
    reward_file(tmp_path, "def short(completions):\n    return [len(one[0]['content']) < 9 for one in completions]\n")

    def call(config, name="theirs", *options):
        Path(f"{name}.yml").write_text(json.dumps(config))
        said = burnish("import", f"{name}.yml", *options)
        assert said.status == 0, said.err
        lost = [line.split(":")[0].strip() for line in said.out.splitlines() if line.startswith("  ")]
        return parse_yaml(Path(f"params/{name}.yaml").read_text()), lost

    return call


@pytest.mark.parametrize(
    ("kind", "config", "expected", "lost"),
    [
        (
            "sft",
            AXOLOTL
            | {
                "adapter": "qlora",
                "load_in_4bit": True,
                "lora_r": 4,
                "lora_target_linear": True,
                "sample_packing": True,
                "optimizer": "paged_adamw_8bit",
                "flash_attention": True,
                "output_dir": "x",
                "train_on_inputs": False,
            },
            {
                "lora": {"r": 4},
                "quantize": "nf4",
                "packing": True,
                "batch_size": 16,
                "max_length": 256,
                "trainer": {
                    "optim": "paged_adamw_8bit",
                    "lr_scheduler_type": "cosine",
                    "num_train_epochs": 2,
                    "learning_rate": 2e-4,
                    "warmup_steps": 0.1,
                },
            },
            ["output_dir", "flash_attention"],
        ),
        (
            "dpo",
            AXOLOTL | {"rl": "ipo", "rl_beta": 0.2, "early_stopping_patience": 2, "eval_steps": 5},
            {"validation": {"every": 5, "patience": 2, "keep": "best"}},
            [],
        ),
        ("kto", AXOLOTL | {"rl": "kto", "kto_desirable_weight": 1.5, "adapter": "lora"}, {"lora": True}, []),
        (
            "orpo",
            AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3, "gradient_checkpointing": True},
            {"resources": {"gradient_checkpointing": True}},
            [],
        ),
        (
            "grpo",
            AXOLOTL
            | {
                "rl": "grpo",
                "trl": GRPO
                | {"reward_funcs": ["gone.score", "rewards.short"], "reward_weights": [1, 0.5], "use_vllm": True},
            },
            {
                "batch_size": 4,
                "rewards": [{"name": "rewards.py:short", "weight": 0.5}],
                "generation": {"max_new_tokens": 32, "temperature": 0.7},
            },
            ["reward_funcs.gone.score", "use_vllm", "sequence_len"],
        ),
        (
            "dpo",
            TRL
            | {
                "use_peft": True,
                "lora_target_modules": ["q_proj"],
                "max_length": 200,
                "bf16": True,
                "loss_type": "hinge",
            },
            {
                "lora": {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": ["q_proj"]},
                "overlong": "truncate",
                "trainer": {"num_train_epochs": 3, "learning_rate": 2e-4, "warmup_steps": 0, "loss_type": "hinge"},
            },
            ["bf16"],
        ),
        ("sft", TRL | {"assistant_only_loss": False}, {"supervise": None}, []),
        (
            "grpo",
            TRL
            | {"reward_funcs": ["think_format_reward"], "gradient_accumulation_steps": 2, "steps_per_generation": 4},
            {
                "rewards": ["think_format"],
                "generation": {"max_new_tokens": 512},
                "trainer": {"num_train_epochs": 3, "learning_rate": 2e-4, "warmup_steps": 0, "steps_per_generation": 2},
            },
            [],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_imported_config_passes_check_and_lists_what_it_lost(burnish, imported, kind, config, expected, lost):
    recipe, listed = imported(config, f"my-{kind}")
    assert {name: recipe["stages"][kind].get(name) for name in expected} == expected
    assert sorted(listed) == sorted(lost)
    said = burnish("check", f"params/my-{kind}.yaml")
    assert said.status == 0, said.err


def test_hub_datasets_columns_and_roles(imported):
    dataset = {
        "path": "acme/chats",
        "name": "en",
        "split": "train[:10%]",
        "field_messages": "turns",
        "roles": {"user": ["human", "user"]},
        "shards": 4,
    }
    recipe, lost = imported(
        AXOLOTL
        | {
            "datasets": [dataset | {"type": "alpaca"}],
            "test_datasets": [{"path": "acme/more", "split": "test"}],
            "hf_token": "secret",
        }
    )
    assert recipe["stages"]["data"]["sources"] == [
        {
            "hub": "acme/chats",
            "config": "en",
            "split": "train[:10%]",
            "columns": {"messages": "turns"},
            "roles": {"human": "user"},
        },
        {"hub": "acme/more", "split": "test", "into": "validation"},
    ]
    assert lost == ["datasets.0.type", "datasets.0.shards", "hf_token"]
    assert "secret" not in Path("params/theirs.yaml").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TRL, "Say it with --kind"),
        (AXOLOTL | {"rl": "ebft"}, "cannot be imported"),
        ({"packing": True}, "names no model"),
        ([], "is not a config"),
        (AXOLOTL | {"datasets": ["a"]}, "has a value of a form"),
    ],
)
def test_what_cannot_be_imported_writes_nothing(burnish, imported, config, message):
    Path("theirs.yml").write_text(json.dumps(config))
    said = burnish("import", "theirs.yml")
    assert (said.status, message in said.err, list(Path("params").iterdir())) == (2, True, [])


def at(recipe, path):
    for key in path.split("."):
        recipe = recipe[int(key)] if key.isdigit() else recipe.get(key)
    return recipe


SOURCE = "stages.data.sources.0"
NOTES = {"hub": "example/orchard-notes", "data_files": ["pears.jsonl"], "split": "train[:2%]"}


@pytest.mark.parametrize(
    ("name", "expected", "lost"),
    [
        ("tf32.yml", {"stages.sft.trainer.tf32": None}, ["tf32"]),
        ("optimizer.yml", {"stages.sft.trainer.optim": None}, ["optimizer"]),
        (
            "batch_and_targets.yml",
            {"stages.sft.batch_size": 16, "stages.sft.lora.target_modules": ["all-linear", "embed_tokens"]},
            [],
        ),
        ("prm.yml", {"stages.prm.kind": "prm"}, []),
        (
            "dataset_mixture_dpo.yaml",
            {SOURCE: {"hub": "example/fruit-pairs", "split": "train"}},
            ["dataset_mixture.datasets.0.columns", "test_split_size"],
        ),
        (
            "grpo.yaml",
            {
                "stages.grpo.rewards": ["math_match", "think_format"],
                "system": "Think first, then answer.",
                f"{SOURCE}.columns": {"prompt": "task"},
            },
            [],
        ),
        ("reasoning_grpo.yaml", {"stages.grpo.rewards": ["math_match"]}, []),
        ("hub_subset.yml", {SOURCE: NOTES | {"columns": {"text": "body"}}, "chat_template": "qwen2_5"}, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_trainers_misread(burnish, imported, name, expected, lost):
    shutil.copytree(ROOT / "tests/recipe/configs", "configs")
    shutil.copytree("configs", ".", dirs_exist_ok=True)
    recipe, listed = imported(parse_yaml(Path(name).read_text()), Path(name).stem)
    assert ({path: at(recipe, path) for path in expected}, listed) == (expected, lost)
    if "path" in at(recipe, SOURCE):
        said = burnish("check", f"params/{Path(name).stem}.yaml")
        assert said.status == 0, said.err


def test_a_spelt_out_template_and_stop_tokens_are_carried_over(burnish, imported):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    recipe, lost = imported(TRL | {"chat_template": template, "eos_token": "<|done|>", "max_seq_length": 200})
    assert (Path(recipe["chat_template"]).read_text(), recipe["stop_tokens"], lost) == (template, ["<|done|>"], [])
    assert burnish("check", "params/theirs.yaml").status == 0


def test_a_llama_factory_config_finds_its_datasets(burnish, imported):
    rows = [{"turns": [{"from": "client", "value": f"Paint {n}"}], "good": "red", "bad": "no"} for n in range(20)]
    write_lines(Path("data/rows.jsonl"), rows)
    columns = {"messages": "turns", "chosen": "good", "rejected": "bad"}
    info = {"file_name": "rows.jsonl", "ranking": True, "columns": columns, "tags": {"user_tag": "client"}}
    Path("data/dataset_info.json").write_text(json.dumps({"mine": info}))
    config = {"model_name_or_path": "tiny", "stage": "dpo", "pref_loss": "simpo", "dataset": "mine", "max_samples": 16}
    recipe, lost = imported(config | {"lora_rank": 4, "cutoff_len": 200, "template": "qwen", "plot_loss": True})

    assert at(recipe, SOURCE) == {
        "path": "data/rows.jsonl",
        "columns": columns,
        "roles": {"client": "user"},
        "limit": 16,
    }
    assert at(recipe, "stages.cpo.lora") == {"r": 4, "lora_alpha": 8, "lora_dropout": 0}
    assert (at(recipe, "stages.cpo.trainer.loss_type"), recipe["chat_template"], lost) == (
        "simpo",
        "qwen2_5",
        ["plot_loss"],
    )
    said = burnish("check", "params/theirs.yaml")
    assert said.status == 0, said.err


def test_a_llama_factory_dataset_keeps_its_images_and_lists_what_it_loses(imported):
    columns = {"messages": "turns", "images": "photos", "videos": "clips"}
    info = {"hf_hub_url": "org/rows", "ms_hub_url": "org/copy", "columns": columns}
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps({"mine": info}))
    recipe, lost = imported({"model_name_or_path": "tiny", "stage": "sft", "dataset": "mine"})
    assert at(recipe, SOURCE)["columns"] == {"messages": "turns", "images": "photos"}
    assert sorted(lost) == ["dataset_info.mine.columns.videos", "dataset_info.mine.ms_hub_url"]
