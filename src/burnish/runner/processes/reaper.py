"""Leave no process behind, even after SIGKILL, which runs no clean-up of ours.

A process that starts others marks them in their environment, and starts a reaper. When the process ends, in
whatever way, the reaper's pipe closes and it ends every marked process that is left.
"""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

# Time for a stage to finish its step and save a checkpoint.
GRACE_SECONDS = 120


@contextmanager
def reaping() -> Iterator[None]:
    """On success what is left was left on purpose, such as a server that a user's command restarted."""
    mark = f"BURNISH_OWNER_{uuid.uuid4().hex}"
    # Unmarked, since an outer reaper must not end this one before it has done its work.
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__, mark]
    reaper = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=unmarked(os.environ), start_new_session=True
    )
    os.environ[mark] = "1"
    try:
        yield
        reaper.kill()
    finally:
        del os.environ[mark]
        reaper.communicate()


def unmarked(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith("BURNISH_OWNER_")}


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    for _ in range(GRACE_SECONDS * 10):
        processes = [one for one in psutil.wait_procs(processes, 0.1)[1] if not _is_zombie(one)]
        if not processes:
            return
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _is_zombie(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _marked(mark: str) -> list[psutil.Process]:
    return [one for one in psutil.process_iter(["environ"]) if mark in (one.info["environ"] or ())]


if __name__ == "__main__":
    sys.stdin.read()
    # Again, for whatever was being started just then.
    for _ in range(3):
        end_processes(_marked(sys.argv[1]))
