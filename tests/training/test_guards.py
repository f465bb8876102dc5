"""Each test causes its fault for real."""

import math
import shutil

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file, save_file
from stage_runs import SHORT, Recorder, edit_json, painting_rows, run, store, turn
from torch.nn.modules.module import register_module_forward_hook
from transformers.models.llama.modeling_llama import LlamaForSequenceClassification, LlamaMLP

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import BurnishError, UserError
from burnish.system.storage import read_json, write_json

FEW = {"trainer": {"max_steps": 2, "learning_rate": 1e-3}}


def in_each_mlp(act):
    """Tamper with the output of every MLP, for as long as the result is open."""
    return register_module_forward_hook(
        lambda module, _, output: act(module, output) if isinstance(module, LlamaMLP) else None
    )


@pytest.mark.parametrize("packing", [False, True])
def test_batches_must_carry_the_labels_that_inspect_shows(tmp_path, tuned, requests_data, packing):
    settings = FEW | {"packing": packing}
    run("sft", settings, tmp_path, resources={"monitor_rows": 0}, base=tuned, data=requests_data)
    (cached,) = tmp_path.glob("cache/tokens/*/rows.arrow")
    table = pa.ipc.open_stream(cached.read_bytes()).read_all()
    cached.unlink()
    with pa.ipc.new_stream(cached, table.schema) as writer:
        writer.write_table(table.set_column(1, "labels", table["input_ids"]))
    with pytest.raises(BurnishError, match="labels that `burnish inspect` shows"):
        run("sft", settings, tmp_path, base=tuned, data=requests_data)


def test_dpo_starts_at_ln_2_after_a_lora_stage(tmp_path, tuned, pairs_data):
    settings = {"lora": True, "trainer": {"learning_rate": 1e-2}}
    first = run("dpo", settings, tmp_path / "first", base=tuned, data=pairs_data)
    second = run("dpo", settings, tmp_path / "second", base=first.out / "model", data=pairs_data)
    assert first.curve("loss")[-1] < 0.6
    assert second.curve("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert second.curve("rewards/margins")[0] == pytest.approx(0, abs=1e-5)


def test_the_reference_is_computed_once_and_must_be_the_input_model(tmp_path, tuned, pairs_data):
    def reference_passes(beta):
        details = []
        reporter = Recorder(on_progress=lambda done, total, detail: details.append(detail))
        run(
            "dpo",
            {"trainer": {"max_steps": 1, "beta": beta}},
            tmp_path,
            reporter=reporter,
            base=tuned,
            data=pairs_data,
        )
        return details.count("reference")

    assert reference_passes(0.1) > 0
    assert reference_passes(0.2) == 0
    (cached,) = tmp_path.glob("cache/reference/*.json")
    write_json(cached, [[chosen - 0.1, rejected] for chosen, rejected in read_json(cached)])
    with pytest.raises(BurnishError, match="The reference is not the stage's input model"):
        reference_passes(0.3)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (
            {"target_modules": ["q_proj", "v_prj"]},
            "lora.target_modules names v_prj, which matches no module.*v_proj",
        ),
        ({"target_modules": "nothing.*"}, "PEFT refuses for this model"),
        (
            {"init_lora_weights": False},
            "differ from the stage's input before any training, with the adapter on",
        ),
        ({"init_lora_weights": "pissa"}, "with the adapter off"),
    ],
)
def test_lora_must_match_the_model_and_start_from_it(tmp_path, tuned, pairs_data, lora, message):
    with pytest.raises(UserError, match=message):
        run("dpo", FEW | {"lora": lora}, tmp_path, base=tuned, data=pairs_data)


def test_a_loss_that_is_not_finite_stops_training(tmp_path, tuned, requests_data):
    with pytest.raises(BurnishError, match=r"The loss is (nan|inf) at step [23]"):
        run("sft", {"trainer": {"learning_rate": 1e38, "warmup_steps": 0}}, tmp_path, base=tuned, data=requests_data)


@pytest.mark.parametrize("max_grad_norm", [0, 1])
def test_a_gradient_that_is_not_finite_stops_training(tmp_path, tuned, requests_data, max_grad_norm):
    # The square root of 0 adds nothing to the loss, and has no finite slope.
    with (
        in_each_mlp(lambda module, output: output + (output * 0).sqrt() if module.training else None),
        pytest.raises(BurnishError, match="The gradient is nan at step 1"),
    ):
        run("sft", {"trainer": {"max_grad_norm": max_grad_norm}}, tmp_path, base=tuned, data=requests_data)


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(tmp_path, tuned, requests_data):
    def greedy_for_memory(most_tokens):
        return in_each_mlp(
            lambda module, output: (
                torch.empty(2**60 // 8) if module.training and output.shape[1] > most_tokens else None
            )
        )

    settings, given = (
        {"trainer": {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1}},
        {"base": tuned, "data": requests_data},
    )
    roomy = run("sft", settings, tmp_path / "roomy", **given)
    with greedy_for_memory(70):
        cramped = run("sft", settings, tmp_path / "cramped", **given)
    assert cramped.reporter.said("Out of memory on 8 rows at once")
    for figure in ("loss", "grad_norm", "mean_token_accuracy"):
        assert cramped.curve(figure) == pytest.approx(roomy.curve(figure), rel=1e-5)
    with greedy_for_memory(1), pytest.raises(BurnishError, match="Out of memory on one row"):
        run("sft", settings, tmp_path / "hopeless", **given)


@pytest.mark.parametrize(
    ("score", "generation", "message"),
    [
        ("1.0", SHORT, "no prompt had completions with different rewards"),
        ("len(c[0]['content'])", {"max_new_tokens": 2}, "every completion was cut off"),
    ],
)
def test_grpo_stops_when_it_has_long_had_nothing_to_learn_from(
    tmp_path, tuned, requests_data, score, generation, message
):
    (tmp_path / "flat.py").write_text(f"def score(completions, **_):\n    return [{score} for c in completions]\n")
    settings = {
        "rewards": ["flat.py:score"],
        "generation": generation,
        "batch_size": 1,
        "trainer": {"num_generations": 2, "top_k": 3},
    }
    with pytest.raises(BurnishError, match=message):
        run("grpo", settings, tmp_path, base=tuned, data=requests_data)


def test_an_unscored_answer_is_left_out_of_its_groups_baseline(tmp_path, tuned, requests_data):
    (tmp_path / "some.py").write_text(
        "def odd(completions, **_):\n    return [5.0 if i % 2 else None for i in range(len(completions))]\n"
        "def one(completions, **_):\n    return [1.0] * len(completions)\n"
        "def place(completions, **_):\n    return [0.001 * (i % 4 == 1) for i in range(len(completions))]\n"
    )
    settings = FEW | {
        "rewards": ["some.py:odd", "some.py:one", "some.py:place"],
        "generation": SHORT,
        "batch_size": 2,
    }
    ran = run("grpo", settings, tmp_path, base=tuned, data=requests_data)
    # Counted as 0, the missing scores would make the mean 3.5.
    assert ran.curve("reward") == pytest.approx([6.0005, 6.0005])
    assert ran.metrics["unscored"] == 16
    assert ran.reporter.said("16 completions are unscored, since odd gave no score")


def test_sampling_masks_and_metrics_share_the_stop_tokens(tmp_path, tuned, requests_data):
    """The tokenizer and the generation config both name a token with which the template does not end a turn."""
    base = shutil.copytree(tuned, tmp_path / "base")
    edit_json(base / "tokenizer_config.json", eos_token="<|pad|>")
    edit_json(base / "generation_config.json", eos_token_id=0)
    trainer = {"max_steps": 2, "learning_rate": 1e-3, "mask_truncated_completions": True}
    ran = run(
        "grpo",
        {"rewards": ["json_fields"], "generation": SHORT, "trainer": trainer},
        tmp_path,
        base=base,
        data=requests_data,
    )
    assert max(ran.curve("completions/clipped_ratio")) < 0.2
    assert set(read_json(ran.out / "model" / "generation_config.json")["eos_token_id"]) == {0, 2}


def test_a_reward_model_must_score_the_same_alone_and_in_a_batch(tmp_path, tuned, pairs_data):
    def count_padding(module, _args, output):
        if isinstance(module, LlamaForSequenceClassification):
            output.logits = output.logits + len(output.logits)

    with (
        register_module_forward_hook(count_padding),
        pytest.raises(BurnishError, match="differently alone and in a padded batch"),
    ):
        run("reward", FEW, tmp_path, base=tuned, data=pairs_data)


def test_training_that_changes_nothing_is_an_error(tmp_path, tuned, requests_data):
    with pytest.raises(BurnishError, match="Training did not change the model"):
        run("sft", {"trainer": {"max_steps": 1, "warmup_steps": 5}}, tmp_path, base=tuned, data=requests_data)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ".*(embed_tokens|q_proj)"}, "differ from the trained model's|no longer tied"),
        (
            {"modules_to_save": ["lm_head"], "ensure_weight_tying": False},
            "no longer tied|differ from the trained model's",
        ),
    ],
)
def test_a_merge_that_breaks_tied_embeddings_is_caught(tmp_path, tuned, requests_data, lora, message):
    with pytest.raises(BurnishError, match=message):
        run(
            "sft",
            {"lora": lora, "trainer": {"max_steps": 3, "learning_rate": 1e-2}},
            tmp_path,
            base=tuned,
            data=requests_data,
        )


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_saved_model_that_lacks_a_weight_is_caught(tmp_path, tuned, requests_data, monkeypatch):
    save = Encoder.save

    def save_and_drop(self, folder):
        save(self, folder)
        if folder == tmp_path / "out" / "model":  # and not the trial before training, which has no weights
            drop_a_weight(folder)

    monkeypatch.setattr(Encoder, "save", save_and_drop)
    with pytest.raises(BurnishError, match=r"The saved model does not load whole.*up_proj"):
        run("sft", FEW, tmp_path, base=tuned, data=requests_data)


def test_an_input_model_that_lacks_a_weight_is_refused(tmp_path, tuned, requests_data):
    drop_a_weight(base := shutil.copytree(tuned, tmp_path / "base"))
    with pytest.raises(UserError, match="lacks 1 of its weights"):
        run("sft", FEW, tmp_path, base=base, data=requests_data)


def test_nothing_is_merged_into_quantised_weights(tmp_path, tuned, requests_data):
    base = shutil.copytree(tuned, tmp_path / "base")
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(UserError, match="is quantised"):
        run("sft", FEW | {"lora": True}, tmp_path, base=base, data=requests_data)


def test_pickled_weights_are_refused(tmp_path, tuned, requests_data):
    base = shutil.copytree(tuned, tmp_path / "base")
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        run("sft", FEW, tmp_path, base=base, data=requests_data)


def test_a_models_own_code_does_not_run_unless_the_recipe_trusts_it(tmp_path, tuned, requests_data):
    base = shutil.copytree(tuned, tmp_path / "base")
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    edit_json(base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match="trust_remote_code"):
        run("sft", FEW, tmp_path, base=base, data=requests_data)
    assert not (tmp_path / "ran").exists()


def test_overlong_rows_are_dropped_and_counted(tmp_path, tuned):
    long = {"messages": [turn("user", "Paint the door " * 40), turn("assistant", "No.")]}
    data = store(tmp_path / "data", train=[long, *painting_rows()[:9]])
    ran = run("sft", FEW | {"max_length": 60}, tmp_path, base=tuned, data=data)
    assert (ran.metrics["rows"], ran.metrics["rows_dropped"]) == (9, 1)
    assert ran.reporter.said("Dropped 1 rows, each because it is longer than max_length (60)")


def test_many_rows_that_the_template_refuses_are_an_error(tmp_path, tuned, requests_data):
    picky = "{% if 'door' in messages | string %}{{ raise_exception('no doors') }}{% endif %}"
    (tmp_path / "picky.jinja").write_text(picky + (tuned / "chat_template.jinja").read_text())
    chat = ChatFormat(chat_template=str(tmp_path / "picky.jinja"))
    with pytest.raises(UserError, match=r"of its 104 rows cannot be encoded for base, most because .*no doors"):
        run("sft", FEW, tmp_path, chat=chat, base=tuned, data=requests_data)
