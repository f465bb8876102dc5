"""LLaMA-Factory's and ms-swift's side. It runs in their environment, and does what ./order.json says.

Each is started as its command line would start it. Its trainer then gets our tokens in place of its own.
"""

import json
import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import torch
import transformers
from meter import ANSWERS_EACH, LORA, OPTIMISER, Meter, Options, Task

IGNORED = -100


def sequence(input_ids: list[int], labels: list[int], prefix: str = "") -> dict:
    columns = {"input_ids": input_ids, "labels": labels, "attention_mask": [1] * len(input_ids)}
    return {prefix + name: values for name, values in columns.items()}


def encoded(row: dict) -> dict:
    """A row in the columns that both peers' collators read."""
    if "labels" in row:
        return sequence(row["input_ids"], row["labels"])
    prompt, columns = row.get("prompt_ids", []), {}
    for side in ("chosen", "rejected"):
        columns |= sequence(prompt + row[f"{side}_ids"], [IGNORED] * len(prompt) + row[f"{side}_ids"], f"{side}_")
    return columns


def common_settings(task: Task, options: Options) -> dict:
    return OPTIMISER | {
        "output_dir": "out",
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": task.examples // options.micro_batch,
        "lr_scheduler_type": "linear",
        "lora_rank": LORA["r"],
        "lora_alpha": LORA["lora_alpha"],
        "lora_dropout": 0.0,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "dataloader_num_workers": 0,
    }


def llama_factory(task: Task, options: Options):
    sys.modules["torchaudio"] = module_from_spec(ModuleSpec("torchaudio", None))  # imported, but only used for audio
    from datasets import Dataset, DatasetDict
    from llamafactory.train.tuner import run_exp

    rows = [encoded(row) | dict.fromkeys(("images", "videos", "audios")) for row in task.grouped_by_length()]
    DatasetDict(train=Dataset.from_list(rows)).save_to_disk("tokens")
    settings = common_settings(task, options) | {
        "model_name_or_path": task.model,
        "stage": {"reward": "rm"}.get(task.kind, task.kind),
        "finetuning_type": "lora" if task.has_lora else "full",
        "do_train": True,
        "template": "smollm2",
        "dataset": "tokens",
        "tokenized_path": "tokens",
        "cutoff_len": 8192,
        "disable_shuffling": True,
        "disable_gradient_checkpointing": True,
        "infer_dtype": "float32",
    }

    def adapt(trainer) -> None:
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            model.float()
        if task.kind == "reward":
            trainer.model.v_head.dropout = torch.nn.Identity()

    return lambda: run_exp(settings), adapt


def swift(task: Task, options: Options):
    from swift.pipelines import rlhf_main, sft_main
    from swift.rewards import ORM, orms

    with Path("rows.jsonl").open("w") as file:
        for record in task.records:
            row = {"messages": record.get("messages") or record["prompt"] + record["chosen"]}
            if "rejected" in record:
                row["rejected_response"] = record["rejected"][0]["content"]
            print(json.dumps(row), file=file)
    settings = common_settings(task, options) | {
        "model": task.model,
        "model_type": "llama",
        "template": "chatml",
        "check_model": False,
        "tuner_type": "lora" if task.has_lora else "full",
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
        "dataset": "rows.jsonl",
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
        "gradient_checkpointing": False,
    }
    if task.kind != "sft":
        settings["rlhf_type"] = {"reward": "rm"}.get(task.kind, task.kind)
    if task.kind == "grpo":
        settings |= {"num_generations": ANSWERS_EACH, "max_completion_length": task.max_new_tokens}
        settings |= {"reward_funcs": "known", "loss_type": "dapo", "beta": 0, "temperature": 1, "top_k": 0, "top_p": 1}
        if "qwen3_5" in Path(task.model, "config.json").read_text():
            settings["model_type"] = "qwen3"  # its loader for any causal model
    rollouts, rewards = iter(task.rollouts), iter(task.rewards)

    class Known(ORM):
        def __call__(self, completions, **_):
            return [next(rewards) for _ in completions]

    orms["known"] = Known

    def adapt(trainer) -> None:
        if task.kind == "reward":  # that trainer shuffles whatever the settings say
            trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(task.rows)
        if task.kind != "grpo":
            rows = map(encoded, task.grouped_by_length())
            unread = "attention_mask" if task.kind != "reward" else ("attention_mask", "labels")
            trainer.train_dataset = [{k: v for k, v in row.items() if not k.endswith(unread)} for row in rows]
            return
        generate = trainer._generate_completions

        def fixed(samples):
            samples = generate(samples)
            for sample in samples:
                sample.response_token_ids, sample.add_eos = [next(rollouts)], False
            return samples

        trainer._generate_completions = fixed

    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    return lambda: (sft_main if task.kind == "sft" else rlhf_main)(flags), adapt


def main() -> None:
    order = json.loads(Path("order.json").read_text())
    task, options = Task(**order["task"]), Options(**order["options"])
    onednn = runpy.run_path(order["onednn"])
    onednn["set_up_onednn"]()
    start, adapt = {"LLaMA-Factory": llama_factory, "ms-swift": swift}[options.peer](task, options)
    meter, train = Meter(task, order["gradient_file"]), transformers.Trainer.train

    def train_and_exit(trainer, *arguments, **settings):
        adapt(trainer)
        meter.watch(trainer)
        train(trainer, *arguments, **settings)
        Path("figures.json").write_text(json.dumps(meter.figures()))
        sys.exit()

    transformers.Trainer.train = train_and_exit
    start()


if __name__ == "__main__":
    main()
