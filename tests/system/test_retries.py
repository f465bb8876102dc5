import time
from email.utils import formatdate
from types import SimpleNamespace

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


def busy(retry_after):
    error = OSError()
    error.response = SimpleNamespace(status_code=429, headers={"retry-after": retry_after})
    return error


def test_a_servers_own_pauses_are_obeyed_and_use_up_no_retry():
    slept = []
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    errors = [busy("45"), busy("1.5"), busy(in_a_minute), busy("soon"), busy("45")]
    assert with_retries(failing(*errors), "ask", print, slept.append) == "done"
    assert slept == [45, 1.5, pytest.approx(60, abs=10), 0, 45]


def test_a_pause_of_hours_is_not_waited_for():
    slept = []
    with pytest.raises(BurnishError, match="left alone for 7,200 s"):
        with_retries(failing(busy("7200")), "ask", print, slept.append)
    assert slept == []
