"""Our trainers on image tokens and cached features, against TRL's own on the processor's pixels."""

import copy
from contextlib import ExitStack
from io import BytesIO

import pytest
import torch
import trl
from datasets import Dataset
from pictures import ON_ENGINE, asking, picture, saying, stored
from PIL import Image
from stage_runs import context, stage
from transformers import AutoModelForImageTextToText
from two_steps import PLAIN, TWO_STEPS, assert_same, fresh_model, trained

from burnish.data.tokenization.chat import ChatFormat
from burnish.kinds.training import encode_rows
from burnish.models.placement import backbone_of
from burnish.models.vision import image_inputs_of
from burnish.training.rl.rollouts import prompt_dataset
from burnish.training.train import build_trainer

RED, GREEN, WIDE = picture("r"), picture("g"), picture("b", size=(40, 16))
# The same picture with two questions, the same question with two pictures, and two pictures in one row.
PROMPTS = [asking("what is it?", RED), asking("the city?", RED), asking("what is it?", GREEN), asking("two", WIDE, RED)]
ANSWERS = ["hello there", "one", "the weather in 2024", "twice"]


def our_steps(kind, settings, tmp_path, model, rows, prepare=None):
    given = context(tmp_path, chat=ChatFormat(), base=model, data=stored(tmp_path / "data", train=rows))
    kind = stage(kind, settings)
    job, method = kind.job(given), kind.method()
    if hasattr(kind, "token_format"):
        encoded, _ = encode_rows(kind, given, job.encoder)
        dataset, arguments = encoded.dataset(), kind.trainer_arguments(encoded)
    else:
        prompts = kind.prompts(given, "base", job.encoder)
        dataset, arguments = prompt_dataset(prompts), kind.trainer_arguments(given, job, prompts)
    model = fresh_model(job, "language")
    if kind.train_vision:
        image_inputs_of(model).train_tower()
    trainer = build_trainer(job, method, model, dataset, **arguments)
    with ExitStack() as undo:
        trainer.set_up(job, undo)
        if prepare:
            prepare(trainer)
        return trained(trainer), trainer.engine is not None


def their_model(folder, trains_vision=False):
    model = AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(trains_vision)
    for part in (backbone_of(model), model.get_output_embeddings()):
        part.requires_grad_(True)
    return model


def their_rows(**sides):
    def parts(text, images=0):
        return [{"type": "image", "text": None}] * images + [{"type": "text", "text": text}]

    rows = []
    for index, turn in enumerate(PROMPTS):
        question = parts(turn["content"].replace("<image>", ""), len(turn["images"]))
        row = {"prompt": [{"role": "user", "content": question}]}
        row |= {name: [{"role": "assistant", "content": parts(texts[index])}] for name, texts in sides.items()}
        rows.append(row | {"images": [Image.open(BytesIO(content)) for content in turn["images"]]})
    return Dataset.from_list(rows)


WHOLE = TWO_STEPS | PLAIN | {"gradient_accumulation_steps": 1}


@pytest.mark.parametrize(("name", "trains_vision"), [*((name, False) for name in ON_ENGINE), ("idefics3", True)])
def test_sft(tmp_path, seeing, name, trains_vision):
    folder, processor = seeing(name)
    rows = [{"messages": [turn, saying(text)]} for turn, text in zip(PROMPTS, ANSWERS, strict=True)]
    settings = {"batch_size": 4, "trainer": TWO_STEPS, "train_vision": trains_vision}
    ours, is_on_engine = our_steps("sft", settings, tmp_path, folder, rows)
    assert is_on_engine == ON_ENGINE[name]
    config = trl.SFTConfig(str(tmp_path), per_device_train_batch_size=4, max_length=None, **WHOLE)
    model, data = their_model(folder, trains_vision), their_rows(completion=ANSWERS)
    assert_same(ours, trained(trl.SFTTrainer(model, config, train_dataset=data, processing_class=processor)))


@pytest.mark.parametrize("name", ON_ENGINE)
def test_dpo(tmp_path, seeing, name):
    folder, processor = seeing(name)
    sides = {"chosen": ANSWERS, "rejected": ANSWERS[::-1]}
    rows = [
        {"prompt": [turn], **{side: [saying(texts[index])] for side, texts in sides.items()}}
        for index, turn in enumerate(PROMPTS)
    ]
    ours, _ = our_steps("dpo", {"batch_size": 4, "trainer": TWO_STEPS}, tmp_path, folder, rows)
    config = trl.DPOConfig(str(tmp_path), per_device_train_batch_size=4, max_length=None, **WHOLE)
    theirs = trl.DPOTrainer(
        their_model(folder), their_model(folder), config, train_dataset=their_rows(**sides), processing_class=processor
    )
    assert_same(ours, trained(theirs))


@pytest.mark.parametrize("name", ON_ENGINE)
def test_grpo(tmp_path, seeing, name):
    folder, processor = seeing(name)
    texts = [text for answer in ANSWERS for text in (answer, "the user")]
    completions = [processor.tokenizer.encode(f"{text}<|close|>") for text in texts]

    def fix_rollouts(trainer):
        trainer._generate_single_turn = lambda *_: (completions, None, None)
        return trainer

    def reward(completions, **_):
        return [float("user" in str(completion)) for completion in completions]

    options = {"num_generations": 2, "shuffle_dataset": False, "beta": 0.1}
    settings = {"rewards": [{"name": "regex", "args": {"pattern": "user"}}], "trainer": TWO_STEPS | options}
    rows = [{"prompt": [turn]} for turn in PROMPTS]
    ours, _ = our_steps("grpo", settings | {"batch_size": 4}, tmp_path, folder, rows, fix_rollouts)
    config = trl.GRPOConfig(str(tmp_path), per_device_train_batch_size=8, **options | WHOLE)
    padded_left = copy.deepcopy(processor)  # as TRL asks
    padded_left.tokenizer.padding_side = "left"
    theirs = trl.GRPOTrainer(their_model(folder), reward, config, their_rows(), processing_class=padded_left)
    assert_same(ours, trained(fix_rollouts(theirs)))


@pytest.mark.parametrize("name", ON_ENGINE)
def test_the_sampler_gives_the_completions_of_generate(tmp_path, seeing, name):
    folder, processor = seeing(name)
    data = stored(tmp_path / "data", test=[{"prompt": [turn]} for turn in PROMPTS])
    settings = {"models": ["base"], "metrics": ["length"], "splits": ["test"], "generation": {"max_new_tokens": 6}}
    lines = stage("evaluate", settings).measure(context(tmp_path, chat=ChatFormat(), base=folder, data=data)).answers
    model = their_model(folder)
    for line, row in zip(lines, their_rows(), strict=True):
        text = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
        inputs = processor(images=[row["images"]], text=[text], add_special_tokens=False, return_tensors="pt")
        with torch.no_grad():
            expected = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert line["token_ids"] == expected.tolist()
