import json
import shutil
import subprocess

import pytest
from loopback import listening
from workspaces import SHORT_CHAIN, Shell, wait_until

from burnish.servers import free_port

RUN, WEIGHTS = ("burnish", "run"), "out/toy/sft/model/weights.txt"


@pytest.fixture
def s3(tmp_path):
    """SeaweedFS, on loopback."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    import s3fs

    ports = {
        f"-{part}.{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("port", "port.grpc")
    }
    options = [f"{name}={port}" for name, port in ports.items()]
    options += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
    ]
    user = {"name": "tester", "credentials": [{"accessKey": "key", "secretKey": "word"}], "actions": ["Admin"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [user]}))
    with (tmp_path / "weed.log").open("w") as log:
        command = ["weed", "server", "-s3", f"-dir={tmp_path}", f"-s3.config={tmp_path}/s3.json", *options]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    url = f"http://127.0.0.1:{ports['-s3.port']}"

    def has_bucket():
        assert process.poll() is None, (tmp_path / "weed.log").read_text()[-2000:]
        try:
            s3fs.S3FileSystem(key="key", secret="word", endpoint_url=url).mkdir("models")
        except Exception:  # noqa: BLE001 (it is still starting)
            return False
        return True

    try:
        wait_until(has_bucket)
        yield {
            "url": "s3://models/toy",
            "endpointurl": url,
            "access_key_id": "key",
            "secret_access_key": "word",
            "region": "us-east-1",
        }
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def folder(tmp_path):
    return {"url": str(tmp_path / "remote")}


def set_remote(shell, settings):
    shell.write(
        ".dvc/config",
        "[core]\nremote = store\n['remote \"store\"']\n"
        + "".join(f"{key} = {value}\n" for key, value in settings.items()),
    )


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
    assert "everything is up to date" in clone(*RUN)
    assert (clone.read("data/rows.txt"), clone.read(WEIGHTS)) == ("a\nb\n", "a b sft=0.1")
    # No commit has this result. The run cache does.
    assert "restored from DVC's cache" in clone(*RUN, "--set", "sft.beta=0.2")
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
