"""Stages on rows with images: what they learn, what they compute once, and what they refuse."""

import csv
import json
from collections import Counter

import mlflow
import pandas as pd
import pytest
from pictures import as_url, asking, colour_chats, picture, saying, stored
from safetensors.torch import load_file
from stage_runs import context, run, stage
from starlette.testclient import TestClient
from transformers import AutoProcessor
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from burnish.data.images import image_name, is_image_token
from burnish.data.records import images_of
from burnish.data.store import read_split
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import IGNORED
from burnish.errors import UserError
from burnish.kinds.endpoints import openai_messages
from burnish.kinds.registry import load_kind
from burnish.kinds.training import encode_rows
from burnish.models.loading import load_encoder
from burnish.runner.commands.gateway import Gateway, RequestImages
from burnish.runner.commands.local_model import local_model
from burnish.runner.commands.models import FinishedModel
from burnish.sampling.generation import Generation
from burnish.system.storage import write_bytes, write_text
from burnish.tracking.flavours import save_for_mlflow

PLAIN = ChatFormat()
BRIEF = {"max_new_tokens": 3}
SPLIT_IN_FOUR = ChatFormat(image_processor={"do_image_splitting": True, "size": {"longest_edge": 56}})


def accuracy(model, data, folder, **generation):
    settings = {"models": ["base"], "rewards": ["exact_match"], "splits": ["test"], "generation": BRIEF | generation}
    found = stage("evaluate", settings).measure(context(folder, chat=PLAIN, base=model, data=data))
    return found.scores["test"]["exact_match"].summary()["mean"]


def pairs(count):
    rows = [row["messages"] for row in colour_chats(count)]
    wrong = {"r": "g", "g": "b", "b": "r"}
    return [{"prompt": [ask], "chosen": [say], "rejected": [saying(wrong[say["content"]])]} for ask, say in rows]


@pytest.fixture
def encoded(monkeypatch):
    """Count how often the vision tower sees each image."""
    counts, forward = Counter(), Idefics3VisionTransformer.forward

    def counting(self, pixel_values, **options):
        counts.update(image.numpy().tobytes() for image in pixel_values)
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(Idefics3VisionTransformer, "forward", counting)
    return counts


def test_a_label_that_only_the_picture_tells_is_learnt(tmp_path, seeing, colour_namer, pictures_data):
    assert accuracy(colour_namer, pictures_data, tmp_path / "a") == 1
    assert accuracy(colour_namer, pictures_data, tmp_path / "b", choices="labels") == 1
    shuffled = stored(tmp_path / "shuffled", train=colour_chats(48, is_shuffled=True))
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 10}}
    blind = run("sft", settings, tmp_path / "c", chat=PLAIN, base=seeing("idefics3")[0], data=shuffled)
    assert accuracy(blind.out / "model", pictures_data, tmp_path / "d") < 0.7


@pytest.mark.parametrize("lora", [None, True])
@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
@pytest.mark.parametrize("kind", ["sft", "reward", "dpo", "kto", "grpo", "rloo"])
def test_each_kind_trains_the_text_model_and_leaves_the_tower(tmp_path, seeing, kind, name, lora):
    base, data = seeing(name)[0], stored(tmp_path / "data", train=pairs(8), validation=pairs(12)[8:])
    settings = {"lora": lora, "batch_size": 4, "trainer": {"learning_rate": 1e-2, "warmup_steps": 0}}
    if kind in ("grpo", "rloo"):
        settings |= {"rewards": [{"name": "regex", "args": {"pattern": "[a-m]"}}], "generation": BRIEF}
    resources = {"precision": "bfloat16", "gradient_checkpointing": True} if lora else {}
    ran = run(kind, settings, tmp_path, chat=PLAIN, resources=resources, base=base, data=data)
    assert ran.reporter.said("an image's tokens also attend to those after them") == (name == "gemma3")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, ran.out / "model"))
    changed = [key for key in before.keys() & after.keys() if not before[key].equal(after[key])]
    assert changed
    assert any("vision" in key for key in after)
    assert not any("vision" in key or "connector" in key or "projector" in key for key in changed)


def test_a_reward_model_learns_which_answer_suits_the_picture(tmp_path, colour_namer):
    data = stored(tmp_path / "data", train=pairs(60)[:48], test=pairs(60)[48:])
    settings = {"trainer": {"learning_rate": 5e-3, "num_train_epochs": 15}}
    model = run("reward", settings, tmp_path / "reward", chat=PLAIN, base=colour_namer, data=data).out / "model"
    given = context(tmp_path, chat=PLAIN, base=model, data=data)
    scores = stage("evaluate", {"models": ["base"], "splits": ["test"]}).measure(given).scores["test"]
    assert next(iter(scores.values())).summary()["mean"] == 1


def test_an_image_is_encoded_once_across_rows_epochs_rollouts_and_stages(tmp_path, seeing, encoded):
    rows = [{"messages": [asking(text, picture(one)), saying(one)]} for one in "rgb" for text in ("what?", "and?")]
    data = stored(tmp_path / "data", train=rows)
    options = {"chat": PLAIN, "data": data, "base": seeing("idefics3")[0]}
    settings = {"batch_size": 2, "trainer": {"learning_rate": 1e-2, "num_train_epochs": 2}}
    options["base"] = (run("sft", settings, tmp_path, **options).out / "model").rename(tmp_path / "tuned")
    sampling = {"rewards": [{"name": "regex", "args": {"pattern": "[a-m]"}}], "generation": BRIEF}
    (tmp_path / "scratch").rename(tmp_path / "used")
    run("grpo", settings | sampling | {"trainer": {"beta": 0.1}}, tmp_path, **options)
    assert list(encoded.values()) == [1] * 4  # with the image on which the engine is tried


@pytest.mark.parametrize("settings", [({"train_vision": True}, {}), ({}, {"image_cache_gb": 0})])
def test_nothing_is_cached_of_a_tower_that_trains_or_without_room(tmp_path, seeing, encoded, settings):
    base, data = seeing("idefics3")[0], stored(tmp_path / "data", train=colour_chats(3))
    trainer = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 2, "warmup_steps": 0}}
    ran = run("sft", settings[0] | trainer, tmp_path, chat=PLAIN, resources=settings[1], base=base, data=data)
    assert min(encoded.values()) >= 2
    before, after = (load_file(folder / "model.safetensors") for folder in (base, ran.out / "model"))
    assert any("vision" in key and not before[key].equal(after[key]) for key in before) == bool(settings[0])


def test_another_tower_does_not_get_the_cached_features(tmp_path, seeing, encoded):
    base, data = seeing("idefics3")[0], stored(tmp_path / "data", train=colour_chats(3), test=colour_chats(3))
    tuned = run("sft", {"train_vision": True}, tmp_path / "sft", chat=PLAIN, base=base, data=data).out / "model"
    encoded.clear()
    for model in (base, tuned):
        accuracy(model, data, tmp_path)
    assert set(encoded.values()) == {2}


def sequences_of(tmp_path, model, rows, chat=PLAIN, **settings):
    given = context(tmp_path, chat=chat, base=model, data=stored(tmp_path / "data", train=rows))
    kind = stage("sft", settings)
    return list(encode_rows(kind, given, kind.job(given).encoder)[0].dataset())


def test_image_tokens_are_never_supervised_or_cut(tmp_path, seeing):
    base = seeing("idefics3")[0]
    turns = [asking("what?", picture("r")), saying("r"), asking("and <global-img>?", picture("g")), saying("g")]
    (whole,) = sequences_of(tmp_path / "a", base, [{"messages": turns}], supervise="all")
    places = [place for place, token in enumerate(whole["input_ids"]) if is_image_token(token)]
    assert len(places) == 8
    assert {whole["labels"][place] for place in places} == {IGNORED}
    (cut,) = sequences_of(tmp_path / "b", base, [{"messages": turns}], overlong="truncate", max_length=places[6])
    assert cut["input_ids"] == whole["input_ids"][: places[4]]


def test_rows_of_one_image_can_be_kept_together_or_packed(tmp_path, seeing):
    rows = [{"messages": [asking(text, picture(one)), saying(one)]} for text in ("what?", "and?") for one in "rgb"]
    keyed = sequences_of(tmp_path / "a", seeing("llava")[0], rows, group_by_image=True)
    keys = [tuple(row["prompt_key"]) for row in keyed]
    assert keys[:3] == keys[3:]
    assert len(set(keys)) == 3
    (packed,) = sequences_of(tmp_path / "b", seeing("llava")[0], rows, packing=True)
    assert sorted(packed["input_ids"]) == sorted(token for row in keyed for token in row["input_ids"])


def test_the_processors_settings_are_used_and_saved(tmp_path, seeing):
    data = stored(tmp_path / "data", train=colour_chats(3))
    ran = run("sft", {}, tmp_path, chat=SPLIT_IN_FOUR, base=seeing("idefics3")[0], data=data)
    given = context(tmp_path, base=ran.out / "model", data=data)
    record = next(read_split(data, "train"))
    encoder = load_encoder(given.model("base"), PLAIN)
    token_ids = encoder.prompt({"prompt": record["messages"][:1]})
    assert sum(map(is_image_token, token_ids)) == 5 * 4
    parts = [{"type": "image", "path": str(data / "images" / images_of(record)[0])}, {"type": "text", "text": "what?"}]
    expected = AutoProcessor.from_pretrained(ran.out / "model").apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert encoder.with_placeholders(token_ids) == list(expected["input_ids"][0])


@pytest.mark.parametrize(
    ("kind", "settings", "options", "message"),
    [
        ("orpo", {}, {}, "has images, which only these kinds train on"),
        ("sft", {"packing": "wrapped"}, {}, "would cut images in two"),
        ("sft", {}, {"chat": ChatFormat(chat_template="chatml")}, "writes 0 placeholders for its 1 images"),
        ("sft", {}, {"chat": ChatFormat(image_processor={"do_image_spliting": False})}, "mean do_image_splitting"),
        ("sft", {}, {"chat": ChatFormat(image_processor={"image_seq_len": 5})}, "writes 5 tokens .* makes 4"),
        ("sample", {"keep": "all"}, {"resources": {"sampler": "vllm"}}, "gives vLLM no images"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, seeing, kind, settings, options, message):
    inputs = {"base": seeing("idefics3")[0], "data": stored(tmp_path / "data", train=pairs(8))}
    with pytest.raises(UserError, match=message):
        run(kind, settings, tmp_path, **{"chat": PLAIN} | options | inputs)


def test_a_text_model_refuses_images(tmp_path, tiny, pictures_data):
    with pytest.raises(UserError, match=r"has images, and .* reads only text"):
        run("sft", {}, tmp_path, base=tiny, data=pictures_data)


def test_sample_keeps_the_images_of_its_rows(tmp_path, colour_namer, pictures_data):
    settings = {"keep": "all", "limit": 6, "generation": BRIEF | {"repetition_penalty": 1.01}}
    data = run("sample", settings, tmp_path, chat=PLAIN, base=colour_namer, data=pictures_data).out / "data"
    records = list(read_split(data, "train"))
    assert [record["messages"][-1]["content"] for record in records] == [record["solution"] for record in records]
    assert {file.name for file in (data / "images").iterdir()} == {images_of(record)[0] for record in records}


def test_an_endpoint_is_sent_the_images(tmp_path, pictures_data):
    turn = next(read_split(pictures_data, "train"))["messages"][0]
    (message,) = openai_messages([turn], images=context(tmp_path, data=pictures_data).images)
    assert message["content"][0]["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert message["content"][1] == {"type": "text", "text": "what?"}


def test_predict_reads_each_rows_image(tmp_path, colour_namer):
    for colour in "rgb":
        write_bytes(tmp_path / "pics" / f"{colour}.png", picture(colour, 999))
    write_text(tmp_path / "new.csv", "prompt,image\n" + "".join(f"what?,pics/{one}.png\n" for one in "bxgr"))
    given = context(tmp_path, chat=PLAIN, base=colour_namer)
    load_kind("predict")(model="base", source="new.csv", generation=BRIEF).run(given)
    with (given.out / "files" / "predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["prediction"] for row in rows] == ["b", "", "g", "r"]
    assert '"pics/x.png" is neither beside' in rows[1]["error"]


def request(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}]
    return {"messages": [{"role": "user", "content": parts}]}


def test_the_server_answers_from_an_image_and_reads_no_file(tmp_path, colour_namer):
    model, images = FinishedModel("namer", colour_namer, "", None, False), RequestImages(tmp_path)
    write_bytes(tmp_path / "own.png", picture("r"))
    with local_model(model, print) as for_text, local_model(model, print, images.store) as for_images:
        client = TestClient(Gateway("namer", for_text, Generation(**BRIEF), None, for_images, images).app())
        for colour in "rgb":
            reply = client.post("/v1/chat/completions", json=request(as_url(picture(colour, 999)))).json()
            assert reply["choices"][0]["message"]["content"] == colour
        assert [file.name for file in (tmp_path / "images").iterdir()] == [image_name(picture("b", 999))]
        refused = client.post("/v1/chat/completions", json=request(str(tmp_path / "own.png")))
    assert refused.status_code == 400
    assert "Send it as a data URL" in refused.text


@pytest.mark.parametrize("generation", [BRIEF, {"choices": ["r", "g", "b"]}])
def test_a_released_model_answers_from_an_image(tmp_path, colour_namer, generation):
    save_for_mlflow(colour_namer, tmp_path / "saved", "# A card", json.dumps(generation))
    model = mlflow.pyfunc.load_model(str(tmp_path / "saved"))
    table = pd.DataFrame({"prompt": "what?", "image": [picture("g", 999), as_url(picture("b", 999))]})
    assert model.predict(table) == ["g", "b"]
    assert model.predict(request(as_url(picture("r", 999))))[0]["choices"][0]["message"]["content"] == "r"
    with pytest.raises(ValueError, match="neither bytes nor a data URL"):
        model.predict(request(str(tmp_path / "own.png")))
