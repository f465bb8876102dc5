"""A Ray of the stage's own, on loopback, for when no cluster is named."""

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
    """Its address. It ends when this process does, and hears none of the signals that ask the stage to save first."""
    # Ray reads these when it is imported. The first keeps it on loopback, and the others keep other users out.
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    gpus = list(filter(None, device_ids))
    # Its sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks the clouds' metadata services where it is, even with reports off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        command = [sys.executable, "-P", "-m", __name__, folder, str(cores), str(len(gpus))]
        pipe, environment = subprocess.PIPE, unmarked(os.environ) | own
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, text=True, start_new_session=True
        ) as ray:
            if not (line := next((line for line in ray.stdout or () if line.startswith(_ADDRESS)), None)):
                raise BurnishError("Ray did not start on this machine. The stage's log has what it said.")
            yield line.removeprefix(_ADDRESS).strip()


def _serve(folder: str, cores: str, gpus: str) -> None:
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False}
    started = ray.init("local", num_cpus=int(cores), num_gpus=int(gpus), _temp_dir=folder, **quiet)
    print(f"{_ADDRESS}{started.address_info['gcs_address']}", flush=True)
    # Nobody reads the pipe any more.
    os.dup2(2, 1)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
