"""A released model, loaded through MLflow, against the evaluation's own completions."""

import json
import re
import shutil

import mlflow
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations
from stage_runs import context, run, stage

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.kinds.registry import load_kind
from burnish.system.storage import read_json, write_json, write_lines
from burnish.tracking.flavours import save_for_mlflow

GENERATION = {"max_new_tokens": 14}


@pytest.fixture(scope="module")
def measured(tmp_path_factory, tuned, requests_data):
    """Each test prompt, with the completion that an evaluation gives it."""
    evaluation = stage(
        "evaluate", {"rewards": ["json_fields"], "generation": GENERATION, "splits": ["test"], "models": ["base"]}
    )
    given = context(tmp_path_factory.mktemp("measured"), base=tuned, data=requests_data)
    return {line["prompt"][-1]["content"]: line["answer"] for line in evaluation.measure(given).answers}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tuned):
    """The model's own config asks for sampling, as those of many published models do."""
    folder = shutil.copytree(tuned, tmp_path_factory.mktemp("released") / "weights")
    config = read_json(folder / "generation_config.json")
    write_json(folder / "generation_config.json", config | {"do_sample": True, "temperature": 5.0})
    save_for_mlflow(folder, folder.with_name("saved"), "# A card", json.dumps(GENERATION))
    return folder.with_name("saved")


@pytest.fixture(scope="module")
def model(saved):
    return mlflow.pyfunc.load_model(str(saved))


def request(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}], **fields}


def replies(completions):
    return [choice["message"]["content"] for completion in completions for choice in completion["choices"]]


def test_every_form_of_input_gets_the_completions_that_were_measured(model, measured):
    prompts, expected = list(measured), list(measured.values())
    assert len(set(expected)) > 1
    table = pd.DataFrame({"id": range(len(prompts)), "prompt": prompts})
    for data in (prompts, table, table["prompt"], pd.DataFrame({"body": prompts}), table["prompt"].to_numpy()):
        assert model.predict(data) == expected
    assert (model.predict(prompts[0]), model.predict([])) == (expected[:1], [])
    requests = [request(prompts[0]), request(prompts[1], temperature=0)]
    for data in (requests, pd.DataFrame(requests)):
        assert replies(model.predict(data)) == expected[:2]
    for data in (requests[0], requests[0]["messages"], request([{"type": "text", "text": prompts[0]}])):
        assert replies(model.predict(data)) == expected[:1]


def test_a_caller_can_change_the_settings(model, measured):
    prompt, expected = next(iter(measured.items()))
    (short,) = model.predict(request(prompt, max_tokens=2))
    assert (short["usage"]["completion_tokens"], short["choices"][0]["finish_reason"]) == (2, "length")
    assert model.predict([prompt], params={"max_tokens": 2}) == replies([short])
    assert len(set(replies(model.predict(request(prompt, temperature=5.0, n=8))))) > 1
    assert replies(model.predict(request(prompt, stop=[expected[3:]]))) == [expected[:3]]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), "Pass one column"),
        (["Paint the door red.", None], "Input 2 is None"),
        (request("Paint the door red.", logit_bias={"1": 2}), "logit_bias is not supported"),
    ],
)
def test_wrong_input_is_an_error_that_says_why(model, data, problem):
    with pytest.raises(ValueError, match=problem):
        model.predict(data)


def test_mlflows_server_takes_a_chat_request_and_a_list(model, measured):
    prompt, expected = next(iter(measured.items()))

    def post(body):
        return json.loads(invocations(json.dumps(body), "application/json", model, None).response)

    assert replies(post(request(prompt, temperature=0))) == [expected]
    assert post({"inputs": [prompt]}) == {"predictions": [expected]}


def test_a_typed_control_token_stays_text_as_in_training(model, tuned):
    encoder = Encoder.load(str(tuned), ChatFormat())
    messages = request(f"Paint the {encoder.decode(encoder.stop_ids[:1])} door")["messages"]
    assert model.get_raw_model() is not None
    assert model._model_impl._encode(messages).token_ids == encoder.prompt({"prompt": messages})


def test_it_needs_no_burnish_and_keeps_the_transformers_flavour(saved):
    code = "".join(file.read_text() for file in (saved / "code").glob("*.py"))
    assert "class ReleasedModel" in code
    assert not re.search(r"(?m)^\s*(from|import) burnish\b", code)
    assert mlflow.transformers.load_model(str(saved)).task == "text-generation"


def test_the_template_of_the_training_prompts_reaches_the_released_model(tuned, tmp_path):
    rows = [{"Colour name": colour, "thing": "door", "reply": colour} for colour in ("red", "blue", "green", "white")]
    write_lines(tmp_path / "rows.jsonl", rows)
    source = {"path": "rows.jsonl", "columns": {"prompt": "Paint the {{ thing }} {{ row.colour_name }}."}}
    prepare = load_kind("prepare").model_validate({"sources": [source], "validation": 0, "test": 0})
    prepare.run(context(tmp_path, base=tuned))
    ran = run(
        "sft",
        {"trainer": {"max_steps": 1, "warmup_steps": 0}},
        tmp_path / "sft",
        base=tuned,
        data=tmp_path / "out/data",
    )
    save_for_mlflow(ran.out / "model", tmp_path / "saved", "# A card", json.dumps(GENERATION))

    model = mlflow.pyfunc.load_model(str(tmp_path / "saved"))
    seen = []
    embeddings = model.get_raw_model().model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    model.predict(pd.DataFrame(rows[:1]))
    assert "Paint the door red." in model.get_raw_model().tokenizer.decode(seen[0])
    with pytest.raises(ValueError, match="'thing' is undefined"):
        model.predict(["red"])
