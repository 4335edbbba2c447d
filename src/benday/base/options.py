"""How a message names an option: as an argument for Python's users, and as a flag on the command line."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: What users of transformers' `TrainingArguments` type, and the option that does that here.
TRANSFORMERS_NAMES = {
    "gradient_accumulation_steps": "micro_batches",
    "gradient_checkpointing": "memory_limit",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "max_grad_norm": "clip_norm",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "per_device_train_batch_size": "batch_size",
    "warmup_ratio": "warmup",
    "warmup_steps": "warmup",
}

_names_flags = False


@contextmanager
def naming_flags() -> Iterator[None]:
    """Have the messages of a block name flags. The command line runs in such a block."""
    global _names_flags
    before, _names_flags = _names_flags, True
    try:
        yield
    finally:
        _names_flags = before


def option(name: str, value: object = None) -> str:
    """Return an option as the user would write it: `max_length=64` in Python, or `--max-length 64`."""
    if not _names_flags:
        bare = name if "_" in name else f"`{name}`"  # a single word could be taken for part of the sentence
        return bare if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    return f"--no-{flag}" if value is False else f"--{flag}" if value is None else f"--{flag} {value}"


def command_with(**options: str) -> str:
    """Return what to run next: the user's own command with these options added, or in Python the arguments to add."""
    if not _names_flags:
        return f"prepare(..., {', '.join(option(name, value) for name, value in options.items())})"
    added = [word for name, value in options.items() for word in (option(name), value)]
    return shlex.join(["benday", *sys.argv[1:], *added])
