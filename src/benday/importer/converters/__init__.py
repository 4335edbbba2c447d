"""One function per ONNX op, a file per family. Each gives the op's meaning, at every opset, in our own ops."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
