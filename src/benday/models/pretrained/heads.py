"""The heads that several architectures share. Whatever the layout, their outputs are in padded rows."""

from typing import Any

from benday import nn
from benday.ir.types import FLOAT32, Array
from benday.models.pretrained.experts import LoadBalancingLoss
from benday.models.pretrained.layers import Activation, Backbone, LabelLayer
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.layers.experts import Experts
from benday.nn.module import UNNAMED, Wrapper
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout

SPAN_OUTPUTS = ("start_logits", "end_logits")


class WithBackbone(nn.Module):
    """A model whose backbone is the attribute `prefix`. With an empty one, its weights keep their own names."""

    def __init__(self, prefix: str, backbone: Backbone) -> None:
        self.prefix = prefix
        self.add_module(prefix, backbone)

    @property
    def backbone(self) -> Backbone:
        return vars(self)[self.prefix]  # type: ignore[no-any-return]


class BaseModel(WithBackbone):
    """A backbone with no head. Its outputs are the hidden states and, if it has a pooler, the pooled one."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(UNNAMED, backbone)

    def forward(self, **inputs: Any) -> dict[str, Tensor]:
        hidden, layout = self.backbone(**inputs), inputs.get("decoder_layout") or inputs.get("layout")
        outputs = {"last_hidden_state": layout.unpack(hidden) if layout else hidden}
        pooled = self.backbone.pool(hidden, layout)
        return outputs if pooled is None else outputs | {"pooler_output": pooled}


class CausalLM(WithBackbone):
    """Gives the logits of the next token at each position. With experts, the tensor `aux_loss` is their imbalance."""

    #: What a subclass's `logits` divides them by, and then their soft cap, or zero.
    logits_scaling: float = 1
    cap: float = 0

    def __init__(self, prefix: str, backbone: Backbone, vocab_size: int) -> None:
        super().__init__(prefix, backbone)
        self.lm_head = nn.Linear(backbone.hidden_size, vocab_size, bias=False)
        self.aux_loss = LoadBalancingLoss()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def forward(self, input_ids: Tensor, layout: SequenceLayout, cache: Cache | None = None, **images: Any) -> Tensor:
        hidden = self.backbone(input_ids, layout, cache, **images)
        routings = [module.routing for module in self.modules() if isinstance(module, Experts)]
        if routings and not cache:
            self.aux_loss(routings, layout)
        return layout.unpack(self.logits(layout.tokens_to_score(hidden)))


def last_position(is_chosen: Tensor) -> Tensor:
    """Return, for each row, the last position that is chosen, or else 0."""
    return (F.arange(is_chosen.shape[1]) * is_chosen).amax(1)


def mean_of_tokens(hidden: Tensor, layout: SequenceLayout) -> Tensor:
    weights = layout.is_token.float().unsqueeze(2)
    return (layout.unpack(hidden) * weights).sum(1) / weights.sum(1).maximum(1)


class LastTokenClassifier(WithBackbone):
    """Classifies a text by its last token that is not padding, going by the mask and by the config's id."""

    def __init__(self, prefix: str, backbone: Backbone, score: LabelLayer, padding_id: int | None) -> None:
        super().__init__(prefix, backbone)
        self.score, self.padding_id = score, padding_id

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        is_text = layout.is_token
        if self.padding_id is not None:
            is_text = is_text & (layout.unpack(input_ids) != self.padding_id)
        return self.score(layout.token_at(self.backbone(input_ids, layout), last_position(is_text)))


class FirstTokenClassifier(WithBackbone):
    """Classifies a text by its first token."""

    def __init__(self, prefix: str, backbone: Backbone, classifier: nn.Module) -> None:
        super().__init__(prefix, backbone)
        self.classifier = classifier

    def forward(self, layout: SequenceLayout, **inputs: Tensor) -> Tensor:
        return self.classifier(layout.first_token(self.backbone(layout=layout, **inputs)))


class TokenClassifier(WithBackbone):
    """Gives the logits of the labels for each token."""

    def __init__(
        self, prefix: str, backbone: Backbone, dropout: nn.Dropout, classifier: LabelLayer, name: str = "classifier"
    ) -> None:
        super().__init__(prefix, backbone)
        self.dropout, self.classifier_name = dropout, name
        self.add_module(name, classifier)

    def forward(self, layout: SequenceLayout, **inputs: Tensor) -> Tensor:
        hidden = self.dropout(self.backbone(layout=layout, **inputs))
        return layout.unpack(getattr(self, self.classifier_name)(hidden))


class SpanScorer(Wrapper):
    """Makes a token classifier with two labels give the logits of an answer's first and last token."""

    def forward(self, **inputs: Any) -> dict[str, Tensor]:
        return dict(zip(SPAN_OUTPUTS, self.base_layer(**inputs).unbind(2), strict=True))


def span_scorer(prefix: str, backbone: Backbone, dropout: float = 0) -> SpanScorer:
    outputs = LabelLayer(backbone.hidden_size, len(SPAN_OUTPUTS))
    return SpanScorer(TokenClassifier(prefix, backbone, nn.Dropout(dropout), outputs, "qa_outputs"))


class MaskedLM(WithBackbone):
    """`head`, under the attribute `name`, makes the logits of the vocabulary from each token's hidden state."""

    def __init__(self, prefix: str, backbone: Backbone, name: str, head: nn.Module) -> None:
        super().__init__(prefix, backbone)
        self.head_name = name
        self.add_module(name, head)

    def forward(self, layout: SequenceLayout, **inputs: Tensor) -> Tensor:
        return layout.unpack(getattr(self, self.head_name)(self.backbone(layout=layout, **inputs)))


class ClassificationHead(nn.Module):
    """RoBERTa's head for a text, which others have taken up."""

    def __init__(self, dropout: nn.Dropout, out_proj: LabelLayer, function: Activation = F.tanh) -> None:
        self.dropout, self.function = dropout, function
        self.dense = nn.Linear(out_proj.in_features, out_proj.in_features)
        self.out_proj = out_proj

    def forward(self, features: Tensor) -> Tensor:
        return self.out_proj(self.dropout(self.function(self.dense(self.dropout(features)))))


class Seq2SeqLM(WithBackbone):
    """Gives the logits of the target's next token at each position of the decoder."""

    def __init__(self, prefix: str, backbone: Backbone, vocab_size: int, hidden_scale: float = 1) -> None:
        super().__init__(prefix, backbone)
        self.lm_head, self.hidden_scale = nn.Linear(backbone.hidden_size, vocab_size, bias=False), hidden_scale

    def forward(self, decoder_layout: SequenceLayout, **inputs: Any) -> Tensor:
        hidden = decoder_layout.tokens_to_score(self.backbone(decoder_layout=decoder_layout, **inputs))
        return self.lm_head(hidden if self.hidden_scale == 1 else hidden * self.hidden_scale)


class EncoderDecoderClassifier(WithBackbone):
    """The decoder reads the text itself, shifted right. The last end token decides, or else the last token."""

    def __init__(self, prefix: str, backbone: Backbone, head: ClassificationHead, start_id: int, end_id: int) -> None:
        super().__init__(prefix, backbone)
        self.classification_head, self.start_id, self.end_id = head, start_id, end_id

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        rows, decoder_layout = layout.unpack(input_ids), SequenceLayout(layout.length)
        hidden = self.backbone(input_ids, layout, F.pad(rows[:, :-1], (1, 0), value=self.start_id), decoder_layout)
        is_end = layout.is_token & (rows == self.end_id)
        position = F.where(is_end.any(1), last_position(is_end), last_position(layout.is_token))
        return self.classification_head(decoder_layout.token_at(hidden, position))


class ScaledOutput(Wrapper):
    """Multiplies each of a regression's outputs by a constant, which brings a new head to the scale of its targets."""

    def __init__(self, model: nn.Module, scale: Array) -> None:
        super().__init__(model)
        self.output_scale = scale.astype(FLOAT32)

    def forward(self, **inputs: Any) -> Tensor:
        return self.base_layer(**inputs) * self.output_scale
