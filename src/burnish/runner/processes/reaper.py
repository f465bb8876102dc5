"""Leave no child process behind, even after SIGKILL, which gives us no chance to clean up.

A process that starts others sets an environment variable as a mark, which all of its descendants inherit. It also
starts a reaper: a small process that waits on a pipe. However the owner ends, the pipe closes, and the reaper ends
every process that still has the mark.
"""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

# The time between SIGTERM and SIGKILL, in which a job can finish its optimiser step and save a checkpoint.
GRACE_SECONDS = 120


@contextmanager
def reaping() -> Iterator[None]:
    """End the processes started within the block, if the block raises or this process is killed.

    If the block succeeds they are left running, since that is deliberate: a user's command may restart a server.
    """
    mark = f"BURNISH_OWNER_{uuid.uuid4().hex}"
    reaper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=unmarked(os.environ),  # or an outer reaper could end this one before it has done its work
        start_new_session=True,
    )
    os.environ[mark] = "1"
    try:
        yield
        reaper.kill()
    finally:
        del os.environ[mark]
        reaper.communicate()


def unmarked(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without marks, for a process that no reaper should end."""
    return {name: value for name, value in environment.items() if not name.startswith("BURNISH_OWNER_")}


def end_processes(processes: list[psutil.Process]) -> None:
    """Send SIGTERM to the processes, and SIGKILL to those that are still running after the grace period."""
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    # Not one long `wait_procs`: it counts a zombie as alive, and would wait out the whole grace period for it.
    for _ in range(GRACE_SECONDS * 10):
        _gone, alive = psutil.wait_procs(processes, 0.1)
        processes = [process for process in alive if not _is_zombie(process)]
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
    return [process for process in psutil.process_iter(["environ"]) if mark in (process.info["environ"] or ())]


if __name__ == "__main__":
    sys.stdin.read()  # returns when the owner closes the pipe or dies
    # Repeat, to catch processes that were being started during the previous pass.
    for _ in range(3):
        end_processes(_marked(sys.argv[1]))
