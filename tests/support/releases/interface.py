"""The public interface as plain data: signatures, members, flags and JSON keys."""

import inspect
import re

import typer

import benday as bd
from benday.cli import app
from support.helpers import command, labelled, perceptron, result_of

#: The documented members of what is reached through another name.
MEMBERS = {
    "Model": "inputs outputs parameters prefer_inplace save",
    "Builder": "op input parameter build",
    "Runner": "run plan",
    "Trainer": "step steps evaluate gradients parameters optimizer step_count skipped_steps loss_scale save restore "
    "plan export export_c",
    "Plan": "variant shares_storage explain to_json save_html",
    "Pattern": "level name matches touches apply",
    "backend": "prepare run_model run_node supports_device is_compatible",
}


def signature_of(subject):
    """Each parameter's name, kind and default."""
    return [
        f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(subject).parameters.values()
    ]


def _signatures():
    found = {}
    for name in bd.__all__:
        subject = getattr(bd, name)
        is_made_by_users = name not in ("backend", "nn", "Model", "Plan", "Error") and not name.endswith("Error")
        found[name] = signature_of(subject) if is_made_by_users else []
        for member in MEMBERS.get(name, "").split():
            each = getattr(subject, member)
            found[f"{name}.{member}"] = signature_of(each) if callable(each) else []
    return found


def _attributes():
    """Of the objects that users are handed."""
    seen = {}

    class Looking(bd.Pattern):
        def matches(self, op):
            return not seen

        def apply(self, op, rewriter):
            seen.update(op=op, tensor=op.outputs[0], rewriter=rewriter)

    seen["plan"] = bd.Runner(perceptron(), patterns=bd.Patterns(enable=[Looking()])).plan(labelled())
    seen["job"] = bd.prepare("regressor.onnx", "noise.csv")
    seen["symbol"] = bd.Builder(perceptron())["hidden"]
    seen["memory error"] = bd.MemoryLimitError("", 1)
    return {name: [each for each in dir(subject) if not each.startswith("_")] for name, subject in seen.items()}


def _flags():
    found = {}
    for name, each in typer.main.get_command(app).commands.items():
        found[name] = [
            f"{spelling} = {getattr(option.default, 'value', option.default)}" + " repeated" * option.multiple
            for option in each.params
            for spelling in (*option.opts, *option.secondary_opts)
            if spelling.startswith("-")
        ]
        for flag, choices in re.findall(r"(--[\w-]+) [<\[]([\w-]+\|[\w|-]+)[>\]]", command(name, "--help").stdout):
            found[name] += [f"{flag} {choice}" for choice in choices.split("|")]
    return found


def _keys(value, path=""):
    if isinstance(value, dict):
        return [each for key, inner in value.items() for each in (f"{path}{key}", *_keys(inner, f"{path}{key}/"))]
    return _keys(value[0], path) if isinstance(value, list) and value else []


def _json_keys():
    lines = [
        "train regressor.onnx noise.csv --steps 2 --outputs hidden -o out.onnx",
        "run table.onnx noise.csv -o out.csv",
        "evaluate table.onnx noise.csv",
        "export-c regressor.onnx --shape x=4x5 --loss mse -o library",
        "cache",
        "inspect regressor.onnx",
        "plan regressor.onnx --shape x=4x5 --loss mse --patterns none --explain hidden --profile",
    ]
    return {line: _keys(result_of(*line.split(), cwd=".")) for line in lines}


def describe_interface():
    errors = {name: getattr(bd, name) for name in bd.__all__ if name.endswith("Error")}
    return {
        "signatures": _signatures(),
        "attributes": _attributes(),
        "error classes": {name: [base.__name__ for base in each.__mro__] for name, each in errors.items()},
        "flags": _flags(),
        "JSON keys": _json_keys(),
    }
