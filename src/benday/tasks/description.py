"""What a tuned model needs to be used on new files. It is kept in the model's metadata."""

from dataclasses import asdict, dataclass, field
from typing import Any

from benday.data.images import ImageSettings
from benday.data.tokens import TextSettings
from benday.formats.onnx.document import Document
from benday.formats.onnx.records import read_record, trusting, write_record

KEY, VERSION = "benday.task", 1
#: Those that a folder's manifest may have. Its labels are in its config, unless one score stands for two.
FOLDERS_KEYS = ("image", "labels", "has_one_score", "label_columns")


@dataclass
class Prompting:
    """What an embedding model makes of a text before it is tokenized."""

    prompt: str = ""  # put before it, or given to the template as the system's message
    template: dict[str, Any] | None = None  # the fields of a `ChatTemplate`, which gets the text as the user's message
    has_parts: bool = False  # the template takes a message's content as a list of parts
    awaits_answer: bool = False  # it ends with the generation prompt


@dataclass
class Description:
    name: str | None = None  # of the task
    output: str = "logits"  # the tensor that is scored
    labels: list[str] = field(default_factory=list)  # the name of each class
    text: TextSettings | None = None
    image: ImageSettings | None = None
    columns: list[str] = field(default_factory=list)  # those of a table of numbers, in the model's order
    has_one_score: bool = False  # for two classes: that of the second
    label_columns: list[str] = field(default_factory=list)  # unless they had the usual one
    prompting: Prompting | None = None  # for the task embed

    @property
    def is_of_pairs(self) -> bool:
        return bool(self.text and self.text.second_column)

    @staticmethod
    def of(document: Document) -> "Description":
        feeding = document.pretrained.feeding if document.pretrained else {}
        of_folder = {key: feeding[key] for key in FOLDERS_KEYS if key in feeding}
        record = read_record(document, KEY, VERSION, of_folder)
        with trusting(KEY):
            settings = {"text": TextSettings, "image": ImageSettings, "prompting": Prompting}
            return Description(
                **record | {key: kind(**record[key]) for key, kind in settings.items() if record.get(key)}
            )

    def store(self, document: Document) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "prompting" or value}
        write_record(document, KEY, VERSION, record)
