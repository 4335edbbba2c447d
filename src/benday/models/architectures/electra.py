"""ELECTRA: BERT's layers on embeddings that may be narrower, and other heads."""

from typing import ClassVar

from benday import nn
from benday.models.architectures.bert import Bert, BertEmbeddings, BertEncoder
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import BaseModel, ClassificationHead, FirstTokenClassifier, WithBackbone
from benday.models.pretrained.layers import Backbone
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout


class ElectraModel(Backbone):
    def __init__(self, config: Config) -> None:
        self.hidden_size, embedding_size = config["hidden_size"], config["embedding_size"]
        self.embeddings = BertEmbeddings(config, embedding_size)
        is_narrow = embedding_size != self.hidden_size
        self.embeddings_project = nn.Linear(embedding_size, self.hidden_size) if is_narrow else nn.Identity()
        self.encoder = BertEncoder(config)

    def forward(self, input_ids: Tensor, layout: SequenceLayout, token_type_ids: Tensor) -> Tensor:
        return self.encoder(self.embeddings_project(self.embeddings(input_ids, layout, token_type_ids)), layout)


class ElectraGeneratorPredictions(nn.Module):
    def __init__(self, config: Config) -> None:
        self.dense = nn.Linear(config["hidden_size"], config["embedding_size"])
        self.LayerNorm = nn.LayerNorm(config["embedding_size"], config["layer_norm_eps"])

    def forward(self, x: Tensor) -> Tensor:
        return self.LayerNorm(F.gelu(self.dense(x)))


class ElectraGenerator(WithBackbone):
    """Gives the logits of the vocabulary for each token."""

    def __init__(self, prefix: str, backbone: Backbone, config: Config) -> None:
        super().__init__(prefix, backbone)
        self.generator_predictions = ElectraGeneratorPredictions(config)
        self.generator_lm_head = nn.Linear(config["embedding_size"], config["vocab_size"])

    def forward(self, layout: SequenceLayout, **inputs: Tensor) -> Tensor:
        hidden = self.backbone(layout=layout, **inputs)
        return layout.unpack(self.generator_lm_head(self.generator_predictions(hidden)))


class Electra(Bert):
    """Builds ELECTRA from a config. A pretrained discriminator opens as the model without a head."""

    model_types: ClassVar = {"electra": "Electra"}
    other_classes: ClassVar = {"*Model": "base", "*ForPreTraining": "base"}
    prefix = "electra"
    defaults: ClassVar = {
        **Bert.defaults,
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
    }
    tied_weights: ClassVar = {"generator_lm_head.weight": "embeddings.word_embeddings.weight"}
    tied_if_missing = ()
    spare_weights = r"^(discriminator_predictions|generator_\w+|embeddings_project)\."

    def backbone(self, has_pooler: bool = False) -> Backbone:
        self.config.require("is_causal", self.config["is_decoder"])
        return ElectraModel(self.config)

    def base_model(self) -> nn.Module:
        return BaseModel(self.backbone())

    def for_sequence_classification(self) -> nn.Module:
        head = ClassificationHead(self.head_dropout(), self.label_layer(self.config["hidden_size"]), F.gelu)
        return FirstTokenClassifier(self.prefix, self.backbone(), head)

    def for_masked_lm(self) -> nn.Module:
        return ElectraGenerator(self.prefix, self.backbone(), self.config)
