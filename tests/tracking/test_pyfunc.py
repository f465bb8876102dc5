"""A released model, loaded through MLflow, against the evaluation's own completions."""

import json
import re
import shutil

import mlflow
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations
from stage_runs import context, stage

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.system.storage import read_json, write_json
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
    for data in (requests[0], requests[0]["messages"]):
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
    assert model._model_impl._encode(messages) == encoder.prompt({"prompt": messages})


def test_it_needs_no_burnish_and_keeps_the_transformers_flavour(saved):
    (code,) = (saved / "code").glob("*.py")
    assert not re.search(r"(?m)^\s*(from|import) burnish", code.read_text())
    assert mlflow.transformers.load_model(str(saved)).task == "text-generation"
