"""GGUF files of SmolLM2, in the real llama.cpp and Ollama: `make test-gguf`."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from huggingface_hub import snapshot_download
from stage_runs import context, run, stage, store, turn
from transformers import AutoModelForCausalLM
from workspaces import Shell

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.system.servers import free_port, started
from burnish.system.storage import write_lines
from burnish.tasks import gguf

pytestmark = pytest.mark.gguf
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = ChatFormat(system='Be "brief" {{ and }} right.')
COUNTRIES = ["France", "Spain", "Italy", "Japan", "Egypt", "Peru", "Kenya", "Norway", "Canada", "India"]
QUESTIONS = [f"What is the {what} of {country}?" for country in COUNTRIES for what in ("capital", "currency")]
SHORT = {"max_new_tokens": 12}


@pytest.fixture(scope="module")
def model():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def data(tmp_path_factory, model):
    """Rows whose solutions are the original's own completions, so that it scores 1."""
    folder = tmp_path_factory.mktemp("questions")
    prompts = store(folder / "prompts", test=[{"prompt": [turn("user", text)]} for text in QUESTIONS])
    settings = {"metrics": ["length"], "generation": SHORT}
    lines = run("evaluate", settings, folder, chat=CHAT, base=model, data=prompts).answers
    return store(folder / "rows", test=[{"prompt": line["prompt"], "solution": line["answer"]} for line in lines])


def converted(folder, model, data, quantization):
    settings = {"model": "base", "quantization": quantization, "rewards": ["exact_match"], "generation": SHORT}
    given = context(folder, chat=CHAT, base=model, data=data)
    return stage("gguf", settings).run(given), given.out / "model"


def test_ollama_gives_the_prompt_tokens_and_the_replies_of_the_original(tmp_path, model, data):
    result, folder = converted(tmp_path, model, data, "f32")
    assert result.metrics["prompts_differing"] == 0
    assert result.metrics["gguf"]["exact_match"]["mean"] >= 0.9

    host = f"127.0.0.1:{(port := free_port())}"
    environment = os.environ | {"OLLAMA_HOST": host, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    encoder = Encoder.load(model, CHAT)
    with started("Ollama", port, ["ollama", "serve"], environment, tmp_path / "ollama.log") as server:
        server.wait_until_up("/", lambda: False)
        subprocess.run(["ollama", "create", "small", "--file", folder / "Modelfile"], env=environment, check=True)

        def chat(*messages, **options):
            options |= {"num_thread": 1}
            body = {"model": "small", "messages": messages, "stream": False, "options": options}
            reply = (
                httpx.post(f"{server.url}/api/chat", json=body, timeout=300, trust_env=False).raise_for_status().json()
            )
            assert reply["prompt_eval_count"] == len(encoder.prompt({"prompt": list(messages)}))
            return reply

        question = turn("user", QUESTIONS[0])
        reply = chat(question, num_predict=60)
        assert (reply["done_reason"], "Paris" in reply["message"]["content"]) == ("stop", True)
        conversation = [
            turn("system", "Answer in a word."),
            question,
            turn("assistant", "Paris."),
            turn("user", "And Spain?"),
        ]
        prompt = torch.tensor([encoder.prompt({"prompt": conversation})])
        original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).generate(prompt, **SHORT)
        assert chat(*conversation)["message"]["content"] == encoder.answer(original[0, prompt.shape[1] :].tolist())


def test_a_type_that_ruins_the_model_is_refused(tmp_path, model, data):
    with pytest.raises(UserError, match=r"refused: its exact_match is 0\.\d+, against 1.000 for base"):
        converted(tmp_path, model, data, "q2_k")


def test_a_file_with_another_template_is_refused(tmp_path, model, data, monkeypatch):
    convert = gguf.convert
    # The published model lacks the recipe's system prompt.
    monkeypatch.setattr(gguf, "convert", lambda _, *rest: convert(model, *rest))
    with pytest.raises(UserError, match="gives 20 of 20 prompts other tokens"):
        converted(tmp_path, model, data, "bf16")


def test_the_gate_judges_a_gguf_stage_and_the_commands_run_it(tmp_path):
    Shell(tmp_path)("burnish", "init", "workspace")
    shell = Shell(tmp_path / "workspace")
    rows = [{"prompt": f"What is the capital of {name}?", "completion": f"The capital of {name}"} for name in COUNTRIES]
    write_lines(shell.root / "data/rows.jsonl", rows)
    shell.write(
        "params/small.yaml",
        f"model: {MODEL}\nstages:\n"
        "  data: {kind: prepare, sources: [{path: data/rows.jsonl, into: test}], validation: 0, test: 0}\n"
        "  small: {kind: gguf, model: base}\n"
        "  eval: {kind: evaluate, models: [small], data: data, rewards: [exact_match], metrics: [loss],\n"
        "         generation: {max_new_tokens: 4}}\n"
        "  release: {kind: promote, evaluation: eval, margin: 0.9}\n",
    )
    shell("burnish", "default", "small")
    assert "small can only answer prompts, so it has no loss" in shell("burnish", "run")
    assert "is valid" in shell("burnish", "check")
    assert (shell.root / json.loads(shell.read("out/small/release/receipt.json"))["path"] / "model.gguf").is_file()
    shell("burnish", "predict", "champion", "data/rows.jsonl", "--out", "out.jsonl")
    first = json.loads(shell.read("out.jsonl").splitlines()[0])
    assert first["prediction"] == "The capital of France" and 0 < first["confidence"] < 1
    assert "q4_k_m" in shell("burnish", "export", "base", "q4", "--format", "gguf", "--quantization", "Q4_K_M")
    assert "## GGUF" in shell.read("q4/README.md")
