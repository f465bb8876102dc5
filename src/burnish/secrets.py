"""Keep tokens and passwords out of whatever burnish prints or stores."""

import os
import re

_NAMES = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|API_?KEY|AUTH_STRING", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*:)(?!\$)[^/\s@]+(?=@)")
_DATABASES = ("postgres", "mysql", "mssql")
# In a variable that holds a database's URL. There a password may have a bare / or @, or stand in the query.
_DATABASE_PASSWORDS = {re.compile(r"[?&](password=[^&]+)"): "password=***", re.compile(r"://[^/:]*(:.+@)"): ":***@"}
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _NAMES.search(name) and not value.startswith("/"):
            text = text.replace(value, "***")
        elif value.startswith(_DATABASES):
            for pattern, mask in _DATABASE_PASSWORDS.items():
                if found := pattern.search(value):
                    text = text.replace(found[1], mask)
    return _HUB_TOKEN.sub("***", _URL_PASSWORD.sub(r"\1***", text))
