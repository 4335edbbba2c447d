"""The contrastive losses of CLIP and SigLIP. Each compares all texts of a batch with all of its images."""

from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import widen
from benday.training.losses.built_in import Loss
from benday.training.losses.gradient_cache import FeatureObjective
from benday.training.losses.objectives import LossSums, ModelInLoss, Tensors
from benday.training.losses.similarity import MASKED_LOGIT

TEXT_VECTORS, IMAGE_VECTORS = "text_embeds", "image_embeds"
SCALE, BIAS = "logit_scale", "logit_bias"


class ImageTextLoss(Loss, FeatureObjective):
    """CLIP's cross-entropy in both directions or, for a model with a bias, SigLIP's sigmoid loss on each pair.

    A row's labels are the numbers of its text and its image. Two rows that share either are no negatives of each other.
    """

    takes_classes = True
    arrays_of_loss = ("labels",)

    def __init__(self, has_bias: bool) -> None:
        super().__init__(TEXT_VECTORS, "labels", "mean")
        self.has_bias = has_bias

    def tensors_read(self) -> list[str]:
        return [TEXT_VECTORS, IMAGE_VECTORS, SCALE, *([BIAS] if self.has_bias else [])]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        return self.of_features(self.features(model, batch), batch)

    def features(self, model: ModelInLoss, batch: Tensors) -> Tensor:
        """Return each row's two vectors, and then the scale and the bias of its logits."""
        vectors = model(batch, outputs=[TEXT_VECTORS, IMAGE_VECTORS])
        texts, images = widen(vectors[TEXT_VECTORS]), widen(vectors[IMAGE_VECTORS])
        scale, bias = model.parameters[SCALE], model.parameters[BIAS] if self.has_bias else F.zeros(())
        return F.cat([texts, images, *(widen(x).reshape(1, 1).expand(len(texts), 1) for x in (scale, bias))], 1)

    def of_features(self, features: Tensor, arrays: Tensors) -> LossSums:
        (texts, images), scale, bias = features[:, :-2].chunk(2, 1), features[:, -2:-1], features[:, -1:]
        logits, rows = texts @ images.T * scale.exp() + bias, F.arange(len(features))
        is_own = rows.unsqueeze(1) == rows
        is_false_negative = (arrays["labels"].unsqueeze(1) == arrays["labels"]).any(2) & ~is_own
        logits = logits.masked_fill(is_false_negative, MASKED_LOGIT)
        if self.has_bias:
            total = -F.logsigmoid(F.where(is_own, logits, -logits)).sum()
        else:
            of_texts, of_images = (F.cross_entropy(side, rows, reduction="none") for side in (logits, logits.T))
            total = (of_texts + of_images).sum() / 2
        return LossSums(total, len(features), terms=len(features))
