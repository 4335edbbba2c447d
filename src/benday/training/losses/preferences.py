"""The objectives of DPO, KTO and GRPO, with TRL's formulas. Each runs the model without dropout."""

from benday.nn import Tensor
from benday.nn import functional as F
from benday.training.losses.built_in import CrossEntropy
from benday.training.losses.gradient_cache import FeatureObjective
from benday.training.losses.objectives import LossSums, ModelInLoss, Objective, Tensors

#: The arrays of a batch beside `labels`. Each has a number for each sequence.
REFERENCE, DESIRABLE, ADVANTAGES = "reference_log_probabilities", "desirable", "advantages"


def token_log_probabilities(model: ModelInLoss, batch: Tensors, logits: str) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each next token that has a label, and 1 for each such token. The rest are zero."""
    predictions = model(batch, outputs=logits, training=False)
    losses, weights, _ = CrossEntropy(logits, shift=True).scores(predictions, batch["labels"])
    return -losses, weights


class DirectPreference(Objective):
    """DPO. The sequences come in pairs: a prompt with its chosen answer, and then with its rejected one."""

    rows_together = 2

    def __init__(self, logits: str, beta: float) -> None:
        self.logits, self.beta = logits, beta

    def tensors_read(self) -> list[str]:
        return [self.logits]

    def arrays_read(self) -> list[str]:
        return ["labels", REFERENCE]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        log_probabilities = token_log_probabilities(model, batch, self.logits)[0].sum(1)
        chosen, rejected = ((log_probabilities - batch[REFERENCE]) * self.beta).reshape(-1, 2).unbind(1)
        margins = chosen - rejected
        metrics = {"accuracy": (margins > 0).float(), "margin": margins}
        metrics |= {"chosen_reward": chosen, "rejected_reward": rejected}
        sums = {name: values.sum() for name, values in metrics.items()}
        return LossSums(-F.logsigmoid(margins).sum(), len(margins), sums, terms=len(margins))


class KahnemanTversky(FeatureObjective):
    """KTO. The sequences come in pairs: a prompt with its own answer, and then with another row's.

    The second ones estimate the KL divergence from the reference, which an answer's reward is measured against.
    """

    arrays_of_features = ("labels",)
    arrays_of_loss = (REFERENCE, DESIRABLE)

    def __init__(self, logits: str, beta: float, desirable_weight: float = 1, undesirable_weight: float = 1) -> None:
        self.logits, self.beta = logits, beta
        self.desirable_weight, self.undesirable_weight = desirable_weight, undesirable_weight

    def tensors_read(self) -> list[str]:
        return [self.logits]

    def features(self, model: ModelInLoss, batch: Tensors) -> Tensor:
        return token_log_probabilities(model, batch, self.logits)[0].sum(1, keepdim=True)

    def of_features(self, features: Tensor, arrays: Tensors) -> LossSums:
        own, mismatched = (features.flatten() - arrays[REFERENCE]).reshape(-1, 2).unbind(1)
        divergence, is_desirable = mismatched.detach().mean().maximum(0), arrays[DESIRABLE][::2] > 0
        gains = (own - divergence) * self.beta
        losses = F.where(
            is_desirable, F.sigmoid(-gains) * self.desirable_weight, F.sigmoid(gains) * self.undesirable_weight
        )
        return LossSums(losses.sum(), len(own), {"kl": divergence * len(own)}, terms=len(own))


class GroupRelativePolicy(Objective):
    """GRPO with one update for each batch of samples, averaged over all tokens of their answers.

    The answers were drawn from these very weights, so each probability ratio is one, and nothing is ever clipped.
    """

    def __init__(self, logits: str, samples: int) -> None:
        self.logits, self.rows_together = logits, samples

    def tensors_read(self) -> list[str]:
        return [self.logits]

    def arrays_read(self) -> list[str]:
        return ["labels", ADVANTAGES]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        log_probabilities, is_scored = token_log_probabilities(model, batch, self.logits)
        ratios = (log_probabilities - log_probabilities.detach()).exp()
        losses = -ratios * is_scored * batch[ADVANTAGES].unsqueeze(1)
        return LossSums(losses.sum(), is_scored.sum(), terms=int(is_scored.numel()))
