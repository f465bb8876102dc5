"""Start a private Ray on loopback, for a job with `launcher: ray` when RAY_ADDRESS names no cluster."""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import BurnishError
from burnish.runner.processes.reaper import unmarked

_ADDRESS = "address "


@contextmanager
def local_ray(device_ids: Sequence[str], cores: int) -> Iterator[str]:
    """Run Ray in a subprocess for the block, and yield its address.

    Ray ends when this process does. It has its own session and no reaper's mark, so the signals that stop a job do
    not reach it, and the ranks can save a checkpoint first.
    """
    # Ray reads these when it is imported. The first keeps it on loopback, and the others keep other users out.
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    gpus = list(filter(None, device_ids))
    # Ray's Unix sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file in its HOME, Ray queries the cloud providers' metadata services, even with reports off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        overrides = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, folder, str(cores), str(len(gpus))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=unmarked(os.environ) | overrides,
            text=True,
            start_new_session=True,
        ) as ray:
            announcement = next((line for line in ray.stdout or () if line.startswith(_ADDRESS)), None)
            if announcement is None:
                raise BurnishError("Ray did not start on this machine. The stage's log has what it said.")
            yield announcement.removeprefix(_ADDRESS).strip()


def _serve(folder: str, cores: str, gpus: str) -> None:
    """Start Ray, print its address, and keep it running until standard input closes."""
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False}
    started = ray.init("local", num_cpus=int(cores), num_gpus=int(gpus), _temp_dir=folder, **quiet)
    print(f"{_ADDRESS}{started.address_info['gcs_address']}", flush=True)
    # The parent has stopped reading standard output, so send it to standard error before the pipe fills up.
    os.dup2(2, 1)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
