import pytest

from burnish.errors import BurnishError
from burnish.system import retries
from burnish.system.retries import with_retries


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0.01))


def failing(*errors):
    """Return a function that raises each error in turn, and then returns "done"."""
    left = list(errors)

    def call():
        if left:
            raise left.pop(0)
        return "done"

    return call


def test_each_retry_is_announced_with_its_pause():
    notes = []
    assert with_retries(failing(ConnectionError(), TimeoutError()), "ask", notes.append) == "done"
    assert notes == [
        "Could not ask: the connection failed (ConnectionError). Trying again in 0 s.",
        "Could not ask: the connection failed (TimeoutError). Trying again in 0.01 s.",
    ]


def test_the_last_failure_is_the_cause_and_keeps_its_own_message():
    last = BurnishError("Check the name.")
    last.__cause__ = TimeoutError()
    with pytest.raises(BurnishError) as raised:
        with_retries(failing(ConnectionError(), ConnectionError(), last), "ask", print)
    assert str(raised.value) == "Could not ask, in 3 tries: the connection failed (TimeoutError). Check the name."
    assert raised.value.__cause__ is last


def test_other_errors_and_interruptions_are_not_retried():
    with pytest.raises(ValueError, match="bad"):
        with_retries(failing(ValueError("bad")), "ask", print)
    interruption = KeyboardInterrupt()
    interruption.__context__ = ConnectionError()
    with pytest.raises(KeyboardInterrupt):
        with_retries(failing(interruption), "ask", print)
