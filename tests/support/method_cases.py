"""The settings and measurements that the tests of the methods share between the CPU and a GPU."""

import pytest
import torch
from stage_runs import SHORT, Recorder, painting_pairs, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.core.watch import Watch
from burnish.errors import Interrupted

LORA = {"r": 8, "lora_alpha": 32}
# One layer learns more slowly than the whole model.
ONE_LAYER = {"learning_rate": 1e-2, "num_train_epochs": 8, "kl_coef": 0.01}
LIKES_RED = "def red(completions, **_):\n    return [float('red' in c[0]['content']) for c in completions]\n"

EPOCHS = {"learning_rate": 1e-3, "num_train_epochs": 3}
GRPO = {"rewards": ["json_fields"], "generation": SHORT, "limit": 12, "batch_size": 4}
METHODS = {
    "sft": ("sft", {"limit": 20, "trainer": EPOCHS}),
    "sft with lora": ("sft", {"limit": 20, "lora": {"lora_dropout": 0.1}, "trainer": EPOCHS}),
    "reward": ("reward", {"limit": 20, "trainer": EPOCHS}),
    "reward with lora": ("reward", {"limit": 20, "lora": True, "trainer": EPOCHS}),
    "dpo": ("dpo", {"limit": 20, "trainer": EPOCHS}),
    "dpo grouped by prompt": ("dpo", {"limit": 20, "group_by_prompt": True, "trainer": EPOCHS}),
    "dpo with lora": ("dpo", {"limit": 20, "lora": True, "trainer": EPOCHS}),
    "kto": ("kto", {"limit": 10, "trainer": EPOCHS}),
    "orpo": ("orpo", {"limit": 20, "trainer": EPOCHS}),
    "bco": ("bco", {"limit": 10, "trainer": EPOCHS}),
    "dpo with a synced reference": (
        "dpo",
        {"limit": 20, "trainer": EPOCHS | {"sync_ref_model": True, "ref_model_sync_steps": 2}},
    ),
    "rloo": ("rloo", GRPO | {"trainer": EPOCHS}),
    "distill": ("distill", {"teacher": "tiny", "generation": SHORT, "limit": 12, "batch_size": 4, "trainer": EPOCHS}),
    "online_dpo": ("online_dpo", GRPO | {"trainer": EPOCHS}),
    "ppo, reusing answers": ("ppo", GRPO | {"train_layers": 1, "trainer": EPOCHS | {"num_iterations": 3}}),
    "xpo": ("xpo", GRPO | {"trainer": EPOCHS}),
    "nash_md with lora": ("nash_md", GRPO | {"lora": True, "trainer": EPOCHS}),
    "sft with bema": ("sft", {"limit": 20, "bema": True, "trainer": EPOCHS}),
    "grpo with chosen groups": (
        "grpo",
        GRPO
        | {
            "dynamic_sampling": {"refills": 1, "skip_after": 1},
            "replay_buffer": 4,
            "trainer": EPOCHS | {"num_generations": 2},
        },
    ),
    "grpo with a reference": ("grpo", GRPO | {"trainer": EPOCHS | {"beta": 0.1}}),
    "grpo with lora, reusing answers": (
        "grpo",
        GRPO | {"lora": True, "trainer": EPOCHS | {"beta": 0.1, "num_iterations": 3}},
    ),
}


def log_probs(folder, conversations):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer.apply_chat_template(one, return_tensors="pt")["input_ids"] for one in conversations]
    return torch.tensor([-model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in encoded])


def margin(folder):
    unseen = painting_pairs()[48:68]
    chosen, rejected = (log_probs(folder, [one["prompt"] + one[x] for one in unseen]) for x in ("chosen", "rejected"))
    return (chosen - rejected).mean()


def stopped_after(step, kind, settings, folder, **options):
    watch = Watch()
    reporter = Recorder(on_step=lambda done: done == step and watch.stop("Stopped by SIGTERM."))
    with pytest.raises(Interrupted, match="SIGTERM"):
        run(kind, settings, folder, watch=watch, reporter=reporter, **options)
