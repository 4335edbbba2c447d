"""Single options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class PrecisionChoice(StrEnum):
    """The values of --precision."""

    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class Section(StrEnum):
    """The headings of --help, in their order. An option that names none is listed first, among the common ones."""

    DATA = "Reading the data"
    TASKS = "For some tasks"
    OPTIMIZATION = "Optimization"
    PARAMETERS = "What trains"
    RECORDS = "Validation, logs and checkpoints"
    RESOURCES = "Speed and memory"
    REPLICAS = "Several processes"
    COMPILER = "The compiler"


def flag(section: Section, *names: str, **settings: Any) -> Any:
    """Return an option that --help lists under `section`."""
    return typer.Option(*names, rich_help_panel=section, **settings)


def repeatable(metavar: str, help: str, section: Section | None = None) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} May be repeated.", rich_help_panel=section)


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help=(
            "An ONNX or GGUF file, the folder of a pretrained model or an adapter, or "
            "hf://OWNER/REPO[@REVISION][/PATH]."
        ),
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Repair = Annotated[bool, flag(Section.COMPILER, help="Undo what exporters do to tied and equal weights.")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda[:N]", help="Where to run: the CPU, or an NVIDIA GPU.")]
Threads = Annotated[
    int | None, flag(Section.RESOURCES, min=1, help="CPU threads. Default: all the cores that it may use.")
]
MemoryLimit = Annotated[
    str | None,
    flag(Section.RESOURCES, metavar="SIZE", help="Stream frozen weights and recompute activations to fit, as in 2GiB."),
]
Seed = Annotated[int, typer.Option(min=0, help="Decides the shuffling, new weights and dropout masks.")]
BatchSize = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="The rows in one batch. Default: what the model fixes, or the task's, or 32.",
    ),
]
Trainable = Annotated[
    list[str] | None, repeatable("GLOB", "Train only these weights, such as 'head.*'.", Section.PARAMETERS)
]
Frozen = Annotated[list[str] | None, repeatable("GLOB", "Do not train these weights.", Section.PARAMETERS)]
Outputs = Annotated[list[str] | None, repeatable("TENSOR", "A tensor to return.", Section.COMPILER)]
Precision = Annotated[PrecisionChoice, typer.Option(help="The type in which activations and their gradients are kept.")]
Text = Annotated[
    list[str] | None, flag(Section.DATA, metavar="COLUMN", help="The column of text; twice for a pair. Default: text.")
]
Label = Annotated[
    list[str] | None,
    flag(Section.DATA, metavar="COLUMN", help="The column of labels. Repeat it for several. Default: label."),
]
Tokenizer = Annotated[
    str | None,
    flag(Section.DATA, metavar="FILE|hf://REPO", help="A tokenizer.json. Default: the one in or beside the model."),
]
MaxLength = Annotated[
    int | None,
    flag(
        Section.DATA,
        min=4,
        help="Truncate rows at this many tokens. Default: up to 256; 128 for lm and masked-lm, 384 for qa, 512 for "
        "chat, and 1,024 for dpo, kto and grpo.",
    ),
]
Encoding = Annotated[
    str | None, flag(Section.DATA, metavar="NAME", help="The encoding of files that are not Unicode. Default: a guess.")
]
Language = Annotated[
    str | None,
    flag(
        Section.DATA,
        help="For Whisper: the language, such as de or german. Default: the model's own, or else it is detected.",
    ),
]
ChatTemplateKwargs = Annotated[
    str | None,
    flag(
        Section.DATA,
        metavar="JSON",
        help="""Arguments of the chat template, such as '{"enable_thinking": false}'. A tuned model keeps them.""",
    ),
]
Offload = Annotated[
    Path | None,
    flag(Section.RESOURCES, metavar="DIR", help="Keep the optimizer's state in a file there, to save memory."),
]
