"""Keep tokens and passwords out of whatever burnish prints or stores."""

import os
import re

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|API_?KEY|AUTH_STRING", re.IGNORECASE)
# Names such as K8S_SECRET_NAME and HF_TOKEN_PATH say where a secret is, and do not hold one.
_ABOUT_A_SECRET = re.compile(r"_(NAME|NAMESPACE|REF|FILE|PATH|DIR|TYPE|ENV|VAR)$", re.IGNORECASE)
# With a number as their value, names such as MAX_TOKENS and TOKEN_BUDGET count a model's tokens.
_TOKEN_COUNT_NAME = re.compile(r"TOKENS|TOKEN_[A-Z]|(MAX|MIN|NUM)_", re.IGNORECASE)
_NUMBER = re.compile(r"[\d_,.]{1,15}(e[+-]?\d+)?", re.IGNORECASE)
_PLAIN_WORD_OR_NUMBER = re.compile(r"\d{1,15}|[A-Za-z][a-z]{1,14}")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*:)(?!\$)[^/\s@]+(?=@)")
_DATABASES = ("postgres", "mysql", "mssql")
# Patterns and their masks for a database's URL, where a password may hold a bare / or @, or stand in the query.
_DATABASE_PASSWORDS = {re.compile(r"[?&](password=[^&]+)"): "password=***", re.compile(r"://[^/:]*(:.+@)"): ":***@"}
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def redact(text: str) -> str:
    """Return `text` with secrets replaced by `***`.

    That covers the values of secret environment variables, passwords in URLs, and Hugging Face tokens.
    """
    for name, value in os.environ.items():
        if _is_secret(name, value):
            text = _masked(value, text)
        elif value.startswith(_DATABASES):
            for pattern, mask in _DATABASE_PASSWORDS.items():
                if password := pattern.search(value):
                    text = text.replace(password[1], mask)
    return _HUB_TOKEN.sub("***", _URL_PASSWORD.sub(r"\1***", text))


def variable_in(text: str) -> str | None:
    """Return the name of an environment variable whose secret value is in `text`, or None."""
    for name, value in os.environ.items():
        if _is_secret(name, value) and _masked(value, text) != text:
            return name
    return None


def _is_secret(name: str, value: str) -> bool:
    if len(value) < 8 or value.startswith("/") or not _SECRET_NAME.search(name) or _ABOUT_A_SECRET.search(name):
        return False
    return not (_TOKEN_COUNT_NAME.search(name) and _NUMBER.fullmatch(value))


def _masked(secret: str, text: str) -> str:
    """Replace `secret` in `text`.

    A secret that is a plain word or number could be part of a name or number by chance, so it is replaced only where
    it stands alone.
    """
    if _PLAIN_WORD_OR_NUMBER.fullmatch(secret):
        return re.sub(rf"(?<![\w/-])(?<!\w\.){secret}(?![\w/-]|\.\w)", "***", text)
    return text.replace(secret, "***")
