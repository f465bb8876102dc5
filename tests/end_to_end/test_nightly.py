"""The commands of docs/guides/nightly.md, and three nights, on a tiny model."""

import csv
import json
import re
import shlex
import signal

import httpx
import pytest
from huggingface_hub import ModelCard
from loopback import listening
from stage_runs import ROOT, painting_rows
from workspaces import Shell, wait_until

PAGE = (ROOT / "docs" / "guides" / "nightly.md").read_text()
RECIPE = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    for line in block.splitlines()
]
# A random model needs far more training than a pretrained one.
FOR_TINY = "sft: {kind: sft, data: data, trainer: {learning_rate: 1e-2, num_train_epochs: 12, warmup_steps: 0}}"


def append(file, rows, header=False):
    file.parent.mkdir(exist_ok=True)
    with file.open("a", newline="") as table:
        csv.writer(table).writerows([("prompt", "completion")] * header + rows)


@pytest.mark.slow
def test_three_nights(tmp_path, tiny):
    rows = [[turn["content"] for turn in row["messages"]] for row in painting_rows()]
    (init, *by_hand, schedule), after = COMMANDS[:6], COMMANDS[6:]
    Shell(tmp_path)(*init)
    shell = Shell(tmp_path / init[-1], {"HF_HUB_OFFLINE": "1"})
    recipe = re.sub("sft: {.*", FOR_TINY, re.sub("^model: .*", f"model: {tiny}", RECIPE, flags=re.MULTILINE))
    shell.write("params/support.yaml", recipe.replace("max_new_tokens: 128", "max_new_tokens: 24"))
    append(shell.root / "data/tickets.csv", rows[:-4], header=True)
    append(weekly := shell.root / "data/weekly.csv", rows[-4:], header=True)

    def receipt():
        return json.loads(shell.read("out/support/release/receipt.json"))

    # The first night promotes.
    assert "The champion is sft" in [shell(*command) for command in by_hand][-1]
    assert (receipt()["outcome"], receipt()["version"]) == ("promoted", 1)
    weights, runs = (shell.root / "out/support/sft/model/model.safetensors").read_bytes(), len(shell.runs())
    card = ModelCard(shell.read("out/support/sft.md"))
    assert {result.dataset_split for result in card.data.eval_results} == {"validation", "test"}
    for words in (
        "data/weekly.csv",
        "s on cpu",
        "burnish run params/support.yaml --stage sft",
        "trainer.learning_rate",
    ):
        assert words in card.text
    assert "## Results" in shell.runs("sft")[0].data.tags["mlflow.note.content"]

    with listening() as webhook:
        schedule[schedule.index("--cron") + 1] = "* * * * * */15"
        scheduler = shell.start(*schedule, ALERTS=webhook.url)
        try:
            api = re.search(r"Prefect: (\S+)", scheduler.stdout.readline())[1] + "/api"

            def ended():
                started = {
                    "flow_runs": {"state": {"type": {"not_any_": ["SCHEDULED", "PENDING"]}}},
                    "flows": {"name": {"any_": ["burnish"]}},
                }
                return [run for run in httpx.post(f"{api}/flow_runs/filter", json=started).json() if run["end_time"]]

            # The second has nothing new, and trains nothing.
            assert wait_until(ended)[0]["state_type"] == "COMPLETED"
            assert (len(shell.runs()), webhook.requests) == (runs, [])

            # The third trains on wrong answers, and is refused.
            append(
                weekly,
                [
                    [f"{ending} {prompt}"[:-1] + mark, "I want"]
                    for prompt, _ in rows
                    for ending, mark in [("", "!"), ("I", "?")]
                ]
                + [[prompt, "I want" + " I" * n] for prompt, _ in rows for n in range(2)],
            )
            (heard,) = wait_until(lambda: webhook.requests, 400)
            assert (heard.json["event"], heard.json["version"]) == ("refusal", 1)
            spans = wait_until(
                lambda: (found := ended()) and any(run["total_run_time"] > 15 for run in found) and found
            )
            spans = sorted((run["start_time"], run["end_time"]) for run in spans)
            assert all(spans[index][1] <= spans[index + 1][0] for index in range(len(spans) - 1))
        finally:
            scheduler.send_signal(signal.SIGTERM)
        shell.finish(scheduler)
    wait_until(lambda: not shell.processes(), 60)
    assert (shell.root / "out/support/sft/model/model.safetensors").read_bytes() != weights
    assert (receipt()["outcome"], receipt()["version"]) == ("refused", 1)
    assert "significantly worse" in receipt()["summary"]
    assert [version.aliases for version in [shell.mlflow().get_model_version("support", "1")]] == [["champion"]]
    assert len(shell.mlflow().search_model_versions()) == 1
    report = shell.read("out/support/report.html")
    assert "release: refused." in report
    assert re.findall(r'<td class="(\w+)">', report)[0] == "bad"
    assert not re.search(r'(src|href)=(?!"#)|url\((?!#)', report)

    for command in after:
        shell(*command)
    assert (shell.root / after[-1][3] / "model.safetensors").read_bytes() == weights
    assert "no earlier champion" in shell("burnish", "rollback", "params/support.yaml", status=2)
