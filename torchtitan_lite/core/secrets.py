"""Keeps passwords and tokens out of logs, results and commands."""

import re
from collections.abc import Mapping

HIDDEN = "***"

# Hiding every "1" or "true" would ruin a log and protect nothing.
_MIN_SECRET_LENGTH = 6
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|ACCESSKEY|PRIVATEKEY|TOKEN(?!IZ|S)"
    r"|(^|_)(KEY|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK)(_|$)|_PWD$",
    re.IGNORECASE,
)
_PATH_VARIABLE = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)([^\s/]{1,1024})(?=@)")


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _PATH_VARIABLE.search(name)


def secret_values(env: Mapping[str, str]) -> list[str]:
    """Longest first, so that a secret that contains another is hidden completely."""
    values = {line for name, value in env.items() if is_secret(name) for line in value.splitlines()}
    values |= {match[2] for value in env.values() for match in _URL_PASSWORD.finditer(value)}
    return sorted((value for value in values if len(value.strip()) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def hide(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    return _URL_PASSWORD.sub(rf"\1{HIDDEN}", text)


def redact(text: str, env: Mapping[str, str]) -> str:
    """The text without the values of `env`'s secret-looking variables, and without any URL's password."""
    return hide(text, secret_values(env))
