"""Retry calls over the network after transient errors."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NoReturn, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from burnish.errors import BurnishError, CodeFault, Interrupted

T = TypeVar("T")

# Seconds to wait before each retry.
PAUSES = (1, 2, 4, 8, 16)
# While a server keeps saying when to come back, one call waits for up to this many seconds in all.
PATIENCE = 1800


def with_retries(
    call: Callable[[], T], what: str, note: Callable[[str], None], sleep: Callable[[float], object] = time.sleep
) -> T:
    """Return `call()`, retrying after a transient network error. Any other error is raised at once.

    `what` completes "Could not ...", both in the `note` before each retry and in the final error. A server's
    `Retry-After` header is obeyed, and those pauses do not use up the retries.
    """
    failures = 0  # of those without that header

    def pause(state: RetryCallState) -> float:
        nonlocal failures
        if (seconds := _retry_after(_error_of(state))) is not None:
            return max(seconds, PAUSES[0])
        failures += 1
        return PAUSES[min(failures, len(PAUSES)) - 1]

    def is_hopeless(state: RetryCallState) -> bool:
        return failures > len(PAUSES) or state.idle_for + state.upcoming_sleep > PATIENCE

    def announce(state: RetryCallState) -> None:
        note(f"Could not {what}: {transient_cause(_error_of(state))}. Trying again in {state.upcoming_sleep:g} s.")

    def give_up(state: RetryCallState) -> NoReturn:
        error = _error_of(state)
        message = f"Could not {what}, in {state.attempt_number} tries: {transient_cause(error)}."
        if seconds := _retry_after(error):
            message += f" It asks to be left alone for {seconds:,.0f} s."
        if isinstance(error, BurnishError):
            message = f"{message} {error}".strip()
        raise BurnishError(message) from error

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and transient_cause(error) is not None),
        stop=is_hopeless,
        wait=pause,
        sleep=sleep,  # type: ignore[arg-type]
        before_sleep=announce,
        retry_error_callback=give_up,
    )
    return retrying(call)


def _error_of(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _retry_after(error: BaseException | None) -> float | None:
    """Return the seconds that the server behind `error` asks for. Its header holds a number or a date."""
    while error is not None and _status(error) is None:
        error = error.__cause__ or error.__context__
    header = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    with suppress(ValueError):
        is_number = header.replace(".", "", 1).isdecimal()
        return float(header) if is_number else max(0, round(parsedate_to_datetime(header).timestamp() - time.time()))
    return None


def refusal_cause(error: Exception) -> str:
    """Describe a permanent failure of a call to the Hub, in a few words."""
    status = _status(error)
    return f"the Hub answered {status}" if status else str(error).splitlines()[0].rstrip(".")


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def transient_cause(error: BaseException | None) -> str | None:
    """Describe the transient network fault behind `error`, or return None if a retry would not help.

    Clients wrap the network's errors in their own, so this follows the chain of causes. The description holds no URL.
    """
    while error is not None and not isinstance(error, Interrupted | CodeFault):
        if (status := _status(error)) is not None:
            return f"the server answered {status}" if status in (408, 429) or status >= 500 else None
        # By name, since each HTTP client has classes of its own, and importing them all would be slow.
        names = {base.__name__ for base in type(error).__mro__}
        if "OfflineModeIsEnabled" in names:
            return None
        if names & {"TransportError", "ConnectionError", "TimeoutError"}:
            return f"the connection failed ({type(error).__name__})"
        error = error.__cause__ or error.__context__
    return None
