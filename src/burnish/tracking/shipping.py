"""Start the shipper process for the length of a command, and tell the user what it could not send to MLflow."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from burnish.system.storage import is_locked
from burnish.tracking.journal import Outbox

_LAST_PASS_SECONDS = 60  # how long a command that has finished waits for the shipper


@contextmanager
def shipping(outbox: Outbox, note: Callable[[str], None]) -> Iterator[None]:
    """Run the shipper during the block, and wait for its last pass afterwards.

    It is a separate process so that we can kill it if MLflow hangs, and so that it can close our runs if we are
    killed.
    """
    outbox.folder.mkdir(parents=True, exist_ok=True)
    outbox.trouble.unlink(missing_ok=True)
    log = outbox.stores / "logs" / "mlflow.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        command = [sys.executable, "-P", "-m", "burnish.tracking.shipper", str(outbox.stores)]
        shipper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True)
    try:
        yield
    finally:
        try:
            shipper.communicate(timeout=_LAST_PASS_SECONDS)
            if outbox.trouble.exists():
                reason = outbox.trouble.read_text()
            else:
                reason = f"see {log}" if shipper.returncode else ""
        except subprocess.TimeoutExpired:
            shipper.kill()
            shipper.wait()
            reason = "it is too slow"
        if reason:
            note(f"MLflow has not got everything ({reason}). The next burnish command will log the rest.")
        if outbox.refusal.exists():
            note(outbox.refusal.read_text())
            outbox.refusal.unlink(missing_ok=True)


def ship_leftovers(outbox: Outbox, note: Callable[[str], None]) -> None:
    """Send what earlier commands could not, and close the MLflow runs of commands that were killed."""
    if any(not is_locked(journal.with_suffix(".writer")) for journal in outbox.journals()):
        with shipping(outbox, note):
            pass
