"""What an architecture decides. Each file of `architectures/` holds a subclass, or a few that are alike."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from benday.ir.types import Array
from benday.models.builder import Symbol
from benday.models.pretrained.blocks import Blocks
from benday.models.pretrained.config import Config
from benday.models.pretrained.sequences import Tokens

#: By the kind of head: the method that builds it, and how transformers' class for it usually ends.
HEADS = {
    "bare": ("bare", "Model"),
    "text": ("classify_text", "ForSequenceClassification"),
    "tokens": ("classify_tokens", "ForTokenClassification"),
    "image": ("classify_image", "ForImageClassification"),
    "masked": ("predict_masked", "ForMaskedLM"),
    "next": ("predict_next", "ForCausalLM"),
    "translation": ("translate", "ForConditionalGeneration"),
    "encoder": ("bare_encoder", "EncoderModel"),
}


class Architecture(Blocks):
    """A subclass has a `body`, and those methods of `HEADS` that it has a class for. Each returns the main output."""

    #: From each `model_type` of a config to how the names of its classes start.
    model_types: ClassVar[Mapping[str, str]] = {}
    #: The kinds of the classes that are not named as `HEADS` says. The first of a kind is the one that is written.
    other_classes: ClassVar[Mapping[str, str]] = {}
    prefix: ClassVar[str] = "model"  # the module that holds the body, under a head
    defaults: ClassVar[Mapping[str, Any]] = {}  # for what a config leaves out
    #: Modules that transformers has renamed or cut in two. Its checkpoints do not show that, but adapters do.
    renamings: ClassVar[Mapping[str, str]] = {}
    split_modules: ClassVar[tuple[str, ...]] = ()

    has_transposed_layers: ClassVar[bool] = False  # their weights are [inputs, outputs]
    #: Its body learns of other tokens only through `attend`, and of positions through `tokens`, and has no bias for
    #: each pair of them. It can then take its rows end to end.
    can_pack: ClassVar[bool] = False

    table: Symbol  # the embedding of tokens
    label_layer: str | None = None

    @classmethod
    def classes(cls, model_type: str) -> dict[str, str]:
        """The kind of head of each."""
        stem = cls.model_types[model_type]
        usual = {stem + ending: kind for kind, (method, ending) in HEADS.items() if hasattr(cls, method)}
        return {name.replace("*", stem): kind for name, kind in cls.other_classes.items()} | usual

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse, before any weights are fetched, a model of this type that cannot be built at all."""

    def body(self) -> Symbol:
        """The last hidden state."""
        raise NotImplementedError

    def features(self, prefix: str | None = None) -> Symbol:
        """The body, for a head."""
        self.is_in_body = True
        with self.inside(self.prefix if prefix is None else prefix):
            hidden = self.body()
        self.is_in_body = False
        return hidden

    def bare(self) -> Symbol:
        return self.features(prefix="")

    def other_outputs(self, hidden: Symbol) -> dict[str, Symbol]:
        """Those of the bare model."""
        return {}

    def spelled_out(self) -> dict[str, Any]:
        """Settings to write into the config, where the rest of it would no longer imply them."""
        return {}

    def longest_text(self) -> int | None:
        return int(self.config.get("max_position_embeddings", 0)) or None

    def text_input(self, name: str, length: str = "length") -> Symbol:
        return self.builder.input(name, np.int64, ["batch", length])

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.text_input("input_ids"), self.text_input("attention_mask"))

    def pixels(self, channels: int) -> Symbol:
        return self.builder.input("pixel_values", np.float32, ["batch", channels, "height", "width"])

    def embed(self, name: str, width: int, fixed_row: int | None, stored_as: tuple[str, ...] = ()) -> Symbol:
        """Makes `table`, and looks the tokens up in it."""
        self.table = self.weight(f"{name}.weight", self.config["vocab_size"], width, stored_as=stored_as)
        return self.lookup(self.table, self.tokens.ids, fixed_row)

    def vocabulary_scores(self, name: str, x: Symbol) -> Symbol:
        return x @ self.op.Transpose(self.tied(f"{name}.weight", self.table))

    @property
    def label_count(self) -> int:
        return len(self.config.get("id2label", ())) or int(self.config.get("num_labels", 2))

    def label_scores(self, name: str, x: Symbol, width: int, bias: bool = True) -> Symbol:
        self.label_layer = self.path(name)
        return self.linear(name, x, width, self.label_count, bias)

    def dense_head(self, module: str, x: Symbol, width: int, dropout: float) -> Symbol:
        """RoBERTa's head for a text, which others have taken up."""
        with self.inside(module):
            x = self.op.Tanh(self.linear("dense", self.dropout(x, dropout), width, width))
            return self.label_scores("out_proj", self.dropout(x, dropout), width)

    @classmethod
    def with_labels(cls, config: Mapping[str, Any], labels: list[str]) -> dict[str, Any]:
        rest = {key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")}
        names = {str(number): name for number, name in enumerate(labels)}
        return rest | {"id2label": names, "label2id": {name: number for number, name in enumerate(labels)}}

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: Callable[[str], Array]
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """The config to write for a model that was tuned on images of that size, and the arrays that must change."""
        return config, {}
