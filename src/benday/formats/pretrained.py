"""What Benday keeps of a pretrained model, so that it can take another head and be written back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benday.formats.settings_files import parse_settings
from benday.ir.encodings import EncodedMatrix
from benday.ir.types import Array

#: Marian splits its targets with a model of their own.
TARGET_SENTENCEPIECE = "target.spm"
SENTENCEPIECE_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "source.spm"),
    TARGET_SENTENCEPIECE,
)
#: They are read in place of a tokenizer.json, where there is none.
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", *SENTENCEPIECE_FILES)
TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
TOKENIZER_FILES = ("tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
MORE_TEMPLATES = "additional_chat_templates"  # a folder
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VIDEO_PROCESSOR = "video_preprocessor_config.json"

#: What follows a pretrained model's backbone. "base" has no head, and "encoder" is that without the decoder.
HeadKind = Literal[
    "base",
    "encoder",
    "sequence-classification",
    "token-classification",
    "question-answering",
    "image-classification",
    "audio-classification",
    "masked-lm",
    "causal-lm",
    "seq2seq-lm",
    "speech-seq2seq",
    "ctc",
    "image-text",
]
#: How a multimodal model takes images: not at all, as features that its vision tower has made beforehand, or as tiles
#: of pixels. Only in the last case is the tower among its modules.
ImageInput = Literal["none", "features", "tiles"]


@dataclass(frozen=True)
class OtherTowers:
    """All of a multimodal model but its text model, such as a vision tower."""

    config: Mapping[str, Any]  # of the whole model
    kind: HeadKind  # of that config's class
    text_prefix: str  # what the file has before the names of the text model's backbone
    tensors: Mapping[str, Array]
    image_input: ImageInput = "none"


@dataclass(frozen=True)
class Pretrained:
    """The source, config and tokenizer files of a pretrained model, and what building it has found."""

    base: str  # the repository or folder of the weights, as PEFT names it, or their GGUF file
    revision: str | None
    config: Mapping[str, Any]
    files: Mapping[str, bytes]  # those of the tokenizer, the processor and sentence-transformers, by their path
    #: How a task prepared its inputs, where those files cannot say.
    processor_config: Mapping[str, Any] = field(default_factory=dict)
    own_files: tuple[str, ...] = ()  # those of `files` that are not as `base` has them
    adapter_dropout: float = 0
    is_adapter: bool = False  # it was read from one, which still needs `base`
    base_digest: str | None = None  # of its weights, if Benday may write over them
    load_warnings: tuple[str, ...] = ()
    towers: OtherTowers | None = None  # if `config` is that of a multimodal model's text model

    # What building it has found:

    kind: HeadKind = "base"
    #: The tensors that its class has no place for.
    unused: Mapping[str, Array | EncodedMatrix] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)  # those that its class has and never reads
    ties: Mapping[str, str] = field(default_factory=dict)  # from a second name of a weight to its first
    head: tuple[str, ...] = ()  # the weights outside the backbone
    tower_weights: tuple[str, ...] = ()  # those of a vision tower, which suffers much from quantizing
    changed: tuple[str, ...] = ()  # those that `base` lacks or has other values of
    newly_initialized: tuple[str, ...] = ()  # those of them that start from nothing
    max_positions: int | None = None  # the most tokens that it has positions for
    auxiliary_losses: Mapping[str, float] = field(default_factory=dict)  # see `Model.auxiliary_losses`
    label_layer: str | None = None  # the module with an output for each label
    output_scale: Array | None = None  # a factor for each of those outputs, which the class has no place for

    @property
    def trained_whole(self) -> tuple[str, ...]:
        """The weights that an adapter's folder holds whole, and that are never quantized."""
        return *self.changed, *(self.head if self.label_layer else ())

    def with_files(self, given: Mapping[str, bytes]) -> "Pretrained":
        """Return a copy with these files.

        Another tokenizer, chat template or processor takes the place of all the old one's files.
        """
        tokenizer: tuple[str, ...] = (*TOKENIZER_FILES, *VOCABULARIES)
        stale = tokenizer if given.keys() & {"tokenizer.json", *VOCABULARIES} else ()
        stale += PROCESSOR_FILES if given.keys() & set(PROCESSOR_FILES) else ()
        given_settings = parse_settings(given.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
        if any(map(is_template_file, given)) or given_settings.get("chat_template"):
            stale += tuple(filter(is_template_file, self.files))
        files = {name: content for name, content in self.files.items() if name not in stale} | dict(given)
        return replace(self, files=files, own_files=tuple(name for name in files if name in (*self.own_files, *given)))

    def settings_in(self, name: str) -> Any:
        """Return the contents of one of its JSON files, or an empty dict if it lacks that."""
        if name == "config.json":
            return self.config
        return parse_settings(self.files.get(name, b"{}"), f"{self.base}/{name}")


def is_template_file(name: str) -> bool:
    return name in TEMPLATE_FILES or name.startswith(f"{MORE_TEMPLATES}/")


def label_names(config: Mapping[str, Any]) -> list[str]:
    """Return the label names that a config of transformers or timm gives, in order."""
    by_number, listed = config.get("id2label"), config.get("label_names")
    if isinstance(by_number, dict) and set(by_number) == set(map(str, range(len(by_number)))):
        return [str(by_number[str(number)]) for number in range(len(by_number))]
    return list(map(str, listed)) if isinstance(listed, list) else []
