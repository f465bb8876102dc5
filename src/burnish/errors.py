"""The errors that burnish raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

__all__ = ["AnswerTimeout", "BurnishError", "SettingError", "UserError"]

# The path to a setting in a recipe, such as ("stages", "dpo", "rewards", 0).
Key = tuple[str | int, ...]


class BurnishError(Exception):
    """A run cannot go on, and the message says why."""

    exit_status = 1
    is_worth_retrying = True  # whether a stage's `retries` apply


class Interrupted(BurnishError):
    """A stage was told to stop, or one of its inputs was edited. Its work so far is still good."""


class Pruned(Interrupted):
    """A sweep stopped a stage whose validation score was hopeless."""

    is_worth_retrying = False


class UserError(BurnishError):
    """The user's input is wrong. The message names the place, the cause and the fix."""

    exit_status = 2
    is_worth_retrying = False


class ScriptFailed(UserError):
    """The user's script ended with an error. Its cause may pass, as when a database is down."""

    is_worth_retrying = True


class TimedOut(BurnishError):
    """A stage took longer than its `resources.timeout_minutes`."""


class CodeFault(Exception):
    """The user's own code misbehaved, which is never retried. The message is written to end the caller's sentence."""


class AnswerTimeout(Exception):
    """Raised by a verifier when one completion takes too long to check. That completion scores 0 and is counted."""


class SettingError(UserError):
    """A setting is wrong. `problem` continues a sentence that starts with the key, as in "is missing."

    The recipe loader puts the file and the line in front.
    """

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.key))} {self.problem}".lstrip()


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint for a misspelt word, with a leading space, to append to a message.

    It offers the nearest known word. If none is near, it lists up to 20 known words, and is empty if there are more.
    """
    names = sorted(known)
    longer = [name for name in names if name.startswith(f"{word}_")]
    if nearest := longer if len(longer) == 1 else difflib.get_close_matches(word, names, n=1):
        return f" Did you mean {nearest[0]}?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else ""


@contextmanager
def under(*key: str | int) -> Iterator[None]:
    """Prefix `key` to the key of any `SettingError` raised inside, for settings that are nested in others."""
    try:
        yield
    except SettingError as error:
        raise SettingError((*key, *error.key), error.problem) from error
