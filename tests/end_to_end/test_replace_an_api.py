"""The recipe and the commands of docs/guides/replace-an-api.md: on a tiny model, and whole on a real one."""

import csv
import json
import re
import shlex
import signal
import subprocess

import pytest
import yaml
from labelling import COLOURS, LEARNS, colour_in, colour_rows, teacher
from loopback import listening
from openai import OpenAI
from stage_runs import ROOT, turn
from workspaces import Shell

from burnish import api
from burnish.system.servers import free_port, started
from burnish.system.storage import read_lines

PAGE = (ROOT / "docs" / "guides" / "replace-an-api.md").read_text()
INIT, *COMMANDS = (
    shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()
)
TEXTS = [row["messages"][0]["content"] for row in colour_rows()]
KNOWN, NEW = TEXTS[:-12], TEXTS[-12:]


def write_texts(file, texts):
    file.parent.mkdir(exist_ok=True)
    with file.open("w", newline="") as table:
        csv.writer(table).writerows([("id", "text"), *enumerate(texts)])


def follow_the_guide(tmp_path, server, change=lambda recipe: None):
    """Return the workspace and what each command printed. The task is to name a request's colour."""
    Shell(tmp_path)(*INIT)
    shell = Shell(tmp_path / INIT[-1], {"TEACHER_KEY": "made-up"})
    recipe = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    recipe["stages"]["labelled"]["model"]["endpoint"] = f"{server.url}/v1"
    recipe["stages"]["labelled"]["generation"]["choices"] = COLOURS
    change(recipe)
    shell.write("params/router.yaml", yaml.safe_dump(recipe, sort_keys=False))
    write_texts(shell.root / "data/requests.csv", KNOWN)
    write_texts(shell.root / "data/new.csv", NEW)
    printed = {command[1]: shell(*command) for command in COMMANDS}

    assert f"It will send {len(KNOWN)} requests to MODEL" in printed["check"]
    assert f"It paid for {len(KNOWN)} requests" in printed["run"] and len(server.requests) == len(KNOWN)
    assert "test rows are model-labelled, by MODEL" in printed["run"]
    assert json.loads(shell.read("out/router/release/receipt.json"))["outcome"] == "promoted"
    for file in ("routed.csv", "out/router/routed/files/predictions.csv"):
        rows = list(csv.DictReader(shell.read(file).removeprefix("\ufeff").splitlines()))
        assert [(row["text"], row["prediction"]) for row in rows] == [(text, colour_in(text)) for text in NEW]
    assert "confusion matrix" in shell.read("out/router/report.html")
    assert "| labelled | MODEL |" in shell.read("out/router/student.md")
    return shell


@pytest.mark.slow
def test_from_unlabelled_text_to_predictions(tmp_path, tiny):
    def for_tiny(recipe):
        recipe["model"] = str(tiny)
        stages = recipe["stages"]
        stages["student"] |= LEARNS
        # The same teacher as a model that is measured, and a breakdown by a renamed column.
        stages["eval"]["models"].append(stages["labelled"]["model"] | {"label": "teacher"})
        stages["eval"]["by"] = ["id"]
        stages["texts"]["sources"][0]["columns"]["ticket"] = "id"
        del stages["small"]

    with listening(teacher) as server:
        shell = follow_the_guide(tmp_path, server, for_tiny)
    assert "compared with teacher" in shell.read("out/router/report.html")
    assert "".join(json.loads(shell.read("out/router/eval/breakdown.json"))["test"]["id"]["student"]).isdigit()
    assert json.loads(shell.read("out/router/release/receipt.json"))["candidate"] == "student"
    assert "## Labels" in shell.read("out/router/labelled/README.md")

    # The constraint travels with the model, which would otherwise not name a colour here.
    odd = "zzz?"
    shell("burnish", "export", "champion", "shipped")
    write_texts(shell.root / "odd.csv", [odd])
    file = api.load(shell.root / "params/router.yaml").predict(
        "shipped", shell.root / "odd.csv", tmp_path / "odd.jsonl"
    )
    (row,) = read_lines(file)
    assert row["prediction"] in COLOURS and 1 / len(COLOURS) <= row["confidence"] < 1
    chat = subprocess.run(["burnish", "chat", "student"], cwd=shell.root, input=odd, capture_output=True, text=True)
    assert chat.stdout == f"{row['prediction']}\n"
    serving = shell.start("burnish", "serve", "champion", "--port", str(port := free_port()))
    try:
        assert "with burnish's sampler" in serving.stdout.readline()
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        (choice,) = client.chat.completions.create(model="champion", messages=[turn("user", odd)]).choices
        assert (choice.message.content, choice.confidence) == (
            row["prediction"],
            pytest.approx(row["confidence"], 1e-3),
        )
    finally:
        serving.send_signal(signal.SIGTERM)
    shell.finish(serving)


@pytest.mark.gguf
def test_the_whole_guide_ends_in_a_file_that_answers_in_llama_cpp(tmp_path):
    with listening(teacher) as server:
        shell = follow_the_guide(tmp_path, server)
    command = shlex.split(re.search(r"^    (llama-server .*)", PAGE, re.MULTILINE)[1])
    command += ["--host", "127.0.0.1", "--port", str(port := free_port()), "--threads", "1"]
    with started("llama.cpp", port, command, None, tmp_path / "llama.log", shell.root) as llama:
        llama.wait_until_up("/health", lambda: False)
        chat = OpenAI(base_url=f"{llama.url}/v1", api_key="none").chat.completions
        replies = [chat.create(model="", messages=[turn("user", text)]).choices[0].message.content for text in NEW]
    assert replies == list(map(colour_in, NEW))
