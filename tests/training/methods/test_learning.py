from statistics import fmean

import pytest
import torch
from peft import PeftModel
from stage_runs import CHAT, SHORT, painting_pairs, run, turn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

LORA = pytest.mark.parametrize("lora", [None, {"r": 8, "lora_alpha": 32}], ids=["full", "lora"])


def log_prob(folder, pairs, side):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = 0
    for pair in pairs:
        ids = tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_tensors="pt")["input_ids"]
        total -= model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    return total / len(pairs)


def test_an_sft_model_answers_through_plain_transformers(tuned):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), AutoTokenizer.from_pretrained(tuned)
    prompt = tokenizer.apply_chat_template(
        [turn("user", "Paint the door red.")], add_generation_prompt=True, return_tensors="pt"
    )
    assert CHAT.system in tokenizer.decode(prompt["input_ids"][0])
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :])
    assert answer.startswith('{"thing": "')
    assert answer.endswith('"}<|end|>')


@pytest.mark.parametrize(
    "settings",
    [{"lora": {"r": 8, "lora_alpha": 32}}, {"packing": True, "max_length": 100, "batch_size": 3}],
    ids=str,
)
def test_sft_lowers_the_loss(tmp_path, tiny, requests_data, settings):
    ran = run("sft", {"trainer": {"learning_rate": 1e-2}, **settings}, tmp_path, base=tiny, data=requests_data)
    assert ran.curve("loss")[-1] < ran.curve("loss")[0] - 0.3


@LORA
def test_a_reward_model_ranks_unseen_pairs(tmp_path, tuned, pairs_data, lora):
    settings = {"lora": lora, "trainer": {"learning_rate": 3e-3, "num_train_epochs": 4}}
    folder = run("reward", settings, tmp_path, base=tuned, data=pairs_data).out / "model"
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )

    def score(messages):
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()

    unseen = painting_pairs()[48:88]
    assert fmean(score(one["prompt"] + one["chosen"]) > score(one["prompt"] + one["rejected"]) for one in unseen) >= 0.9


@LORA
def test_dpo_widens_the_margin_on_unseen_pairs(tmp_path, tuned, pairs_data, lora):
    settings = {"lora": lora, "trainer": {"learning_rate": 2e-3, "num_train_epochs": 2}}
    folder = run("dpo", settings, tmp_path, base=tuned, data=pairs_data).out / "model"
    unseen = painting_pairs()[48:68]
    before, after = (log_prob(one, unseen, "chosen") - log_prob(one, unseen, "rejected") for one in (tuned, folder))
    assert after > before + 1


@LORA
def test_grpo_raises_the_reward(tmp_path, tuned, requests_data, lora):
    (tmp_path / "likes.py").write_text(
        "def red(completions, **_):\n    return [float('red' in c[0]['content']) for c in completions]\n"
    )
    settings = {
        "lora": lora,
        "rewards": ["likes.py:red"],
        "generation": SHORT,
        "trainer": {"learning_rate": 3e-3, "num_train_epochs": 2},
    }
    ran = run("grpo", settings, tmp_path, base=tuned, data=requests_data)
    assert fmean(ran.curve("reward")[-3:]) > fmean(ran.curve("reward")[:3]) + 0.15
    assert len(ran.answers) == 64


def test_the_adapter_on_the_input_model_is_the_merged_model(tmp_path, tuned, pairs_data):
    out = run("dpo", {"lora": True, "trainer": {"learning_rate": 1e-2}}, tmp_path, base=tuned, data=pairs_data).out
    ids = torch.arange(3, 40)[None]
    merged = AutoModelForCausalLM.from_pretrained(out / "model")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tuned), out / "adapter")
    assert torch.allclose(merged(ids).logits, adapted(ids).logits, atol=1e-4)
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


@pytest.mark.parametrize(("tied", "shared_prefix"), [(True, True), (False, True), (False, False)])
@LORA
def test_a_model_without_a_template_learns_its_new_tokens(tmp_path, tiny, requests_data, lora, tied, shared_prefix):
    bare, tokenizer = tmp_path / "bare", AutoTokenizer.from_pretrained(tiny)
    config = AutoModelForCausalLM.from_pretrained(tiny).config
    config.tie_word_embeddings = tied
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(bare)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(bare)

    settings = {"lora": lora, "trainer": {"learning_rate": 1e-2}}
    chat = CHAT.model_copy(update={"chat_template": "chatml"})
    given = {"resources": {"shared_prefix": shared_prefix}, "base": bare, "data": requests_data}
    folder = run("sft", settings, tmp_path, chat=chat, **given).out / "model"
    model, stop = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>"),
    )
    assert stop >= len(tokenizer)
    assert stop in model.generation_config.eos_token_id
    # New rows start at the mean of the old ones, which is near 0.
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert table.weight[stop].norm() > 0.1
