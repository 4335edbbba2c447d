"""The one language of losses: a function from the model and a batch to a sum, a count and metrics.

Users write such functions, and the built-in losses are such functions too. They compute with tensors of `benday.nn`,
and run once for each shape that is compiled.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from benday.base.errors import InputError, ModelError
from benday.ir.types import is_float
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import widen

Reduction = Literal["mean", "sum"]
Tensors = Mapping[str, Tensor]


class ModelInLoss(Protocol):
    """The model as an objective sees it. Each call is a forward pass, with dropout of its own."""

    @property
    def training(self) -> bool:
        """Whether this is a training step rather than an evaluation."""

    @property
    def tensor_names(self) -> Collection[str]:
        """The names of all tensors that `outputs` may ask for."""

    @property
    def parameters(self) -> Tensors:
        """Its weights by name, such as for a penalty on them."""

    def __call__(
        self,
        batch: Tensors,
        *,
        outputs: str | Sequence[str] | None = None,
        adapters: bool = True,
        training: bool | None = None,
    ) -> Any:
        """Return the model's only output or the one that is named, or else a dict of them.

        Without `adapters` it is the base model. With `training=False` it has no dropout, even in a training step.
        """


@dataclass(frozen=True, eq=False)
class LossSums:
    """The loss is `total / count`. Both add up over micro-batches and ranks, as do the `metrics`."""

    total: Tensor
    count: Tensor | float
    metrics: Tensors = field(default_factory=dict)  # sums, which are divided by the same count
    terms: float | None = None  # the most that the count can be, if that is known

    def __iter__(self) -> Iterator[Tensor | float]:
        """Unpack as `total, count`, for a user's loss that builds on a built-in one."""
        return iter((self.total, self.count))


class Objective(ABC):
    """The base class of all losses: a function from the model and a batch to the loss."""

    reduction: Reduction = "mean"  # under "sum", the total is not divided
    #: Whether a row's loss depends on the other rows of its batch, so that micro-batches would change it.
    couples_rows = False
    #: So many rows in a row belong together, as the two of a pair do, and no micro-batch parts them.
    rows_together = 1

    @abstractmethod
    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums | Tensor:
        """Return the sums, or one number that is a mean over the batch's rows."""

    def tensors_read(self) -> list[str] | None:
        """Return the model's tensors that it reads, or None if only running it can tell."""
        return None

    def arrays_read(self) -> list[str]:
        """Return the batch's arrays that it needs beside the model's inputs."""
        return []

    def gradient_scale(self) -> float:
        """Return a factor that multiplies the gradients but not the loss."""
        return 1


class TensorObjective(Objective):
    """A tensor of the model that is the loss already."""

    def __init__(self, tensor: str) -> None:
        self.tensor = tensor

    def tensors_read(self) -> list[str]:
        return [self.tensor]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> Tensor:
        loss: Tensor = model(batch, outputs=self.tensor)
        if loss.numel() != 1 or not is_float(loss.dtype):
            raise ModelError(
                f"The loss {self.tensor!r} is {loss.describe()}, but must be one float. Reduce it to a scalar."
            )
        return widen(loss.reshape([]))


class FunctionObjective(Objective):
    """A user's loss function as an objective. The function may have the attribute `couples_rows`."""

    def __init__(self, function: Callable[[ModelInLoss, Tensors], Any]) -> None:
        self.function = function
        self.name = str(getattr(function, "__name__", type(function).__name__))
        self.couples_rows = bool(getattr(function, "couples_rows", False))

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums | Tensor:
        result = self.function(model, batch)
        if isinstance(result, Tensor):
            return self._scalar(result, "its loss")
        if isinstance(result, LossSums):  # from a built-in loss that it has called
            return result
        if not isinstance(result, tuple) or len(result) not in (2, 3) or not isinstance([*result, {}][2], Mapping):
            raise InputError(
                f"The loss function {self.name} returned {result!r:.200}. Return a mean over rows, or (total, count), "
                "or (total, count, metrics) with a dict of further totals."
            )
        total, count, metrics = *result[:2], result[2] if len(result) == 3 else {}
        for name in metrics:
            if not isinstance(name, str) or name in ("loss", "count"):
                raise InputError(f"The loss function {self.name} has a metric {name!r}. Give it another name.")
        sums = {name: self._scalar(value, f"its metric {name!r}") for name, value in metrics.items()}
        return LossSums(self._scalar(total, "its total"), self._scalar(count, "its count"), sums)

    def _scalar(self, value: object, role: str) -> Tensor:
        tensor = F.tensor(value) if isinstance(value, int | float) else value
        if not isinstance(tensor, Tensor) or tensor.numel() != 1:
            raise InputError(
                f"The loss function {self.name} returned {value!r:.200} as {role}, which must be one number. Reduce "
                "it with .sum() or .mean()."
            )
        return widen(tensor.reshape([])) if is_float(tensor.dtype) else tensor.reshape([]).float()


def as_objective(loss: Objective | str) -> Objective:
    return TensorObjective(loss) if isinstance(loss, str) else loss
