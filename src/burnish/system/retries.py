"""Try a call to the Hub again while its failure may pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from burnish.errors import BurnishError, CodeFault, Interrupted

T = TypeVar("T")

PAUSES = (1, 2, 4, 8, 16)


def with_retries(call: Callable[[], T], what: str, note: Callable[[str], None]) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return call()
        except Exception as error:
            if (cause := passing_cause(error)) is None:
                raise
            if (pause := next(pauses, None)) is None:
                ours = error if isinstance(error, BurnishError) else ""
                raise BurnishError(f"Could not {what}, in {len(PAUSES) + 1} tries: {cause}. {ours}".strip()) from error
            note(f"Could not {what}: {cause}. Trying again in {pause} s.")
            time.sleep(pause)


def refusal_cause(error: Exception) -> str:
    """Words for a failure that another try would not mend."""
    status = _status(error)
    return f"the Hub answered {status}" if status else str(error).splitlines()[0].rstrip(".")


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def passing_cause(error: BaseException | None) -> str | None:
    """Clients wrap the network's errors in their own, so look through the chain. It leaves out URLs."""
    while error is not None and not isinstance(error, Interrupted | CodeFault):
        if (status := _status(error)) is not None:
            return f"the server answered {status}" if status in (408, 429) or status >= 500 else None
        names = {base.__name__ for base in type(error).__mro__}
        if "OfflineModeIsEnabled" in names:
            return None
        if names & {"TransportError", "ConnectionError", "TimeoutError"}:
            return f"the connection failed ({type(error).__name__})"
        error = error.__cause__ or error.__context__
    return None
