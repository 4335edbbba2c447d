"""The loss of speech recognition by connectionist temporal classification (CTC)."""

from benday.nn import functional as F
from benday.nn.functional.losses import widen
from benday.training.losses.built_in import Loss
from benday.training.losses.objectives import LossSums, ModelInLoss, Tensors


class Ctc(Loss):
    """The mean over the rows of each one's loss for each label, as in PyTorch. Negative labels are padding."""

    takes_classes = True

    def __init__(self, logits: str, blank: int, frames: str) -> None:
        """The array `frames` says how many frames of each row's logits are not padding."""
        super().__init__(logits, "labels", "mean")
        self.blank, self.frames = blank, frames

    def arrays_read(self) -> list[str]:
        return ["labels", self.frames]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        log_probabilities = widen(model(batch, outputs=self.tensor)).log_softmax(2).transpose(0, 1)
        labels, rows = batch["labels"], len(batch["labels"])
        mean = F.ctc_loss(log_probabilities, labels, batch[self.frames], (labels >= 0).sum(1), self.blank)
        return LossSums(mean * rows, rows, terms=rows)
