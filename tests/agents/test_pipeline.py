"""An agent through a whole recipe: trained, gated, traced in MLflow, shown in the report, and used."""

import shutil
import subprocess

import pytest
from games import GAME
from workspaces import Shell

RECIPE = """
model: painter
chat_template: chatml
stages:
  data: {kind: prepare, sources: [asks.jsonl, {path: more.jsonl, into: test}], validation: 0, test: 0}
  grpo:
    kind: grpo
    <<: &game {data: data, environment: "game.py:Judged", generation: {max_new_tokens: 140, temperature: 0.6}}
    batch_size: 1
    trainer: {optim: sgd, learning_rate: 0.25, max_steps: 14, num_generations: 16}
  eval: {kind: evaluate, <<: *game, models: [base, grpo], n: 12}
  release: {kind: promote, evaluation: eval, min: {success: 0.5}, margin: 1}
"""


@pytest.mark.slow
def test_an_agent_is_trained_gated_traced_and_used(tmp_path, painter):
    shell = Shell(tmp_path, {"HF_HUB_OFFLINE": "1"})
    shutil.copytree(painter, tmp_path / "painter")
    shell.write("game.py", GAME)
    shell.write("asks.jsonl", '{"prompt": "Paint."}\n')
    shell.write("more.jsonl", '{"prompt": "Paint!"}\n{"prompt": "Paint"}\n')
    shell.write("params/agent.yaml", RECIPE)
    assert "success" in shell("burnish", "run")
    assert "assistant calls paint" in (tmp_path / "out" / "agent" / "report.html").read_text()

    client = shell.mlflow()
    traces = client.search_traces(locations=[client.get_experiment_by_name("agent").experiment_id])
    assert ["episode", "model", "paint", "model"] in [[span.name for span in trace.data.spans] for trace in traces]

    chat = subprocess.run(
        ["burnish", "chat", "champion"], cwd=tmp_path, input="Paint.\n", capture_output=True, text=True, check=True
    )
    assert chat.stdout == "ok\n" and "tool: done" in chat.stderr
    shell.write("game.py", GAME.replace('"red"', '"blue"'))
    assert "game.py changed" in shell("burnish", "status")
