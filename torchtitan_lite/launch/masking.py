"""Masks secrets in what a job leaves behind, also those that the program puts into its environment as it runs.

A rank masks its own records and traces. Its output, and that of its subprocesses, passes through its supervisor. So the
rank sends each new secret to the supervisor before the variable is set, over a socket that has no file.
"""

import contextlib
import copy
import functools
import hashlib
import json
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import wrapt

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core import file_access
from torchtitan_lite.core.records import Record
from torchtitan_lite.core.secrets import hide, hide_in_json, secret_values
from torchtitan_lite.launch.job import JobSpec

_ADDRESS_VARIABLE = "TITAN_TEST_SUPERVISOR"
_TRACE_LOGGER = "torch.__trace"
_LONGEST_MESSAGE = 2**18
_ANSWER_SECONDS = 5.0

_secrets: list[str] = []
"""All that this rank has had. The program may remove them from its environment."""
_supervisor = ""


class SecretListener:
    """The supervisor's side. A message is a password and `NAME=value`. The password alone asks for all secrets."""

    def __init__(self, env: Mapping[str, str], args: Sequence[str]) -> None:
        self._secrets = secret_values(env, args)
        self._address = f"titan-test-{os.urandom(16).hex()}"
        self._password = os.urandom(16).hex()  # Any user of the machine can reach the socket.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self._address}")
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def hand_to_child(self) -> None:
        """Call it in the child, after the fork."""
        self._socket.close()
        os.environ[_ADDRESS_VARIABLE] = f"{self._address} {self._password}"

    def receive(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                message, sender = self._socket.recvfrom(_LONGEST_MESSAGE)
                password, _, variable = os.fsdecode(message).partition(" ")
                if password == self._password and variable:
                    name, _, value = variable.partition("=")
                    self._secrets = _longest_first([*self._secrets, *secret_values({name: value})])
                elif password == self._password:
                    with contextlib.suppress(OSError):
                        self._socket.sendto(json.dumps(self._secrets).encode(), sender)

    def hide(self, text: str) -> str:
        """A secret was sent before any text that holds it was printed, so the secret has arrived by now."""
        self.receive()
        return hide(text, self._secrets)


def install(spec: JobSpec) -> None:
    """The rank's side. Forks inherit it."""
    global _supervisor
    _secrets[:] = secret_values(os.environ, spec.args)
    _supervisor, putenv = os.environ.get(_ADDRESS_VARIABLE, ""), os.putenv

    @functools.wraps(putenv)
    def announce_and_set(name: Any, value: Any, /) -> None:
        variable = os.fsdecode(name), os.fsdecode(value)
        if new := set(secret_values(dict([variable]))).difference(_secrets):
            _secrets[:] = _longest_first([*_secrets, *new])
            with contextlib.suppress(OSError):
                _send("=".join(variable)).close()
        putenv(name, value)

    os.putenv = announce_and_set  # `os.environ` calls it for each assignment.
    wrapt.register_post_import_hook(lambda _: never_trace(announce_and_set), "torch")
    file_access.watch().holds_secret = lambda path: any(secret in path for secret in _secrets)
    logging.getLogger(_TRACE_LOGGER).addFilter(_mask_trace_record)
    if spec.settings.profile:
        export = functools.partial(_export_masked_profile, spec.folders.profile_trace)
        intercept(("torch.profiler", "profile.export_chrome_trace"), export)


def learn_from_other_processes() -> None:
    """An error that a worker passes on may hold a secret that only the worker has set."""
    with contextlib.suppress(OSError, ValueError), _send("") as connection:
        connection.settimeout(_ANSWER_SECONDS)
        _secrets[:] = _longest_first([*_secrets, *json.loads(connection.recv(_LONGEST_MESSAGE))])


def _send(variable: str) -> socket.socket:
    """Each message gets a new socket, since the program may close descriptors that it does not know."""
    address, _, password = _supervisor.partition(" ")
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    connection.setblocking(True)  # The program may have set a default timeout.
    connection.bind("")
    connection.connect(f"\0{address}")
    connection.send(os.fsencode(f"{password} {variable}"))
    return connection


def masked(text: str) -> str:
    return hide(text, _secrets)


def masked_record(record: Record) -> Record:
    """Only prose, such as an error's message, is masked. Checks look things up by the other fields."""
    prose = {name: masked(value) for name, value in vars(record).items() if isinstance(value, str) and " " in value}
    if prose:
        record = copy.copy(record)
        vars(record).update(prose)
    return record


def _mask_trace_record(record: Any) -> bool:
    """Guards, graphs, graph breaks and repro scripts quote the program's strings and variables."""
    if (payload := getattr(record, "payload", None)) and (hidden := masked(payload)) != payload:
        try:
            json.loads(payload)
            record.payload = hide_in_json(payload, _secrets)
        except ValueError:
            record.payload = hidden
        checksum = hashlib.md5(record.payload.encode(errors="backslashreplace"), usedforsecurity=False)
        record.metadata["has_payload"] = checksum.hexdigest()
    metadata = json.dumps(getattr(record, "metadata", None), default=repr)
    if (hidden := hide_in_json(metadata, _secrets)) != metadata:
        record.metadata = json.loads(hidden)
    return True


def _export_masked_profile(folder: Path, export: Callable[..., Any], profile: Any, path: Any, **options: Any) -> Any:
    """A label of `record_function` may hold a secret. A profile that the program exports itself stays as it is."""
    if not _secrets or Path(path).parent != folder:
        return export(profile, path, **options)
    with tempfile.TemporaryDirectory() as private:
        plain = Path(private, Path(path).name)
        result = export(profile, str(plain), **options)
        text = plain.read_text(encoding="utf-8", errors="replace")
    if any(secret in text for secret in _secrets):
        try:
            text = hide_in_json(text, _secrets)
        except ValueError:  # torch does not escape every label.
            text = masked(text)
    Path(path).write_text(text, encoding="utf-8")
    return result


def _longest_first(secrets: Iterable[str]) -> list[str]:
    return sorted(set(secrets), key=len, reverse=True)
