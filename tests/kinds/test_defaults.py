"""The settings that burnish chooses where a recipe leaves them out."""

import shutil

import pytest
from stage_runs import SHORT, context, edit_json, painting_rows, run, stage, store, turn

from burnish.kinds.defaults import DataSize, Defaults, choose
from burnish.system.storage import read_json

SFT = Defaults(rate=5e-5, warms_up=True, repeats=True)
LONG_RUN = DataSize(batches=5000)


def chosen(trainer=None, lora=None, width=2000, size=LONG_RUN):
    choices = choose(SFT, trainer or {}, lora, lambda: width, size)
    return {name.partition(".")[2]: choice.value for name, choice in choices.items()}


def test_a_long_run_gets_the_published_rates():
    assert chosen() == {"num_train_epochs": 1, "warmup_steps": 100, "learning_rate": 5e-5}
    assert chosen(lora={}, width=4096) == {
        "lora_alpha": 32,
        "num_train_epochs": 1,
        "warmup_steps": 100,
        "learning_rate": 2.9e-4,
    }


def test_the_rate_is_higher_for_a_short_run_and_lower_for_a_large_alpha():
    rates = [chosen({"max_steps": steps})["learning_rate"] for steps in (2, 50, 300, 1000, 9000)]
    assert rates[0] == rates[1] > rates[2] > rates[3] == rates[4]
    assert chosen(lora={"r": 64})["learning_rate"] == 5e-4
    assert chosen(lora={"lora_alpha": 128})["learning_rate"] == 2.5e-4
    assert chosen(lora={"r": 16, "use_rslora": True})["learning_rate"] == 2.5e-4


def test_few_rows_are_repeated_and_long_completions_less():
    epochs = [chosen(size=DataSize(*size))["num_train_epochs"] for size in ((5, 3), (5, 300), (100, 3), (400, 3))]
    assert epochs[0] > epochs[1] >= epochs[2] > epochs[3] == 1


def test_what_the_recipe_sets_or_makes_pointless_is_not_chosen():
    assert chosen({"learning_rate": 1, "max_steps": 5, "lr_scheduler_type": "constant"}, {"lora_alpha": 4}) == {}


def test_without_rows_only_what_does_not_depend_on_them_is_known():
    assert chosen(lora={}, size=None) == {
        "lora_alpha": 32,
        "num_train_epochs": None,
        "warmup_steps": None,
        "learning_rate": None,
    }
    assert chosen({"max_steps": 1000}, size=None) == {"warmup_steps": 100, "learning_rate": 5e-5}


@pytest.mark.parametrize(
    ("kind", "settings", "relied_on"),
    [
        ("sft", {"trainer": {"learning_rate": 1, "warmup_steps": 0, "num_train_epochs": 1}}, []),
        ("dpo", {"lora": True, "trainer": {"learning_rate": 1, "warmup_steps": 0}}, ["lora.lora_alpha"]),
        ("bco", {"trainer": {"learning_rate": 1, "warmup_steps": 0}}, ["trainer.baseline_decay"]),
        ("grpo", {"rewards": ["json_valid"], "trainer": {"learning_rate": 1}}, []),
        (
            "ppo",
            {"rewards": ["json_valid"]},
            ["trainer.learning_rate", "trainer.lam", "trainer.value_learning_rate"],
        ),
    ],
)
def test_a_stage_names_the_changed_defaults_that_it_relies_on(kind, settings, relied_on):
    assert list(stage(kind, settings).default_revisions()) == relied_on


def test_training_uses_the_values_that_check_shows(tmp_path, tiny, requests_data):
    sft = stage("sft", {"limit": 32, "lora": True, "trainer": {"weight_decay": "0.01"}})
    given = context(tmp_path, base=tiny, data=requests_data)
    estimate, result = sft.estimate_on_data(given), sft.run(given)
    settings = result.facts["settings"]
    assert settings == estimate.settings
    values = {name: setting["value"] for name, setting in settings.items()}

    rates = [step["learning_rate"] for step in read_json(given.out / "curves.json")]
    assert len(rates) == estimate.steps == 4 * values["trainer.num_train_epochs"] > 4
    assert rates.index(max(rates)) == values["trainer.warmup_steps"] > 0
    assert max(rates) == pytest.approx(values["trainer.learning_rate"])
    assert read_json(given.out / "adapter" / "adapter_config.json")["lora_alpha"] == values["lora.lora_alpha"] == 32
    assert f"for LoRA, a width of 48 and {len(rates)} steps" in settings["trainer.learning_rate"]["source"]
    assert settings["trainer.weight_decay"]["source"] == "the recipe"
    assert settings["trainer.max_grad_norm"] == {"value": 1.0, "source": "Transformers' default"}
    assert settings["lora.r"] == {"value": 8, "source": "PEFT's default"}


def test_ppos_value_head_learns_ten_times_as_fast_as_the_policy(tmp_path, tiny):
    def value_rate(**settings):
        ppo = stage("ppo", {"rewards": ["json_valid"], "trainer": {"learning_rate": 1e-5}} | settings)
        return ppo.with_choices(context(tmp_path, base=tiny).model("base"), LONG_RUN)[0].trainer["value_learning_rate"]

    assert value_rate() == value_rate(lora=True) == 1e-4
    assert value_rate(lora=True, value_model="reward") == 1e-5


def test_measuring_the_validation_loss_leaves_the_weights_alone(tmp_path, tiny, requests_data):
    settings = {"limit": 24, "lora": {"lora_dropout": 0.1}}
    given = {"base": tiny, "data": requests_data}
    monitored = run("sft", settings, tmp_path / "on", **given)
    plain = run("sft", settings, tmp_path / "off", resources={"monitor_rows": 0}, **given)
    assert monitored.weights == plain.weights
    assert monitored.reporter.points[0] == {"validation/loss": monitored.metrics["validation/initial_loss"]}
    assert monitored.metrics["validation/loss"] < monitored.metrics["validation/initial_loss"]
    assert "validation/loss" not in plain.metrics


def test_validation_rows_that_do_not_fit_do_not_stop_a_stage_that_asked_for_none(tmp_path, tiny):
    long_row = {"messages": [turn("user", "Paint " * 99), turn("assistant", "No.")]}
    data = store(tmp_path / "data", train=painting_rows()[:8], validation=[long_row])
    ran = run("sft", {"max_length": 64}, tmp_path, base=tiny, data=data)
    assert ran.reporter.said("The validation loss is not measured")


@pytest.mark.parametrize("kind", ["dpo", "kto", "cpo", "bco", "reward", "grpo", "rloo", "online_dpo", "distill"])
def test_a_models_dropout_is_off_and_stays_in_its_config(tmp_path, inputs, kind):
    given = inputs(kind)
    dropping = shutil.copytree(given["base"], tmp_path / "dropping")
    edit_json(dropping / "config.json", attention_dropout=0.3)
    settings = {"limit": 8, "trainer": {"learning_rate": 1e-3, "max_steps": 2}}
    if kind in ("grpo", "rloo", "online_dpo"):
        settings |= {"rewards": ["json_fields"], "generation": SHORT}
    if kind == "distill":
        settings |= {"teacher": "tiny", "generation": SHORT}
    plain = run(kind, settings, tmp_path / "a", **given)
    other = run(kind, settings, tmp_path / "b", **given | {"base": dropping})
    assert other.curve("grad_norm") == pytest.approx(plain.curve("grad_norm"), rel=1e-4)
    assert read_json(other.out / "model" / "config.json")["attention_dropout"] == 0.3


def test_the_reason_warns_of_an_optimiser_that_the_rule_is_not_for():
    def reason(optim):
        return choose(Defaults(5e-5), {"optim": optim}, None, lambda: 2000, DataSize(9))["trainer.learning_rate"].reason

    assert "AdamW" in reason("sgd") and "AdamW" not in reason("adamw_8bit")
