import base64
import shutil
import signal
import subprocess
from functools import partial

import pytest
from loopback import listening
from openai import BadRequestError, OpenAI
from stage_runs import turn
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import Shell, wait_until

from burnish.system.servers import free_port

REQUEST = [turn("user", "Paint the door red.")]


@pytest.fixture
def shell(tmp_path, tuned):
    shell = Shell(tmp_path / "workspace", {"HF_HUB_OFFLINE": "1"})
    shutil.copytree(tuned, shell.root / "tuned")
    shell.write(
        "params/mine.yaml",
        "model: tuned\nsystem: Reply in JSON. Paint\nstages:\n  sft: {kind: command, cmd: 'true', output: model}\n",
    )
    return shell


def greedy(folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    made = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=24)
    return tokenizer.decode(made[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_chat_serve_and_an_export_give_the_same_answer_in_the_recipes_format(shell):
    assert "`burnish run --stage sft` makes it" in shell("burnish", "export", "sft", "copy", status=2)
    shell("burnish", "export", "base", "copy")
    assert "Reply in JSON. Paint" in AutoTokenizer.from_pretrained(shell.root / "copy").apply_chat_template(
        REQUEST, tokenize=False
    )
    expected = greedy(shell.root / "copy", REQUEST)
    assert expected.startswith('{"thing"')

    port = free_port()
    server = shell.start("burnish", "serve", "base", "--port", str(port))
    try:
        typed = f"{REQUEST[0]['content']}\n\n/reset\n" + f"{REQUEST[0]['content']}\n" * 3
        chat = subprocess.run(
            ["burnish", "chat", "base"], cwd=shell.root, input=typed, capture_output=True, text=True, check=True
        )
        assert chat.stdout == f"{expected}\n\n" + f"{expected}\n" * 3
        assert f"at http://127.0.0.1:{port}/v1" in server.stdout.readline()
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        assert [model.id for model in client.models.list()] == ["base"]
        reply = client.chat.completions.create(model="base", messages=REQUEST, temperature=0, max_tokens=24)
        assert reply.choices[0].message.content == expected
        ask = partial(client.chat.completions.create, model="base", messages=REQUEST, max_tokens=24)
        assert "".join(part.choices[0].delta.content or "" for part in ask(stream=True, temperature=0)) == expected

        assert [choice.message.content for choice in ask(n=2, temperature=0).choices] == [expected] * 2
        assert len({choice.message.content for choice in ask(n=8, temperature=2, seed=1).choices}) > 2
        schema = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
        (chunk,) = ask(response_format=schema, stream=True)
        assert chunk.choices[0].delta.content.strip() in ("true", "false")
        for field in ({"logprobs": True}, {"n": 2, "stop": "x"}, {"response_format": {"type": "yaml"}}):
            with pytest.raises(BadRequestError, match=list(field)[-1]):
                ask(**field)
        with pytest.raises(BadRequestError, match="`n`"):
            client.completions.create(model="base", prompt="Paint", n=2)
    finally:
        server.send_signal(signal.SIGTERM)
    shell.finish(server)
    wait_until(lambda: not shell.processes(), 30)


def test_an_export_to_the_hub_is_one_private_commit_that_replaces_old_weights(shell):
    def respond(request):
        if "/preupload/" in request.path:
            return 200, {
                "files": [
                    {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for one in request.json["files"]
                ]
            }
        if "/tree/" in request.path:
            return 200, [
                {"type": "file", "path": name, "size": 1, "oid": "0"} for name in ("adapter_config.json", "LICENSE")
            ]
        return 200, {
            "url": f"{hub.url}/acme/painter",
            "commitUrl": f"{hub.url}/acme/painter/commit/1",
            "commitOid": "1",
        }

    with listening(respond) as hub:
        online = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "made-up", "HF_HUB_OFFLINE": None}
        assert "painter/commit/1" in shell("burnish", "export", "base", "--hub", "acme/painter", **online)
    created = next(request.json for request in hub.requests if request.path.endswith("/repos/create"))
    assert created.get("private") or created["visibility"] == "private"
    (commit,) = (request.lines for request in hub.requests if "/commit/" in request.path)
    files = {one["value"]["path"]: base64.b64decode(one["value"]["content"]) for one in commit if one["key"] == "file"}
    assert files["model.safetensors"] == (shell.root / "tuned" / "model.safetensors").read_bytes()
    assert files["README.md"].startswith(b"---\nlibrary_name")
    assert [one["value"]["path"] for one in commit if one["key"] == "deletedFile"] == ["adapter_config.json"]
