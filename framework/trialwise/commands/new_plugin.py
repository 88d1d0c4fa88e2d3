"""`new-plugin`: an installable package to start from."""

import importlib.util
import keyword
import os
import re
from importlib.resources import files
from pathlib import Path
from string import Template

from trialwise.commands.argument_validation import validate_command
from trialwise.discovery.registry import Registry
from trialwise.storage.writers import write_bytes
from trialwise.util.errors import InputError


@validate_command
def new_plugin(name: str | os.PathLike[str]) -> Path:
    """Write a package with a working model and a test into the directory `name`, and return the directory.

    Args:
        name: The directory, which also names the package and its model.

    Returns:
        The directory's path.
    """
    directory = Path(name)
    project = directory.name
    module = directory.name.replace("-", "_").lower()
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", project) or keyword.iskeyword(module):
        raise InputError(f"{project!r} cannot name a package. Use letters, digits and hyphens, as in my-model.")
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Choose another name.")
    installed = importlib.util.find_spec(module)
    if (installed and installed.origin) or any(model.family == project for model in Registry().all("models")):
        raise InputError(f"{project!r} is the name of an installed module or model. Choose another.")
    layout = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "model.py": f"src/{module}/__init__.py",
        "test.py": f"tests/test_{module}.py",
    }
    for template, target in layout.items():
        text = files("trialwise").joinpath(f"templates/plugin/{template}.in").read_text(encoding="utf-8")
        write_bytes(directory / target, Template(text).substitute(project=project, module=module).encode())
    return directory
