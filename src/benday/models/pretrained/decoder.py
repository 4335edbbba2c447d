"""The heads that decoders share."""

from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.blocks import shape_of
from benday.models.pretrained.sequences import Tokens


class Decoder(Architecture):
    token_layer = "score"

    def predict_next(self) -> Symbol:
        return self.vocabulary_scores("lm_head", self.features())

    def classify_text(self) -> Symbol:
        """By the last token that is not padding, going by the mask and by the config's id."""
        x, tokens, padding = self.features(), self.tokens, self.config.get("pad_token_id")
        is_text = tokens.is_real if padding is None else self.op.And(tokens.is_real, tokens.other_than(padding))
        return self.label_scores("score", tokens.at(x, is_text), shape_of(self.table)[1], bias=False)

    def classify_tokens(self) -> Symbol:
        c = self.config
        x = self.dropout(self.features(), c.get("classifier_dropout", c.get("hidden_dropout", 0.1)))
        return self.label_scores(self.token_layer, x, shape_of(self.table)[1], c.get("token_classification_bias", True))


class EncoderDecoder(Architecture):
    shifts_input = False

    def targets(self) -> Tokens:
        """What the decoder reads. To classify a text, that is the text itself, one place to the right."""
        op, ids = self.op, self.tokens.ids
        if not self.shifts_input:
            return Tokens(self.text_input("decoder_input_ids", "target_length"))
        start = self.config.get("decoder_start_token_id", self.config["pad_token_id"])
        return Tokens(op.Pad(op.Slice(ids, [0], [-1], [1]), [0, 1, 0, 0], start))

    def classify_text(self) -> Symbol:
        """By the last end token or, in a row with none, the last token."""
        self.shifts_input = True
        x, op, tokens = self.features(), self.op, self.tokens
        is_end = op.And(tokens.is_real, op.Equal(tokens.ids, self.config["eos_token_id"]))
        x = tokens.at(x, op.Where(is_end, 2, op.Cast(tokens.is_real, to="int64")))
        return self.dense_head("classification_head", x, self.config["d_model"], self.config["classifier_dropout"])
