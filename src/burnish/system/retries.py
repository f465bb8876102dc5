"""Retry calls over the network after transient errors."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

from burnish.errors import BurnishError, CodeFault, Interrupted

T = TypeVar("T")

# Seconds to wait before each retry.
PAUSES = (1, 2, 4, 8, 16)


def with_retries(call: Callable[[], T], what: str, note: Callable[[str], None]) -> T:
    """Return `call()`, retrying after a transient network error. Any other error is raised at once.

    `what` completes "Could not ...", both in the `note` before each retry and in the final error.
    """

    def announce(state: RetryCallState) -> None:
        note(f"Could not {what}: {transient_cause(_error_of(state))}. Trying again in {state.upcoming_sleep:g} s.")

    def give_up(state: RetryCallState) -> NoReturn:
        error = _error_of(state)
        message = f"Could not {what}, in {state.attempt_number} tries: {transient_cause(error)}."
        if isinstance(error, BurnishError):
            message = f"{message} {error}".strip()
        raise BurnishError(message) from error

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and transient_cause(error) is not None),
        stop=stop_after_attempt(len(PAUSES) + 1),
        wait=wait_chain(*map(wait_fixed, PAUSES)),
        before_sleep=announce,
        retry_error_callback=give_up,
    )
    return retrying(call)


def _error_of(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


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
