"""The reference of the Python API, from signatures and docstrings."""

import inspect
import re
import textwrap

from commands import flag_help
from formatting import code, prose, table

import benday as bd
from benday.tasks.jobs.preparing import Job

GROUPS = {
    "Whole jobs": "prepare Job finetune evaluate predict generate export",
    "Models": "load lora quantize trace Model Builder define_op",
    "Training and inference": "Trainer Runner Plan",
    "Losses": "CrossEntropy NLL BinaryCrossEntropy MSE L1",
    "Optimizers": "SGD Adam AdamW Adamax Adagrad RMSprop Adadelta Lamb Muon",
    "Graph rewrites": "Patterns Pattern traverse find_consumers find_producers weight_of",
    "Errors": "Error ModelError InputError NonFiniteError MemoryLimitError ToolchainError",
}
MODULES = {"backend", "nn"}  # the page's introduction describes these
#: The public members of classes that also have others. None stands for all that have no underscore.
MEMBERS = {
    "Job": None,
    "Model": ["inputs", "outputs", "parameters", "save", "prefer_inplace"],
    "Builder": ["input", "parameter", "build"],
    "Trainer": None,
    "Runner": None,
    "Plan": None,
    "Pattern": ["matches", "apply", "touches"],
}
#: Users get these from other functions.
NOT_CONSTRUCTED = {"Job", "Model", "Plan", "Pattern"}
#: The members of a tensor that serve tracing, or that only raise an error which says what to write instead.
NOT_FOR_USERS = {
    "axis",
    "base",
    "describe",
    "item",
    "numpy",
    "overwritten_at",
    "refuse_if_overwritten",
    "tolist",
    "view_of",
}
#: An argument of one of these functions that its docstring leaves out is the flag of the same name.
COMMAND_OF = {"prepare": "train", "finetune": "train", "evaluate": "evaluate", "predict": "run", "generate": "generate"}


def _signature(function):
    """Return a signature without its annotations and without `self`."""
    signature = inspect.signature(function)
    parameters = [
        value.replace(annotation=value.empty) for name, value in signature.parameters.items() if name != "self"
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _parsed(item):
    """Return a docstring's text, and the entries under its heading "Args:" or "Attributes:"."""
    assert inspect.getdoc(item), f"{item} needs a docstring"
    text, *listed = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(item))
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", "".join(listed), re.MULTILINE)
    return text, {name: " ".join(meaning.split()) for name, meaning in entries}


def _arguments(name, item, described):
    flags, rows = flag_help(COMMAND_OF[name]) if name in COMMAND_OF else {}, []
    for argument in inspect.signature(item).parameters:
        assert argument in described or argument in flags, f"the docstring of {name} needs to describe {argument}"
        meaning = described.get(argument) or f"As `{flags[argument][0]}`. {prose(flags[argument][1])}"
        rows.append([f"`{argument}`", meaning])
    return table(["Argument", "Meaning"], rows)


def _members(name, item):
    rows = []
    for member in MEMBERS[name] or [member for member in vars(item) if not member.startswith("_")]:
        value = inspect.getattr_static(item, member)
        usage = member + (_signature(value) if inspect.isfunction(value) else "")
        rows.append([f"`{usage}`", " ".join(_parsed(value)[0].split())])
    return rows


def _section(name):
    item = Job if name == "Job" else getattr(bd, name)
    text, described = _parsed(item)
    parts = [f"### {name}"]
    is_called = name not in NOT_CONSTRUCTED and not (inspect.isclass(item) and issubclass(item, Exception))
    if is_called:
        usage = textwrap.fill(f"bd.{name}{_signature(item)}", 100, subsequent_indent="    ", break_on_hyphens=False)
        parts.append(f"```text\n{usage}\n```")
    parts.append(text)
    if is_called and described:
        parts.append(_arguments(name, item, described))
    if name in MEMBERS:
        attributes = [] if is_called else [[f"`{attribute}`", meaning] for attribute, meaning in described.items()]
        parts.append(table(["Member", "Meaning"], attributes + _members(name, item)))
    return "\n\n".join(parts)


def python_api():
    missing = set(bd.__all__) - MODULES - set(" ".join(GROUPS.values()).split())
    assert not missing, f"add {missing} to GROUPS"
    return "\n\n".join(f"## {title}\n\n" + "\n\n".join(map(_section, names.split())) for title, names in GROUPS.items())


def nn_names():
    initializers = [
        name for name, value in vars(bd.nn.init).items() if name.endswith("_") and inspect.isfunction(value)
    ]
    methods = [name for name in dir(bd.nn.Tensor) if not name.startswith("_") and name not in NOT_FOR_USERS]
    rows = [
        ["`nn`", code(sorted(name for name in bd.nn.__all__ if name not in ("functional", "init")))],
        ["`nn.functional`", code(sorted(bd.nn.functional.__all__))],
        ["`nn.init`", code(sorted(initializers))],
        ["A tensor", code(methods)],
    ]
    return table(["In", "Names"], rows)
