"""Imports that need an optional part of the package."""

from importlib import import_module
from typing import Any

from benday.base.errors import InputError


def import_extra(module: str, extra: str, purpose: str, below_version: int | None = None) -> Any:
    needs = f"{purpose} needs {module.partition('.')[0]}"
    remedy = f"Install it with pip install 'benday[{extra}]' (in a clone: pip install '.[{extra}]')."
    try:
        found = import_module(module)
    except ImportError as error:
        raise InputError(f"{needs}, which is not installed. {remedy}") from error
    if below_version and int(found.__version__.partition(".")[0]) >= below_version:
        raise InputError(f"{needs} below version {below_version}, and {found.__version__} is installed. {remedy}")
    return found
