"""What an architecture decides. Each file of `architectures/` holds a subclass, or a few that are alike."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, INT64, Array
from benday.models.adapters import ArrayOf
from benday.models.gguf.layout import GgufLayout, Settings
from benday.models.pretrained.config import Config
from benday.models.pretrained.expert_files import ExpertFiles
from benday.models.pretrained.heads import (
    BaseModel,
    CausalLM,
    ClassificationHead,
    EncoderDecoderClassifier,
    LastTokenClassifier,
    TokenClassifier,
)
from benday.models.pretrained.layers import Backbone, LabelLayer, dropout
from benday.models.pretrained.weights import Weights
from benday.nn import Module

#: By the kind of head: the method that builds it, and how transformers' class for it usually ends.
HEADS: dict[HeadKind, tuple[str, str]] = {
    "base": ("base_model", "Model"),
    "sequence-classification": ("for_sequence_classification", "ForSequenceClassification"),
    "token-classification": ("for_token_classification", "ForTokenClassification"),
    "question-answering": ("for_question_answering", "ForQuestionAnswering"),
    "audio-classification": ("for_audio_classification", "ForAudioClassification"),
    "image-classification": ("for_image_classification", "ForImageClassification"),
    "masked-lm": ("for_masked_lm", "ForMaskedLM"),
    "causal-lm": ("for_causal_lm", "ForCausalLM"),
    "seq2seq-lm": ("for_seq2seq_lm", "ForConditionalGeneration"),
    "speech-seq2seq": ("for_speech_seq2seq", "ForConditionalGeneration"),
    "ctc": ("for_ctc", "ForCTC"),
    "encoder": ("encoder_model", "EncoderModel"),
    "image-text": ("dual_encoder", "Model"),
}
TOKENS = Signature(INT64, ("batch", "length"))
TARGET_TOKENS = Signature(INT64, ("batch", "target_length"))

#: Defining a subclass of `Architecture` with `model_types` adds it, in a plugin too.
ARCHITECTURES: list[type["Architecture"]] = []


class Architecture:
    """It builds modules from a config. Their attributes are named as the checkpoint names its weights.

    A subclass has a `backbone`, and a method of `HEADS` for each further class that transformers has for it.
    """

    #: From each `model_type` of a config to how the names of its classes start.
    model_types: ClassVar[Mapping[str, str]] = {}
    #: From each `model_type` of a multimodal model to that of its text model, where its `text_config` names none.
    multimodal_types: ClassVar[Mapping[str, str]] = {}
    #: The settings of its `text_config` that the multimodal class does not read.
    unread_in_multimodal: ClassVar[tuple[str, ...]] = ()
    #: The classes that are not named as `HEADS` says, where * is that start. The first of a kind is the one written.
    other_classes: ClassVar[Mapping[str, HeadKind]] = {}
    #: The heads that it inherits a method for, though transformers has no such class.
    missing_heads: ClassVar[tuple[HeadKind, ...]] = ()
    #: Modules that its repositories name in an `auto_map`, but that compute what transformers' own class does.
    own_code: ClassVar[tuple[str, ...]] = ()
    prefix: ClassVar[str] = "model"  # the attribute that holds the backbone, under a head
    defaults: ClassVar[Mapping[str, Any]] = {}  # for what a config leaves out

    #: From a weight to the one that `tie_word_embeddings` ties it to, both named without the prefix.
    tied_weights: ClassVar[Mapping[str, str]] = {}
    #: Those of them that are tied if the checkpoint leaves them out, and those that are if it has equal values too.
    tied_if_missing: ClassVar[tuple[str, ...]] = ()
    tied_if_equal: ClassVar[tuple[str, ...]] = ()
    #: How the names end of the buffers that a checkpoint may leave out.
    optional_buffers: ClassVar[tuple[str, ...]] = ("num_batches_tracked",)
    #: Modules that transformers has renamed or cut in two. Its checkpoints do not show that, but adapters do.
    renamings: ClassVar[Mapping[str, str]] = {}
    split_modules: ClassVar[tuple[str, ...]] = ()
    #: A pattern for the names of tensors that its files may have though nothing reads them.
    spare_weights: ClassVar[str | None] = None
    expert_files: ClassVar[ExpertFiles | None] = None

    is_decoder_only: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False  # its activations may exceed 65,504
    has_kv_cache: ClassVar[bool] = False  # its backbone takes a `cache`
    #: Its names in a GGUF file, if llama.cpp runs it. A subclass does not inherit this, and declares its own.
    gguf: ClassVar[GgufLayout | None] = None

    def __init_subclass__(cls) -> None:
        if "model_types" in vars(cls):
            ARCHITECTURES.append(cls)

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
        #: Whether the checkpoint has a weight, for the parts that a class has only in some.
        self.has_weight = weights.has

    @classmethod
    def classes(cls, model_type: str) -> dict[str, HeadKind]:
        """Return the kind of head of each of transformers' classes for it."""
        stem = cls.model_types[model_type]
        usual = {stem + ending: kind for kind, (method, ending) in HEADS.items() if hasattr(cls, method)}
        named = {name.replace("*", stem): kind for name, kind in cls.other_classes.items()} | usual
        return {name: kind for name, kind in named.items() if kind not in cls.missing_heads}

    @classmethod
    def respelled(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return a config.json with today's keys for the settings that code outside the architecture reads."""
        return dict(config)

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse, before any weights are fetched, a model of this type that cannot be built at all."""

    def backbone(self) -> Backbone:
        raise NotImplementedError

    def base_model(self) -> Module:
        return BaseModel(self.backbone())

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        """Return the inputs of the model with that head. `forward` gets the attention mask as its `layout`."""
        return {"input_ids": TOKENS, "attention_mask": TOKENS}

    def max_positions(self) -> int | None:
        """Return the most tokens that it has positions for, if there is a limit."""
        return int(self.config.get("max_position_embeddings", 0)) or None

    def implied_settings(self) -> dict[str, Any]:
        """Return settings to write into the config, where the rest of it would no longer imply them."""
        return {}

    def gguf_settings(self) -> dict[str, Any]:
        """Return the settings of a GGUF file. Refuse a config for which llama.cpp would compute something else."""
        assert self.gguf is not None
        settings = {}
        for key, file_key in self.gguf.settings.items():
            is_float = isinstance(self.defaults.get(key), float)
            settings[file_key] = float(self.config[key]) if is_float else self.config[key]
        return settings

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        """Return the config for which Benday computes what llama.cpp does for a file, or refuse the file."""
        assert cls.gguf is not None
        return {key: settings[file_key] for key, file_key in cls.gguf.settings.items()}

    @property
    def label_count(self) -> int:
        return len(self.config.get("id2label", ())) or int(self.config.get("num_labels", 2))

    def label_layer(self, in_features: int, bias: bool = True) -> LabelLayer:
        return LabelLayer(in_features, self.label_count, bias)

    @classmethod
    def with_labels(cls, config: Mapping[str, Any], labels: list[str]) -> dict[str, Any]:
        rest = {key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")}
        names = {str(number): name for number, name in enumerate(labels)}
        return rest | {"id2label": names, "label2id": {name: number for number, name in enumerate(labels)}}

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: ArrayOf
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """Return the config to write for a model that was tuned on images of that size, and the weights that change."""
        return config, {}


class DecoderOnly(Architecture):
    """A causal language model. Its backbone takes `(input_ids, layout, cache=None)`."""

    is_decoder_only = has_kv_cache = True
    tied_weights: ClassVar[Mapping[str, str]] = {"lm_head.weight": "embed_tokens.weight"}
    token_classifier_name = "score"

    def for_causal_lm(self) -> Module:
        return CausalLM(self.prefix, self.backbone(), self.config["vocab_size"])

    def for_sequence_classification(self) -> Module:
        backbone = self.backbone()
        score = self.label_layer(backbone.hidden_size, bias=False)
        return LastTokenClassifier(self.prefix, backbone, score, self.config.get("pad_token_id"))

    def for_token_classification(self) -> Module:
        config, backbone = self.config, self.backbone()
        classifier = self.label_layer(backbone.hidden_size, config.get("token_classification_bias", True))
        probability = config.get("classifier_dropout", config.get("hidden_dropout", 0.1))
        return TokenClassifier(self.prefix, backbone, dropout(probability), classifier, self.token_classifier_name)


class EncoderDecoder(Architecture):
    """Its backbone takes `(input_ids, layout, decoder_input_ids, decoder_layout, cache=None)`."""

    has_kv_cache = True

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        targets = {"decoder_input_ids": TARGET_TOKENS} if kind in ("base", "seq2seq-lm") else {}
        return super().inputs(kind) | targets

    def for_sequence_classification(self) -> Module:
        config, backbone = self.config, self.backbone()
        head = ClassificationHead(dropout(config["classifier_dropout"]), self.label_layer(backbone.hidden_size))
        start_id = config.get("decoder_start_token_id", config["pad_token_id"])
        return EncoderDecoderClassifier(self.prefix, backbone, head, start_id, config["eos_token_id"])


class ImageArchitecture(Architecture):
    """Its backbone takes `pixel_values`."""

    @property
    def channels(self) -> int:
        return int(self.config["num_channels"])

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        return {"pixel_values": Signature(FLOAT32, ("batch", self.channels, "height", "width"))}
