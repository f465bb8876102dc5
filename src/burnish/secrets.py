"""Keep tokens and passwords out of whatever burnish prints or stores."""

import os
import re

_NAMES = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|API_?KEY|AUTH_STRING", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*:)(?!\$)[^/\s@]+(?=@)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _NAMES.search(name) and not value.startswith("/"):
            text = text.replace(value, "***")
    return _HUB_TOKEN.sub("***", _URL_PASSWORD.sub(r"\1***", text))
