"""The optimizers beyond SGD and Adam: PyTorch's formulas, and PopART's for Lamb."""

from collections.abc import Sequence

from benday.ir.graph import Tensor
from benday.ops.compose import where
from benday.training.optimizers.standard import (
    Adam,
    DefaultLearningRate,
    Groups,
    LearningRate,
    Optimizer,
    Settings,
    Switches,
    Tensors,
    decayed,
)

Direction = tuple[Tensor, Tensors]


def _normalized(gradient: Tensor, squares: Tensor, numbers: Tensors) -> Tensor:
    return gradient.apply("AdamUpdater", squares, 1, 1, numbers["epsilon"])


class Adamax(Optimizer):
    """Adam with the infinity norm."""

    COEFFICIENTS = ("rate", "weight_decay", "epsilon", "first_decay", "first_gain", "second_decay")

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(2e-3),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        return "first_moment", "infinity_norm"

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        first, second = settings["betas"]
        return rate / (1 - first ** (step + 1)), settings["weight_decay"], settings["eps"], first, 1 - first, second

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> Direction:
        gradient = decayed(gradient, weight, numbers)
        first = state["first_moment"].apply("Accumulate", gradient, numbers["first_decay"], numbers["first_gain"])
        norm = (state["infinity_norm"] * numbers["second_decay"]).apply(
            "Max", gradient.apply("Abs") + numbers["epsilon"]
        )
        return first / norm, {"first_moment": first, "infinity_norm": norm}


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far."""

    COEFFICIENTS = ("rate", "weight_decay", "epsilon", "start")

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-2),
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(groups, lr=lr, weight_decay=weight_decay, eps=eps, maximize=maximize, **own)

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        return ("sum_of_squares",)

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        start = 0 if step else settings["initial_accumulator_value"]
        return rate / (1 + step * settings["lr_decay"]), settings["weight_decay"], settings["eps"], start

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> Direction:
        gradient = decayed(gradient, weight, numbers)
        squares = (state["sum_of_squares"] + numbers["start"]).apply("Accumulate", gradient, 1, 1, square=True)
        return _normalized(gradient, squares, numbers), {"sum_of_squares": squares}


class RMSprop(Optimizer):
    """Divides by the root of a moving average of squared gradients, less their mean if `centered`."""

    COEFFICIENTS = ("rate", "weight_decay", "epsilon", "decay", "gain", "momentum")

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-2),
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        own = {"alpha": alpha, "momentum": momentum, "centered": centered}
        super().__init__(groups, lr=lr, eps=eps, weight_decay=weight_decay, maximize=maximize, **own)

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        names = ["second_moment"]
        if settings["centered"]:
            names.append("first_moment")
        if settings["momentum"]:
            names.append("velocity")
        return tuple(names)

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        alpha = settings["alpha"]
        return rate, settings["weight_decay"], settings["eps"], alpha, 1 - alpha, settings["momentum"]

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> Direction:
        gradient, averaging = decayed(gradient, weight, numbers), (numbers["decay"], numbers["gain"])
        spread = state["second_moment"].apply("Accumulate", gradient, *averaging, square=True)
        following = {"second_moment": spread}
        if switches["centered"]:
            mean = following["first_moment"] = state["first_moment"].apply("Accumulate", gradient, *averaging)
            spread = (spread - mean * mean).apply("Max", 0)  # rounding can take it below zero
        direction = _normalized(gradient, spread, numbers)
        if "velocity" in state:
            direction = following["velocity"] = state["velocity"].apply("Accumulate", direction, numbers["momentum"], 1)
        return direction, following


class Adadelta(Optimizer):
    """Scales each gradient by the ratio of the sizes of recent updates and recent gradients."""

    COEFFICIENTS = ("rate", "weight_decay", "epsilon", "decay", "gain")

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1.0),
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        return "second_moment", "squared_updates"

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        return rate, settings["weight_decay"], settings["eps"], settings["rho"], 1 - settings["rho"]

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> Direction:
        gradient, averaging = decayed(gradient, weight, numbers), (numbers["decay"], numbers["gain"])
        second = state["second_moment"].apply("Accumulate", gradient, *averaging, square=True)
        above, below = ((tensor + numbers["epsilon"]).apply("Sqrt") for tensor in (state["squared_updates"], second))
        direction = above / below * gradient
        updates = state["squared_updates"].apply("Accumulate", direction, *averaging, square=True)
        return direction, {"second_moment": second, "squared_updates": updates}


class Lamb(Adam):
    """Adam's direction plus weight decay, scaled to the weight's norm, which counts as at most `max_weight_norm`.

    The scale is one if either norm, or `max_weight_norm`, is zero.
    """

    COEFFICIENTS = (*Adam.COEFFICIENTS, "max_weight_norm")
    USES_NORMS = True

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-3),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        max_weight_norm: float = 10,
        *,
        groups: Groups | None = None,
    ) -> None:
        Optimizer.__init__(
            self, groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_weight_norm=max_weight_norm
        )

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        return *super().coefficients(settings, rate, step), settings["max_weight_norm"]

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> Direction:
        direction, following = cls.adam_direction(gradient, state, numbers, switches)
        return decayed(direction, weight, numbers), following

    @classmethod
    def rate(cls, numbers: Tensors, norms: Sequence[Tensor]) -> Tensor:
        trusted, moved = norms[0].apply("Min", numbers["max_weight_norm"]), norms[1]
        return numbers["rate"] * where(trusted.apply("Min", moved).apply("Equal", 0), 1, trusted / moved)
