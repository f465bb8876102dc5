import pytest
from loopback import listening
from object_store import running_s3
from workspaces import SHORT_CHAIN, Shell

RUN, WEIGHTS = ("burnish", "run"), "out/toy/sft/model/weights.txt"


@pytest.fixture
def s3(tmp_path):
    with running_s3(tmp_path) as options:
        yield options


@pytest.fixture
def folder(tmp_path):
    return {"url": str(tmp_path / "remote")}


def set_remote(shell, settings):
    shell.write(
        ".dvc/config",
        "[core]\nremote = store\n['remote \"store\"']\n"
        + "".join(f"{key} = {value}\n" for key, value in settings.items()),
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_fresh_clone_trains_nothing(shell, kind, request):
    set_remote(shell, request.getfixturevalue(kind))
    shell.write("params/toy.yaml", SHORT_CHAIN)
    shell("dvc", "add", "data/rows.txt")
    shell("dvc", "push")
    assert "Pushed" in shell(*RUN)
    shell.commit()
    assert "Pushed" not in shell(*RUN)
    shell(*RUN, "--set", "sft.beta=0.2")
    assert shell.ran() == ["rows", "sft", "sft"]

    shell("git", "clone", "--quiet", ".", "../clone")
    clone = Shell(shell.home / "clone", shell.env)
    said = clone(*RUN)
    assert "sft: pulled." in said and "everything is up to date" in said
    assert (clone.read("data/rows.txt"), clone.read(WEIGHTS)) == ("a\nb\n", "a b sft=0.1")
    # No commit has this result. The run cache does.
    assert "sft: pulled." in clone(*RUN, "--set", "sft.beta=0.2")
    assert (shell.ran(), clone.read(WEIGHTS)) == ([], "a b sft=0.2")


def test_a_remote_that_is_down_loses_nothing_and_hooks_hear_of_faults(shell, folder):
    shell.write("params/toy.yaml", SHORT_CHAIN)
    set_remote(shell, folder)
    (shell.home / "remote").write_text("a file, where a folder should be")
    with listening() as webhook:
        hooks = ("--on-failure", "$ALERTS", "--on-failure", 'echo "$BURNISH_EVENT $BURNISH_RECIPE" >> ../heard')
        assert "$ALERTS, and that environment variable is not set" in shell(*RUN, *hooks, status=2)
        shell.env["ALERTS"] = webhook.url
        assert "Could not push to store" in shell(*RUN, *hooks)
        (shell.home / "remote").unlink()
        assert "Pushed" not in shell(*RUN, "--no-remote")
        assert "Pushed" in shell(*RUN, *hooks)
        shell.write("params/toy.yaml", "stages: [")
        assert "status 7" in shell(*RUN, *hooks, "--on-failure", "exit 7", status=2)
    pushing, reading = (request.json for request in webhook.requests)
    assert "Could not push" in pushing["text"]
    assert (reading["event"], "not valid YAML" in reading["text"]) == ("failure", True)
    assert shell.read("../heard") == "failure toy\n" * 2
    assert shell.ran() == ["rows", "sft"]
