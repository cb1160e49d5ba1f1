"""A test written in Python. This module imports nothing heavy."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DEFAULT_NGPU = 4
DEFAULT_FLAVOR = "debugmodel"


class OverrideDefinitions:
    """One test, with the arguments of torchtitan's class of the same name.

    `override_args` holds one list of overrides for each job. Any other key of a TOML `[[test]]` entry, such as
    `matches`, `script` or `expect`, may be given by keyword.
    `disabled` skips the test, and `skip_rocm_test` is ignored.
    """

    def __init__(
        self,
        override_args: Sequence[Sequence[str]] = ((),),
        test_descr: str = "",
        test_name: str = "default",
        ngpu: int = DEFAULT_NGPU,
        model_flavor: str = DEFAULT_FLAVOR,
        disabled: bool = False,
        skip_rocm_test: bool = False,
        **keys: Any,
    ) -> None:
        self.override_args = override_args
        self.test_descr = test_descr
        self.test_name = test_name
        self.ngpu = ngpu
        self.model_flavor = model_flavor
        self.keys = {"skip": "disabled", **keys} if disabled else keys
        caller = sys._getframe(1)
        self._written_at = (Path(caller.f_code.co_filename), caller.f_lineno)

    def __repr__(self) -> str:
        return f"OverrideDefinitions(test_name={self.test_name!r}, ngpu={self.ngpu!r})"
