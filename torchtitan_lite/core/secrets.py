"""Keeps passwords and tokens out of suites, logs, results and commands."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from urllib.parse import quote

from torchtitan_lite.core.errors import UsageError

HIDDEN = "***"
VARIABLE = re.compile(r"\{env:([A-Za-z_][A-Za-z0-9_]*)\}")
"""How a suite names a variable, in an argument or in a value of `env`. The variable's value counts as a secret."""

# Hiding every "1" or "true" would ruin a log and protect nothing.
_MIN_SECRET_LENGTH = 6
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|ACCESSKEY|PRIVATEKEY|TOKEN(?!IZ|S)"
    r"|(^|_)(KEY|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK)(_|$)|_PWD$",
    re.IGNORECASE,
)
_PATH_VARIABLE = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)

# A variable's name, in a suite or in a shell command, is no secret.
_NOT_A_NAME = r"""(?!\{env:|'?"\$\w+")"""
# In these patterns, group 1 stays and group 2 is the secret.
_IN_ANY_TEXT = (
    re.compile(r"(://[^\s/:@{]{0,256}:)" + _NOT_A_NAME + r"([^\s/]{1,1024})(?=@)"),
    # Under other schemes a lone name is a user or a container, as in ssh://git@host.
    re.compile(r"(https?://)([^\s/:@?#\"']{1,1024})(?=(?::\*\*\*|:)?@)"),
    re.compile(
        r"([?&](?:[\w-]{0,40}(?:token|secret|password|signature|credential|api[-_]?key|access[-_]?key)|key|sig|auth)=)"
        rf"{_NOT_A_NAME}([^\s&#\"'<>\\]{{1,4096}})",
        re.IGNORECASE,
    ),
    re.compile(r"([Aa]uthorization[\"']?: ?[\"']?(?:Bearer|Basic|[Tt]oken) )([\w.~+/=-]{1,4096})"),
)
_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?')
_OPTION = re.compile(r"--?([^\W\d][\w.-]{0,200})")
_ASSIGNMENT = re.compile(r"[-+~]{0,2}([^\W\d][\w.-]{0,200})=(.+)", re.DOTALL)
# A pair inside a longer argument, such as a JSON object or `a=1,b=2`. The lookahead lets pairs nest.
_PAIR = re.compile(r"""(?<![\w.])(?=([\w.-]{1,200})["']? ?[=:] ?(?:"([^"]+)"|'([^']+)'|([^\s,;&"'{}]{1,4096})))""")

_SECRET_OPTION = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|(^|_)(pwd|pat|auth|cookie|webhook)"
    r"|(api|access|secret|private|auth|account|client|license|encryption|signing|subscription|wandb)_?key)$"
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(pad|padding|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|image|video|audio|per|next|first|last"
    r"|max|min|num|placeholder|initializer|prompt|class)_?token$"
)
_NOT_A_SECRET = re.compile(r"true|false|none|null|yes|no|on|off|auto|[01]", re.IGNORECASE)
_TOKEN_OF_A_VOCABULARY = re.compile(r"-?\d{1,6}|<.*>|\[.*\]")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+/=-]{16,4096}")


def is_secret(name: str) -> bool:
    """Whether an environment variable of this name holds a secret."""
    return bool(_SECRET_NAME.search(name)) and not _PATH_VARIABLE.search(name)


def secret_values(env: Mapping[str, str], args: Sequence[str] = ()) -> list[str]:
    """Each secret in all its spellings. Longest first, so that a secret that contains another is hidden completely."""
    values = {value for name, value in env.items() if is_secret(name)}
    values |= {source.get(name, "") for name in named_variables([*env.values(), *args]) for source in (env, os.environ)}
    values = {value for value in values if not VARIABLE.search(value)}
    values |= {match[2] for text in (*env.values(), *args) for form in _IN_ANY_TEXT for match in form.finditer(text)}
    values |= {value for _, _, value in _secret_args(args)}
    lines = {line for value in values for line in value.splitlines() if len(line.strip()) >= _MIN_SECRET_LENGTH}
    # A message may be escaped twice, as when an exception's repr is logged as JSON.
    return sorted(_with_escapes(_with_escapes(lines)), key=len, reverse=True)


def hide(text: str, values: Iterable[str]) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    for form in _IN_ANY_TEXT if "://" in text or "=" in text or "uthorization" in text else ():
        text = form.sub(rf"\1{HIDDEN}", text)
    return text


def hide_in_json(text: str, values: Sequence[str]) -> str:
    """Only string values change, so that a secret that looks like a number or a key cannot damage the JSON."""

    def masked(match: re.Match[str]) -> str:
        if match[2] or hide(match[1], values) == match[1]:
            return match[0]
        return json.dumps(hide(json.loads(match[1], strict=False), values))

    return text if hide(text, values) == text else _JSON_STRING.sub(masked, text)


def redact(text: str, env: Mapping[str, str], args: Sequence[str] = ()) -> str:
    """The text without the secrets of these variables and arguments, and without those in any URL."""
    return hide(text, secret_values(env, args))


def redact_args(args: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Unlike in a log, even a short secret can be found here, by its place."""
    masked = list(args)
    for position, _, value in _secret_args(args):
        before, found, after = masked[position].rpartition(value)
        masked[position] = before + HIDDEN + after if found else masked[position]
    values = secret_values(env, args)
    return [hide(arg, values) for arg in masked]


def named_variables(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in VARIABLE.findall(text)))


def fill_variables(text: str, env: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        if not env.get(match[1]):  # CI systems give an empty value for a secret that they withhold.
            raise UsageError(f"{match[0]} needs the variable {match[1]}, which is unset or empty; export it first")
        return env[match[1]]

    return VARIABLE.sub(value, text)


def name_secrets(args: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The arguments with `{env:NAME}` in place of each secret, and the variables that give the arguments back.

    A secret that `env` holds keeps that variable's name. No variable of `env` gets another value.
    """
    held = {value: name for name, value in env.items() if is_secret(name) and VARIABLE.fullmatch(f"{{env:{name}}}")}
    named, variables = list(args), {}

    def placeholder(label: str, value: str) -> str:
        stem = re.sub(r"[^A-Z0-9]+", "_", label.upper()).lstrip("_0123456789") or "SECRET"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = held.get(value) or next(name for name in names if name not in env and name not in variables)
        held[value], variables[name] = name, value
        return f"{{env:{name}}}"

    for position, label, value in _secret_args(args):
        before, found, after = named[position].rpartition(value)
        if found and not re.search(r"\{env:\w*$", before):
            named[position] = before + placeholder(label, value) + after
    for position, (label, _, value) in enumerate(arg.partition("=") for arg in named):
        is_variable = label.isupper() and is_secret(label)
        if is_variable and len(value) >= _MIN_SECRET_LENGTH and not VARIABLE.search(value):
            named[position] = f"{label}={placeholder(label, value)}"
    for form in _IN_ANY_TEXT:
        named = [form.sub(lambda match: match[1] + placeholder("URL_SECRET", match[2]), arg) for arg in named]
    for value in sorted((value for value in held if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True):
        outside_names = re.compile(f"{VARIABLE.pattern}|({re.escape(value)})")
        named = [outside_names.sub(lambda m: placeholder("", m[2]) if m[2] else m[0], arg) for arg in named]
    return named, variables


def _secret_args(args: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """The secrets that a name gives away: the position of the argument, the name and the secret."""
    for position, arg in enumerate(args):
        pairs = [(match[1], match[2] or match[3] or match[4]) for match in _PAIR.finditer(arg)]
        if assignment := _ASSIGNMENT.fullmatch(arg):
            pairs.insert(0, (assignment[1], assignment[2]))
        option = _OPTION.fullmatch(args[position - 1]) if position else None
        if option and arg and not _OPTION.match(arg):
            pairs.insert(0, (option[1], arg))
        yield from ((position, name, value) for name, value in pairs if _is_secret_option(name, value))


def _is_secret_option(name: str, value: str) -> bool:
    """Only the name's last word counts, so `--tokenizer`, `--pad-token-id` and `--key-dim` are ordinary."""
    name = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _NOT_A_SECRET.fullmatch(value) or VARIABLE.search(value):
        return False
    if name.endswith("token"):
        return not _VOCABULARY_TOKEN.search(name) and not _TOKEN_OF_A_VOCABULARY.fullmatch(value)
    return bool(_SECRET_OPTION.search(name) or (name.endswith("key") and _LOOKS_RANDOM.fullmatch(value)))


def _with_escapes(values: set[str]) -> set[str]:
    spellings = set(values)
    for value in values:
        data = value.encode(errors="replace")
        spellings |= {
            repr(value)[1:-1],
            repr(f'"{value}')[2:-1],  # Inside a longer text, repr may escape the single quotes too.
            repr(data)[2:-1],
            json.dumps(value)[1:-1],
            json.dumps(value, ensure_ascii=False)[1:-1],
            quote(data, safe=""),
            value.replace("'", "'\"'\"'"),  # As shlex quotes it.
        }
    return spellings
