"""The folder of job configs and suites."""

from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import packaged_folder, read_toml

FOLDER = "train_configs"


def packaged_config_dir() -> Path:
    return packaged_folder(FOLDER)


def default_config_dir() -> Path:
    local = Path.cwd() / FOLDER
    return local if local.is_dir() else packaged_config_dir()


def suites_in(config_dir: Path) -> list[Path]:
    try:
        files = sorted(file for file in config_dir.iterdir() if file.suffix.lower() == ".toml")
    except OSError as error:
        raise UsageError(f"{config_dir}: cannot list the config folder: {error.strerror}") from None
    # Editors and archives leave hidden files with the same suffix.
    suites = [file for file in files if not file.name.startswith(".") and file.is_file() and is_suite(file)]
    if not suites:
        raise UsageError(f"{config_dir}: no TOML file here has a [suite] table; name a suite with --suite FILE")
    return suites


def is_suite(file: Path) -> bool:
    """A mistyped suite counts, so that it gets an error and its tests are not dropped in silence."""
    return any(key.lower() in ("suite", "test", "tests") for key in read_toml(file))
