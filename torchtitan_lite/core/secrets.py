"""Keeps passwords and tokens out of logs, results and commands."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

HIDDEN = "***"

# Hiding every "1" or "true" would ruin a log and protect nothing.
_MIN_SECRET_LENGTH = 6
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|ACCESSKEY|PRIVATEKEY|TOKEN(?!IZ|S)"
    r"|(^|_)(KEY|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK)(_|$)|_PWD$",
    re.IGNORECASE,
)
_PATH_VARIABLE = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)

# In these patterns, group 1 stays and group 2 is the secret.
_IN_ANY_TEXT = (
    re.compile(r"(://[^\s/:@]{0,256}:)([^\s/]{1,1024})(?=@)"),
    # Under other schemes a lone name is a user or a container, as in ssh://git@host.
    re.compile(r"(https?://)([^\s/:@?#\"']{1,1024})(?=(?::\*\*\*|:)?@)"),
    re.compile(
        r"([?&](?:[\w-]{0,40}(?:token|secret|password|signature|credential|api[-_]?key|access[-_]?key)|key|sig|auth)=)"
        r"([^\s&#\"'<>\\]{1,4096})",
        re.IGNORECASE,
    ),
    re.compile(r"([Aa]uthorization[\"']?: ?[\"']?(?:Bearer|Basic|[Tt]oken) )([\w.~+/=-]{1,4096})"),
)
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
    values |= {match[2] for text in (*env.values(), *args) for form in _IN_ANY_TEXT for match in form.finditer(text)}
    values |= {value for _, value in _secret_args(args)}
    lines = {line for value in values for line in value.splitlines() if len(line.strip()) >= _MIN_SECRET_LENGTH}
    # A message may be escaped twice, as when an exception's repr is logged as JSON.
    return sorted(_with_escapes(_with_escapes(lines)), key=len, reverse=True)


def hide(text: str, values: Iterable[str]) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    for form in _IN_ANY_TEXT if "://" in text or "=" in text or "uthorization" in text else ():
        text = form.sub(rf"\1{HIDDEN}", text)
    return text


def redact(text: str, env: Mapping[str, str], args: Sequence[str] = ()) -> str:
    """The text without the secrets of these variables and arguments, and without those in any URL."""
    return hide(text, secret_values(env, args))


def redact_args(args: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Unlike in a log, even a short secret can be found here, by its place."""
    masked = list(args)
    for position, value in _secret_args(args):
        before, found, after = masked[position].rpartition(value)
        masked[position] = before + HIDDEN + after if found else masked[position]
    values = secret_values(env, args)
    return [hide(arg, values) for arg in masked]


def _secret_args(args: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The secrets that a name gives away, each with the position of its argument."""
    for position, arg in enumerate(args):
        pairs = [(match[1], match[2] or match[3] or match[4]) for match in _PAIR.finditer(arg)]
        if assignment := _ASSIGNMENT.fullmatch(arg):
            pairs.insert(0, (assignment[1], assignment[2]))
        option = _OPTION.fullmatch(args[position - 1]) if position else None
        if option and arg and not _OPTION.match(arg):
            pairs.insert(0, (option[1], arg))
        yield from ((position, value) for name, value in pairs if _is_secret_option(name, value))


def _is_secret_option(name: str, value: str) -> bool:
    """Only the name's last word counts, so `--tokenizer`, `--pad-token-id` and `--key-dim` are ordinary."""
    name = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _NOT_A_SECRET.fullmatch(value):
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
