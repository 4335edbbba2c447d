"""Imports that need an optional part of the package."""

from importlib import import_module
from typing import Any

from benday.base.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed. "
            f"Install it with pip install 'benday[{extra}]' (in a clone: pip install '.[{extra}]')."
        ) from error
