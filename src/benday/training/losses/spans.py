"""The loss of extractive question answering."""

from benday.nn import functional as F
from benday.nn.functional.losses import widen
from benday.nn.sequences.layout import PADDING_BIAS
from benday.training.losses.built_in import Loss
from benday.training.losses.objectives import LossSums, ModelInLoss, Tensors


class SpanCrossEntropy(Loss):
    """The mean of the cross-entropies of an answer's first and last token, which `labels` has for each row.

    Padding takes no part in the softmax, so that a row's loss does not depend on its batch.
    """

    takes_classes = True

    def __init__(self, start_logits: str, end_logits: str, mask: str | None) -> None:
        super().__init__(start_logits, "labels", "mean")
        self.end_logits, self.mask = end_logits, mask

    def tensors_read(self) -> list[str]:
        return [self.tensor, self.end_logits]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        outputs = model(batch, outputs=self.tensors_read())
        logits = widen(F.stack([outputs[name] for name in self.tensors_read()], 1))
        if self.mask:
            logits = F.where(batch[self.mask].bool().unsqueeze(1), logits, PADDING_BIAS)
        total = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum") / 2
        return LossSums(total, len(logits), terms=len(logits))
