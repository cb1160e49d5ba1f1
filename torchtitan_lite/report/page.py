"""A page in one file: its styles, scripts and data are inside, and it may load nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from torchtitan_lite.core.text import printable

ASSETS = Path(__file__).with_name("assets")
SHARED_SCRIPTS = ("dom.js", "charts.js")


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def render_page(template: str, scripts: Sequence[str], data: Mapping[str, str], **context: object) -> str:
    """`data` is JSON by element id. Each is parsed only when a script asks for it."""
    uplot = _uplot_folder()
    style = _joined([uplot / "uPlot.min.css", ASSETS / "page.css"])
    script = _joined([uplot / "uPlot.iife.js", *(ASSETS / name for name in (*SHARED_SCRIPTS, *scripts))])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    templates = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return templates.get_template(template).render(
        policy=Markup(policy),
        style=Markup(style),
        script=Markup(script),
        # With no `<` in it, the JSON cannot end its element.
        data={name: Markup(text.replace("<", "\\u003c")) for name, text in data.items()},
        **context,
    )


def _uplot_folder() -> Path:
    # Found without importing the package, which would import numpy and IPython.
    spec = find_spec("uplot")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the package uplot-python is not installed")
    return Path(spec.origin).with_name("static")


def _joined(files: Sequence[Path]) -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
