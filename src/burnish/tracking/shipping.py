"""Run the shipper beside a command."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from burnish.system.storage import is_locked
from burnish.tracking.journal import Outbox

_FAREWELL_SECONDS = 60


@contextmanager
def shipping(outbox: Outbox, note: Callable[[str], None]) -> Iterator[None]:
    """A process of its own, which can be killed if MLflow hangs, and which tidies up if we are killed."""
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
            shipper.communicate(timeout=_FAREWELL_SECONDS)
            reason = outbox.trouble.read_text() if outbox.trouble.exists() else shipper.returncode and f"see {log}"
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
    """Log what earlier commands could not, and close the runs of those that were killed."""
    if any(not is_locked(journal.with_suffix(".writer")) for journal in outbox.journals()):
        with shipping(outbox, note):
            pass
