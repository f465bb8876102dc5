"""Our trainers against TRL's own, which pad, accumulate evenly and keep a reference model."""

from contextlib import ExitStack

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from stage_runs import ROOT, SHORT, context, painting_pairs, painting_rows, stage, store, turn
from two_steps import PLAIN, TWO_STEPS, assert_same, fresh_model, trained

from burnish.data.tokenization.dataset import encode_split
from burnish.engine.log_probs import summarise
from burnish.scoring.builtin import json_fields
from burnish.training.methods.orpo_cpo import CPOConfig, CPOTrainer, ORPOConfig, ORPOTrainer
from burnish.training.rl.rollouts import prompt_dataset
from burnish.training.train import build_trainer

VARIANTS = {
    "full": (None, {}),
    "uneven micro-batches": (None, {"micro_batch": 3}),
    "lora": ({"r": 4}, {"micro_batch": 3}),
    "checkpointing": (None, {"gradient_checkpointing": True}),
    "without the engine": (None, {"micro_batch": 3, "shared_prefix": False}),
}


def our_steps(kind, job, dataset, prepare=None, **arguments):
    method = kind.method()
    trainer = build_trainer(job, method, fresh_model(job, method.model_head), dataset, **arguments)
    with ExitStack() as undo:
        trainer.set_up(job, undo)
        if prepare:
            prepare(trainer)
        steps = trained(trainer)
    assert (trainer.engine is not None and trainer.engine.distinct_tokens > 0) == job.resources.shared_prefix
    return steps


def their_steps(trainer_class, config, job, dataset, head="language", **arguments):
    task = "CAUSAL_LM" if head == "language" else "SEQ_CLS"
    lora = job.lora and LoraConfig(task_type=task, target_modules="all-linear", **job.lora)
    model, tokenizer = fresh_model(job, head), job.encoder.tokenizer
    return trained(
        trainer_class(
            model,
            args=config,
            train_dataset=dataset,
            processing_class=tokenizer,
            peft_config=lora,
            **arguments,
        )
    )


def offline(name, tmp_path, model, rows, variant, options=None, packing=None):
    lora, resources = VARIANTS[variant]
    given = context(tmp_path, resources=resources, base=model, data=store(tmp_path / "data", train=rows))
    kind = stage(name, {"lora": lora})
    encoded = encode_split(
        given.path("data"),
        "train",
        kind.job(given).encoder,
        token_format=kind.token_format,
        cache=given.cache,
        max_length=120,
        packing=packing,
    )
    kind = stage(name, {"lora": lora, "batch_size": encoded.rows, "trainer": TWO_STEPS | (options or {})})
    job = kind.job(given)
    return job, encoded, our_steps(kind, job, encoded.dataset(), **kind.trainer_arguments(encoded))


def uneven_chats():
    rows = painting_rows()
    return [{"messages": [message for row in rows[i : i + 1 + i % 3] for message in row["messages"]]} for i in range(8)]


@pytest.mark.parametrize("packing", [None, "bfd"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_sft(tmp_path, tuned, variant, packing):
    job, encoded, ours = offline("sft", tmp_path, tuned, uneven_chats(), variant, packing=packing)
    assert (encoded.rows < 8) == bool(packing)
    config = trl.SFTConfig(
        str(tmp_path),
        per_device_train_batch_size=-(-encoded.rows // 2),
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        **TWO_STEPS | PLAIN,
    )
    assert_same(ours, their_steps(trl.SFTTrainer, config, job, encoded.dataset()))


@pytest.mark.parametrize("variant", VARIANTS)
def test_reward(tmp_path, tuned, variant):
    job, _, ours = offline("reward", tmp_path, tuned, painting_pairs()[:8], variant)
    config = trl.RewardConfig(str(tmp_path), per_device_train_batch_size=4, **TWO_STEPS | PLAIN)
    texts = Dataset.from_list(painting_pairs()[:8])
    assert_same(ours, their_steps(trl.RewardTrainer, config, job, texts, "new_score"))


class TokenisedDpo(trl.DPOTrainer):
    """TRL's tokens would go on past the stop token, to the newline that the template puts after it."""

    def _prepare_dataset(self, dataset, *_):
        return dataset


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
DPO_LOSSES = [
    *({"loss_type": name} for name in ("hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")),
    *({"loss_type": name} for name in ("discopop", "sigmoid_norm", "aot", "aot_unpaired")),
    *({"loss_type": name, "label_smoothing": 0.1} for name in ("exo_pair", "robust", "udpo")),
    {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
    SYNCED,
    {"use_weighting": True, "ld_alpha": 0.5, "f_divergence_type": "js_divergence"},
]


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *((variant, {}) for variant in VARIANTS),
        *(("uneven micro-batches", options) for options in DPO_LOSSES),
    ],
    ids=str,
)
def test_dpo(tmp_path, tuned, variant, options):
    is_whole = options.get("loss_type") in ("aot", "aot_unpaired", ["sigmoid", "sft"])
    # The squared losses start large.
    options = options | ({"learning_rate": 1e-4} if options.get("loss_type") in ("ipo", "sppo_hard") else {})
    job, encoded, ours = offline("dpo", tmp_path, tuned, painting_pairs()[:8], variant, options)
    assert job.reporter.said("runs whole") == is_whole
    batches = {
        "per_device_train_batch_size": 8 if is_whole else 4,
        "gradient_accumulation_steps": 1 if is_whole else 2,
    }
    loss = {"loss_type": [options["loss_type"]]} if isinstance(options.get("loss_type"), str) else {}
    config = trl.DPOConfig(str(tmp_path), **TWO_STEPS | PLAIN | options | loss | batches)
    assert_same(ours, their_steps(TokenisedDpo, config, job, encoded.dataset()))


class TokenisedKto(trl.KTOTrainer):
    """TRL's own shuffle and borrowed answers, with our tokens in place of its texts' own."""

    def _prepare_dataset(self, dataset, *arguments):
        texts = [
            {"prompt": "a", "completion": "b", "label": bool(flag), "row": row}
            for row, (flag,) in enumerate(dataset["is_good"])
        ]
        order = list(super()._prepare_dataset(Dataset.from_list(texts), *arguments)["row"])
        rows = [dataset[row] | {"label": texts[row]["label"]} for row in order]
        borrowed = [
            {"KL_completion_ids": rows[index - 1]["completion_ids"]} if self.calculate_KL else {}
            for index in range(len(rows))
        ]
        return Dataset.from_list([row | other for row, other in zip(rows, borrowed, strict=True)])


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *((variant, {"undesirable_weight": 0.5}) for variant in VARIANTS),
        ("uneven micro-batches", {"loss_type": "apo_zero_unpaired"}),
    ],
    ids=str,
)
def test_kto(tmp_path, tuned, variant, options):
    # Only borrowed answers that are good make the baseline rise above 0.
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index > 0}
        for index, pair in enumerate(painting_pairs()[:8])
    ]
    job, encoded, ours = offline("kto", tmp_path, tuned, rows, variant, options)
    whole = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    config = trl.KTOConfig(str(tmp_path), **TWO_STEPS | PLAIN | options | whole)
    assert_same(ours, their_steps(TokenisedKto, config, job, encoded.dataset()))


class Tokenised:
    def tokenize_row(self, row, model=None):
        tokens = {"prompt_input_ids": row["prompt_ids"], "prompt_attention_mask": [1] * len(row["prompt_ids"])}
        for side in ("chosen", "rejected"):
            ids, labels = row["prompt_ids"] + row[f"{side}_ids"], [-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]
            tokens |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids), f"{side}_labels": labels}
        return tokens


@pytest.mark.parametrize(
    ("name", "variant", "options"),
    [
        *((name, variant, {}) for name in ("orpo", "cpo") for variant in VARIANTS),
        ("cpo", "uneven micro-batches", {"loss_type": "simpo", "cpo_alpha": 0}),
    ],
    ids=str,
)
def test_without_a_reference(tmp_path, tuned, name, variant, options):
    config, trainer = {"orpo": (ORPOConfig, ORPOTrainer), "cpo": (CPOConfig, CPOTrainer)}[name]
    job, encoded, ours = offline(name, tmp_path, tuned, painting_pairs()[:8], variant, options | {"beta": 0.5})
    whole = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "remove_unused_columns": False}
    config = config(str(tmp_path), beta=0.5, **TWO_STEPS | PLAIN | whole | options)
    rows = Dataset.from_list([row | dict.fromkeys(("prompt", "chosen", "rejected"), "") for row in encoded.dataset()])
    assert_same(ours, their_steps(type("Theirs", (Tokenised, trainer), {}), config, job, rows))


GRPO_OPTIONS = [
    *({"loss_type": name} for name in ("grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo")),
    {"beta": 0.5},
    {"num_iterations": 2},
    {"temperature": 0.7},
    {"entropy_coef": 0.1},
    {"beta": 0.5, **SYNCED},
    # GSPO, DAPO and Dr. GRPO, as docs/reference/methods.md has them.
    {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2, "epsilon": 3e-4},
    {"epsilon_high": 0.28, "mask_truncated_completions": True, "num_iterations": 2},
    {"loss_type": "dr_grpo", "scale_rewards": "none"},
]


def online(name, tmp_path, model, variant, settings, answers, **inputs):
    """`answers` gives the texts that stand for the samples, from the index of a prompt and all the solutions."""
    lora, resources = VARIANTS[variant]
    data = store(tmp_path / "data", train=painting_rows()[:4])
    given = context(tmp_path, resources=resources, base=model, data=data, **inputs)
    kind = stage(name, {"lora": lora, "batch_size": 4, "generation": SHORT, **settings})
    job = kind.job(given)
    prompts = kind.prompts(given, "base", job.encoder)
    solutions = [prompt.row["solution"] for prompt in prompts]
    rollouts = {
        tuple(prompt.token_ids): [
            job.encoder.tokenizer.encode(x) + job.encoder.stop_ids[:1] for x in answers(i, solutions)
        ]
        for i, prompt in enumerate(prompts)
    }

    def sample(prompt_ids):
        left = {ids: iter(group) for ids, group in rollouts.items()}
        return [next(left[tuple(ids)]) for ids in prompt_ids]

    def fix_rollouts(trainer):
        trainer.rollouts.sampler = lambda requests, _: sample([request[0] for request in requests])

    ours = our_steps(kind, job, prompt_dataset(prompts), fix_rollouts, **kind.trainer_arguments(given, job, prompts))
    rows = [
        {"prompt": [turn("user", one.row["prompt"][0]["content"])], "solution": one.row["solution"]} for one in prompts
    ]
    return job, Dataset.from_list(rows), sample, ours


def groups_of_four(index, solutions):
    """The first group's answers tie, so it has no advantage and no backward pass of ours."""
    one = solutions[index]
    return [one] * 4 if index == 0 else [one, one[:9], solutions[0], "{}"]


@pytest.mark.parametrize(
    ("name", "variant", "options"),
    [
        *((name, variant, {}) for name in ("grpo", "rloo") for variant in VARIANTS),
        *(("grpo", "uneven micro-batches", options) for options in GRPO_OPTIONS),
        ("grpo", "lora", {"beta": 0.5}),
        ("rloo", "uneven micro-batches", {"num_iterations": 2, "beta": 0, "normalize_advantages": True}),
    ],
    ids=str,
)
def test_groups_on_fixed_rollouts(tmp_path, tuned, name, variant, options):
    options = TWO_STEPS | {"num_generations": 4, "shuffle_dataset": False} | options
    options |= {"learning_rate": 2e-3} if name == "rloo" else {}  # its loss is a sum over an answer's tokens
    settings = {"trainer": options, "rewards": ["json_fields"]}
    job, dataset, sample, ours = online(name, tmp_path, tuned, variant, settings, groups_of_four)

    class FixedRollouts(getattr(trl, f"{name.upper()}Trainer")):
        def _generate_single_turn(self, prompt_ids, *_):
            return (sample(prompt_ids), None, None) if name == "grpo" else sample(prompt_ids)

    # These are means over a micro-batch in TRL, so only its whole batch is the same loss.
    parts = 1 if options.get("loss_type") == "bnpo" or "entropy_coef" in options else 2
    batches = {"per_device_train_batch_size": 16 // parts, "gradient_accumulation_steps": parts}
    config = getattr(trl, f"{name.upper()}Config")(
        str(tmp_path), max_completion_length=SHORT["max_new_tokens"], **PLAIN | options | batches
    )
    assert_same(ours, their_steps(FixedRollouts, config, job, dataset, reward_funcs=json_fields))


@pytest.mark.parametrize("variant", VARIANTS)
def test_online_dpo_is_dpo_on_the_pairs_that_do_not_tie(tmp_path, tuned, variant):
    def answers(index, solutions):
        return [[solutions[index]] * 2, ["{}", solutions[index]], [solutions[index], "{}"]][min(index, 2)]

    settings = {"trainer": TWO_STEPS, "rewards": ["json_fields"]}
    job, dataset, sample, ours = online("online_dpo", tmp_path, tuned, variant, settings, answers)
    pairs = []
    for index in (1, 2, 3):
        prompt = job.encoder.prompt(dataset[index])
        chosen, rejected = sample([prompt] * 2)[:: -1 if index == 1 else 1]
        pairs.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    config = trl.DPOConfig(str(tmp_path), **TWO_STEPS | PLAIN | {"gradient_accumulation_steps": 1})
    assert_same(ours, their_steps(TokenisedDpo, config, job, Dataset.from_list(pairs)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_distill(tmp_path, tiny, tuned, variant):
    settings = {"trainer": TWO_STEPS | {"beta": 0.5}, "teacher": "teacher"}
    job, dataset, sample, ours = online(
        "distill", tmp_path, tiny, variant, settings, lambda i, texts: [texts[i][: 9 + 4 * i]], teacher=tuned
    )

    class FixedRollouts(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return sample(prompt_ids)

    config = trl.DistillationConfig(str(tmp_path), beta=0.5, per_device_train_batch_size=2, **TWO_STEPS | PLAIN)
    assert_same(ours, their_steps(FixedRollouts, config, job, dataset, teacher_model=str(tuned)))


def test_one_file_imports_trls_experimental_package():
    files = [file for folder in ("src", "tasks", "flows") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if "from trl.experimental" in file.read_text()] == ["orpo_cpo.py"]


@pytest.mark.parametrize("differentiable", [(), ("entropy",)])
def test_a_peaked_distribution_over_a_real_vocabulary_loses_no_precision(differentiable):
    logits = torch.randn(4, 50_000, generator=torch.Generator().manual_seed(0))
    logits[:, :4] += 18 * torch.eye(4)
    rows = targets = torch.arange(4)
    exact = logits.double().requires_grad_()
    exact.log_softmax(dim=1)[rows, targets].sum().backward()
    summarise(logits.requires_grad_() * 1, rows, targets, ("entropy",), differentiable)["log_probs"].sum().backward()
    assert (logits.grad - exact.grad).abs().max() < 2e-6
