"""The errors that burnish raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = tuple[str | int, ...]


class BurnishError(Exception):
    """A run cannot go on, and the message says why."""

    exit_status = 1


class Interrupted(BurnishError):
    """A stage was told to stop, or an input of its was edited. Its work so far is still good."""


class UserError(BurnishError):
    """The user's input is wrong. The message names the place, the cause and the mend."""

    exit_status = 2


class CodeFault(Exception):
    """What the user's own code did wrong, as the end of a sentence. It is never tried again."""


class AnswerTimeout(Exception):
    """A verifier raises this when one answer takes too long to check. That answer scores 0 and is counted."""


class SettingError(UserError):
    """A stage's setting is wrong. The recipe puts the file, the line and the dotted key before `problem`."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.key))} {self.problem}".lstrip()


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them if none is near and they are few."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f" Did you mean {nearest[0]}?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else ""


@contextmanager
def under(*key: str | int) -> Iterator[None]:
    """Put `key` before the key of a `SettingError`, for settings that are nested in others."""
    try:
        yield
    except SettingError as error:
        raise SettingError((*key, *error.key), error.problem) from error
