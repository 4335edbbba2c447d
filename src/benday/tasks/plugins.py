"""The files that `--plugin` names."""

import runpy
from pathlib import Path

from benday.api.selection import add_plugin_patterns
from benday.base.errors import InputError
from benday.formats.onnx.own_ops import OWN_OPS
from benday.models.pretrained.registry import all_architectures
from benday.tasks.catalog import all_tasks


def _definitions() -> list[object]:
    return [dict(OWN_OPS), dict(all_architectures()), all_tasks()]


def load_plugin(path: Path) -> None:
    """Run the file, which defines ops, patterns, architectures or tasks."""
    source = f"The plugin {str(path)!r}"
    try:
        before, names = _definitions(), runpy.run_path(str(path), run_name="benday_plugin")
        add_plugin_patterns(names, source, may_be_none=before != _definitions())
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        raise InputError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
