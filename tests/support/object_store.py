"""SeaweedFS's S3 server, on loopback, with the bucket `models`."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from workspaces import wait_until

from burnish.system.servers import free_port


@contextmanager
def running_s3(tmp_path):
    """Gives the options of a DVC remote on it."""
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
