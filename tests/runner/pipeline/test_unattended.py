"""What a run meets when nobody is watching: bad journals, odd failures, closed pipes and read-only disks."""

import json
import shutil

import pytest
from loopback import listening
from workspaces import SHORT_CHAIN, UNPRIVILEGED

from burnish import api
from burnish.errors import UserError
from burnish.runner.notifications import Hooks
from burnish.tracking.journal import Outbox, open_run
from burnish.tracking.shipper import Shipper

RECIPE = "params/toy.yaml"


@pytest.mark.parametrize("bad", [b'{"event": "metrics", "values": {"loss": 0.***59}}', b"\0\0\xff", b"[]"])
def test_a_bad_journal_line_is_reported_and_blocks_nothing(shell, bad):
    outbox = Outbox(shell.root / ".burnish")
    for name in ("first", "second"):
        with open_run(outbox, name, "toy", name, None, {}, {}) as journal:
            journal.metrics({"loss": 1})
            journal.write("tags", tags={"burnish.error": "a\0b\udcff"})
    start, rest = (first := outbox.journals()[0]).read_bytes().split(b"\n", 1)
    first.write_bytes(b"\n".join([start, bad, rest]))
    Shipper(outbox, shell.mlflow()).ship_all()
    assert [(run.info.status, run.data.metrics, run.data.tags["burnish.error"]) for run in shell.runs()] == [
        ("FINISHED", {"loss": 1}, "a\ufffdb\ufffd")
    ] * 2
    assert outbox.journals() == []
    assert str(kept := first.with_suffix(".damaged")) in outbox.refusal.read_text()
    assert bad in kept.read_bytes()


@pytest.mark.parametrize("middle", ["x" * 300_000, "\0", "\udcff"], ids=["long", "NUL", "surrogate"])
def test_any_failure_reaches_its_hooks(tmp_path, middle):
    with listening() as webhook:
        hooks = Hooks(failure=['printf %s "$BURNISH_TEXT" > heard', webhook.url])
        assert hooks.call("failure", {"text": f"sft failed: {middle} out of memory"}, tmp_path, print) == []
    text = (tmp_path / "heard").read_text()
    assert text == webhook.requests[0].json["text"]
    assert text.startswith("sft failed: ") and text.endswith(" out of memory") and len(text) <= 2000


def test_a_run_outlives_its_reader_and_the_api_gives_what_follows_always(shell, monkeypatch):
    export = "  rows: {kind: command, cmd: cp ../outside.txt $BURNISH_OUT, always: true}"
    shell.write(RECIPE, SHORT_CHAIN.replace(SHORT_CHAIN.splitlines()[2], export))
    shell.write("../outside.txt", "one")
    running = shell.start("burnish", "run")
    running.stdout.close()
    assert (running.wait(), running.stderr.read()) == (0, "")

    monkeypatch.setenv("PYTHONPATH", shell.env["PYTHONPATH"])
    pipeline = api.Pipeline(shell.root, shell.root / RECIPE)
    assert list(outputs := pipeline.outputs()) == ["rows", "sft"]
    assert (outputs["sft"].folder / "model/weights.txt").read_text() == "one sft=0.1"
    shell.write("../outside.txt", "two")
    shell("dvc", "repro", "--single-item", "rows")
    with pytest.raises(UserError, match="sft is not up to date: out/toy/rows/files changed"):
        pipeline.output("sft")


def test_status_works_in_a_read_only_workspace(shell):
    shell.write(RECIPE, SHORT_CHAIN)
    (shell.home / "safetensors").touch()
    shell("burnish", "plan")
    shell("dvc", "repro")
    with open_run(Outbox(shell.root / ".burnish"), "unsent", "toy", "unsent", None, {}, {}):
        pass

    def states():
        shell("chmod", "-R", "a-w", ".")
        assert "denied" in shell(*UNPRIVILEGED, "touch", ".burnish/probe", status=1, LC_ALL="C")
        said = shell(*UNPRIVILEGED, "burnish", "status", "--json")
        shell("chmod", "-R", "u+w", ".")
        return {name: one["why"] for name, one in json.loads(said).items()}

    assert states() == {"rows": [], "sft": []}
    # As in a clone, where DVC has yet to make its own folders.
    shutil.rmtree(shell.root / ".dvc" / "tmp")
    shell.write("data/rows.txt", "c\n")
    assert states() == {"rows": ["data/rows.txt changed"], "sft": ["it follows rows"]}
