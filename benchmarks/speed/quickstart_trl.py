"""params/quickstart.yaml as a plain TRL script, with the same settings and numbers of rows.

    python benchmarks/speed/quickstart_trl.py params/quickstart/requests.jsonl

It saves each model, and has no validation during training, tracking, versioning, reports or checks of the data. From
burnish it takes the two rewards and the choice of oneDNN.
"""

import sys
from itertools import cycle, islice

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

from burnish.models.onednn import set_up_onednn
from burnish.scoring.builtin import json_fields, json_match

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What burnish's split of the 640 rows comes to, and how many of its 64 prompts give a pair.
VALIDATION, TEST, PAIRS = 68, 83, 51
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 8,
    "save_strategy": "no",
    "report_to": "none",
    "logging_strategy": "no",
}
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def lora(task="CAUSAL_LM"):
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)


def assistant(text):
    return [{"role": "assistant", "content": text}]


def train(trainer):
    trainer.train()
    model = trainer.model.merge_and_unload() if hasattr(trainer.model, "merge_and_unload") else trainer.model
    model.to(torch.bfloat16).save_pretrained(trainer.args.output_dir)
    tokenizer.save_pretrained(trainer.args.output_dir)


def generate(name, rows):
    model, texts = load(name), []
    for start in range(0, len(rows), 64):
        prompts = [row["prompt"] for row in rows[start : start + 64]]
        batch = tokenizer.apply_chat_template(
            prompts,
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        )
        made = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=32)
        texts += tokenizer.batch_decode(made[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return texts


def sample_pairs(rows):
    texts, pairs = generate("sft", [row for row in rows for _ in range(4)]), []
    for index, row in enumerate(rows):
        own = texts[4 * index : 4 * index + 4]
        ranked = sorted(zip(json_fields(list(map(assistant, own)), [row["solution"]] * 4), own, strict=True))
        (least, worst), (most, best) = ranked[0], ranked[-1]
        if most > least:
            pairs.append({"prompt": row["prompt"], "chosen": assistant(best), "rejected": assistant(worst)})
    # Chance decides how many prompts give a pair. Both sides must train on as many.
    return Dataset.from_list(list(islice(cycle(pairs), PAIRS)))


def main():
    set_up_onednn()
    set_seed(0)
    system = {"role": "system", "content": "Reply in JSON."}
    rows = [
        row
        | {"prompt": [system, {"role": "user", "content": row["prompt"]}], "completion": assistant(row["completion"])}
        for row in Dataset.from_json(sys.argv[1], keep_in_memory=True)
    ]
    held_out, rows = rows[: VALIDATION + TEST], rows[VALIDATION + TEST :]

    config = trl.SFTConfig("sft", learning_rate=3e-4, padding_free=True, max_length=None, **COMMON)
    train(trl.SFTTrainer(load(MODEL), config, train_dataset=Dataset.from_list(rows[:200])))

    pairs = sample_pairs(rows[200:264])
    scorer = AutoModelForSequenceClassification.from_pretrained("sft", dtype=torch.float32, num_labels=1)
    config = trl.RewardConfig("reward", learning_rate=1e-3, **COMMON)
    train(trl.RewardTrainer(scorer, config, train_dataset=pairs, peft_config=lora("SEQ_CLS")))
    config = trl.DPOConfig("dpo", learning_rate=3e-4, beta=0.1, **COMMON)
    train(trl.DPOTrainer(load("sft"), args=config, train_dataset=pairs, peft_config=lora()))

    config = trl.GRPOConfig(
        "grpo",
        learning_rate=5e-4,
        num_generations=4,
        max_completion_length=32,
        reward_weights=[1, 0.1],
        gradient_accumulation_steps=3,
        **COMMON,
    )
    rewards = [json_fields, AutoModelForSequenceClassification.from_pretrained("reward", dtype=torch.float32)]
    prompts = Dataset.from_list(rows[264:312]).remove_columns("completion")
    train(trl.GRPOTrainer(load("dpo"), rewards, config, prompts, peft_config=lora()))

    solutions = [row["solution"] for row in held_out]
    for name in (MODEL, "sft", "dpo", "grpo"):
        answers = list(map(assistant, generate(name, held_out)))
        means = [sum(reward(answers, solutions)) / len(answers) for reward in (json_match, json_fields)]
        print(f"{name}: json_match {means[0]:.3f}, json_fields {means[1]:.3f}")


if __name__ == "__main__":
    main()
