"""Keep tokens and passwords out of whatever burnish prints or stores."""

import os
import re

_NAMES = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|API_?KEY|AUTH_STRING", re.IGNORECASE)
# Such as K8S_SECRET_NAME and HF_TOKEN_PATH, which say where a secret is.
_ABOUT_A_SECRET = re.compile(r"_(NAME|NAMESPACE|REF|FILE|PATH|DIR|TYPE|ENV|VAR)$", re.IGNORECASE)
# With a number as their value, names such as MAX_TOKENS and TOKEN_BUDGET count a model's tokens.
_COUNTS = re.compile(r"TOKENS|TOKEN_[A-Z]|(MAX|MIN|NUM)_", re.IGNORECASE)
_NUMBER = re.compile(r"[\d_,.]{1,15}(e[+-]?\d+)?", re.IGNORECASE)
_PLAIN = re.compile(r"\d{1,15}|[A-Za-z][a-z]{1,14}")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*:)(?!\$)[^/\s@]+(?=@)")
_DATABASES = ("postgres", "mysql", "mssql")
# In a variable that holds a database's URL. There a password may have a bare / or @, or stand in the query.
_DATABASE_PASSWORDS = {re.compile(r"[?&](password=[^&]+)"): "password=***", re.compile(r"://[^/:]*(:.+@)"): ":***@"}
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _is_secret(name, value):
            text = _masked(value, text)
        elif value.startswith(_DATABASES):
            for pattern, mask in _DATABASE_PASSWORDS.items():
                if found := pattern.search(value):
                    text = text.replace(found[1], mask)
    return _HUB_TOKEN.sub("***", _URL_PASSWORD.sub(r"\1***", text))


def variable_in(text: str) -> str | None:
    """Return the name of an environment variable whose secret value is in `text`."""
    secrets = ((name, value) for name, value in os.environ.items() if _is_secret(name, value))
    return next((name for name, value in secrets if _masked(value, text) != text), None)


def _is_secret(name: str, value: str) -> bool:
    if len(value) < 8 or value.startswith("/") or not _NAMES.search(name) or _ABOUT_A_SECRET.search(name):
        return False
    return not (_COUNTS.search(name) and _NUMBER.fullmatch(value))


def _masked(secret: str, text: str) -> str:
    """Mask a secret anywhere, unless it is a plain word or number, which names and numbers can hold by chance."""
    if _PLAIN.fullmatch(secret):
        return re.sub(rf"(?<![\w/-])(?<!\w\.){secret}(?![\w/-]|\.\w)", "***", text)
    return text.replace(secret, "***")
