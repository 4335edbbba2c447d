"""What a tuned model needs to be used on new files. It is kept in the model's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benday.data.processors.image import ImageSettings
from benday.data.processors.text import TextSettings
from benday.formats.onnx.records import read_record, trusting
from benday.models.model import Model

KEY, VERSION = "benday.task", 1
#: The keys that a folder's manifest may have. Its labels are in its config, unless one score stands for two.
FOLDERS_KEYS = ("image", "labels", "has_one_score", "label_columns", "group_columns", "may_abstain")


@dataclass
class Prompting:
    """What an embedding model makes of a text before it is tokenized."""

    prompt: str = ""  # put before it, or given to the template as the system's message
    template: dict[str, Any] | None = None  # the fields of a `ChatTemplate`, which gets the text as the user's message
    has_parts: bool = False  # the template takes a message's content as a list of parts
    awaits_answer: bool = False  # it ends with the generation prompt
    #: In retrieval, these take the place of `prompt`.
    query_prefix: str | None = None
    document_prefix: str | None = None

    @property
    def for_queries(self) -> str:
        return self.prompt if self.query_prefix is None else self.query_prefix

    @property
    def for_documents(self) -> str:
        return self.prompt if self.document_prefix is None else self.document_prefix


@dataclass
class TaskConfig:
    """A model's task, its labels and how its inputs are prepared. It is saved with the tuned model."""

    name: str | None = None  # of the task
    output: str = "logits"  # the tensor that is scored
    labels: list[str] = field(default_factory=list)  # the name of each class
    text: TextSettings | None = None
    image: ImageSettings | None = None
    columns: list[str] = field(default_factory=list)  # those of a table of numbers, in the model's order
    has_one_score: bool = False  # for two classes: that of the second
    label_columns: list[str] = field(default_factory=list)  # empty if the labels' column had a usual name
    group_columns: list[str] = field(default_factory=list)  # for the task embed: those that --text named
    prompting: Prompting | None = None  # for the task embed
    may_abstain: bool = False  # for the task qa: it has learned that some questions have no answer

    @property
    def is_of_pairs(self) -> bool:
        return bool(self.text and self.text.second_column)

    @staticmethod
    def of(model: Model) -> "TaskConfig":
        of_folder = {key: value for key, value in _manifest_of(model).items() if key in FOLDERS_KEYS}
        record = read_record(model, KEY, VERSION, of_folder)
        with trusting(KEY):
            settings = {"text": TextSettings, "image": ImageSettings, "prompting": Prompting}
            return TaskConfig(
                **record | {key: kind(**record[key]) for key, kind in settings.items() if record.get(key)}
            )


class EarlierTuning(NamedTuple):
    """What a model has recorded of the job that tuned it, in any format. All are None if there was none."""

    task: str | None
    max_length: int | None
    text_columns: list[str] | None  # one or two, if it was tuned on text
    model_max_length: int | None  # the tokenizer's own limit, from before that was set to `max_length`


def earlier_tuning(model: Model, text: TextSettings | None) -> EarlierTuning:
    """Read what the model has recorded of the job that tuned it.

    `text` holds the settings of the job that is reading files now, which win over any older ones.
    """
    manifest = _manifest_of(model)
    latest = vars(text) if text else manifest
    columns = list(filter(None, map(latest.get, ("column", "second_column")))) if "max_length" in latest else None
    return EarlierTuning(manifest.get("task"), latest.get("max_length"), columns, manifest.get("model_max_length"))


def was_tuned_as_folder(model: Model) -> bool:
    return bool(_manifest_of(model))


def _manifest_of(model: Model) -> Mapping[str, Any]:
    return model.pretrained.processor_config if model.pretrained else {}
