"""Optimizers, with PyTorch's names, defaults and formulas.

The graph holds only an update's structure. The numbers that go into it, bias corrections included, are worked out
before each step and fed like an input, so a hyperparameter can change without a compile.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

from benday.base.errors import InputError, suggest
from benday.ir.graph import Tensor

LearningRate = float | Callable[[int], float]
Settings = Mapping[str, Any]
Groups = Mapping[str, Settings]
Tensors = Mapping[str, Tensor]
Switches = Mapping[str, bool]

FRACTIONS = ("dampening", "alpha", "rho")
SWITCHES = ("nesterov", "amsgrad", "maximize", "centered")


class DefaultLearningRate(float):
    """An optimizer's own default learning rate. A task replaces it by its own, and follows one that a user gives."""


def checked_setting(name: str, value: Any) -> Any:
    if name in SWITCHES:
        return bool(value)
    if name == "lr" and (callable(value) or isinstance(value, DefaultLearningRate)):
        return value
    if name == "adjust_lr_fn":
        if value not in ("original", "match_rms_adamw"):
            raise InputError(f"adjust_lr_fn is {value!r}. Choose 'original' or 'match_rms_adamw'.")
        return value
    if name == "betas":
        if not (isinstance(value, tuple | list) and len(value) == 2 and all(_is_number(x) and x < 1 for x in value)):
            raise InputError(f"betas is {value!r}. Give two numbers, each from 0 up to 1.")
        return float(value[0]), float(value[1])
    if not _is_number(value) or (name in FRACTIONS and value > 1):
        raise InputError(
            f"{name} is {value!r}. Give a number {'from 0 to 1' if name in FRACTIONS else 'of 0 or more'}."
        )
    return float(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and float(value) >= 0


class Optimizer(ABC):
    """The base class of optimizers. Each hyperparameter is an attribute, and may be assigned between steps."""

    #: The names of the numbers that `coefficients` gives. "rate" is one, and "kept" scales the weight first.
    COEFFICIENTS: ClassVar[tuple[str, ...]]
    #: Whether `rate` needs the norms of the weight and of its direction.
    USES_NORMS: ClassVar[bool] = False
    #: Whether it updates a hidden linear layer's matrix as a whole. The settings of such weights then have their
    #: "outputs_axis".
    NEEDS_WHOLE_MATRICES: ClassVar[bool] = False
    lr: LearningRate

    def __init__(self, groups: Groups | None, **settings: Any) -> None:
        vars(self)["_names"] = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)
        self.groups = {}
        for pattern, overrides in (groups or {}).items():
            if not isinstance(overrides, Mapping):
                raise InputError(f"groups[{pattern!r}] is {overrides!r}. Give a dict, such as {{'weight_decay': 0}}.")
            self.groups[pattern] = {name: self._checked(name, value) for name, value in overrides.items()}

    _names: tuple[str, ...]
    groups: dict[str, dict[str, Any]]

    def _checked(self, name: str, value: Any) -> Any:
        if name not in self._names:
            raise InputError(f"{type(self).__name__} has no hyperparameter {name!r}. {suggest(name, self._names)}")
        return checked_setting(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value if name == "groups" else self._checked(name, value)

    def settings(self, patterns: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the hyperparameters of a weight that `patterns` of the groups match. Later groups win."""
        merged = {name: vars(self)[name] for name in self._names}
        for pattern in patterns:
            merged |= {name: self._checked(name, value) for name, value in self.groups.get(pattern, {}).items()}
        return merged

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings().items())})"

    @abstractmethod
    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        """Return the names of the optimizer state that it keeps beside each weight. Each tensor starts at zero."""

    @staticmethod
    def switches(settings: Settings) -> Switches:
        """Return the hyperparameters that shape the graph of an update. `direction` and `rate` can see no others."""
        return {name: bool(settings.get(name)) for name in SWITCHES}

    @abstractmethod
    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        """Return the numbers for the update that follows `step` earlier ones.

        The C export passes formulas for `rate` and `step`, so use only operators on them, and `if step`.
        """

    @classmethod
    @abstractmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> tuple[Tensor, Tensors]:
        """Return what to subtract from the weight for each unit of the learning rate, and the next optimizer state."""

    @classmethod
    def rate(cls, numbers: Tensors, norms: Sequence[Tensor]) -> Tensor:
        return numbers["rate"]


def decayed(gradient: Tensor, weight: Tensor, numbers: Tensors) -> Tensor:
    return gradient.apply("Accumulate", weight, 1, numbers["weight_decay"])


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    COEFFICIENTS = ("rate", "weight_decay", "momentum", "gain")

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-3),
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise InputError("nesterov needs a momentum above 0 and no dampening.")
        super().__init__(
            groups,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        return ("velocity",) if settings["momentum"] else ()

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        gain = 1 - settings["dampening"] if step and settings["momentum"] else 1
        return rate, settings["weight_decay"], settings["momentum"], gain

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> tuple[Tensor, Tensors]:
        direction = decayed(gradient, weight, numbers)
        following = {}
        if state:
            velocity = state["velocity"].apply("Accumulate", direction, numbers["momentum"], numbers["gain"])
            following["velocity"] = velocity
            nesterov = switches["nesterov"]
            direction = direction.apply("Accumulate", velocity, 1, numbers["momentum"]) if nesterov else velocity
        return direction, following


def adam_coefficients(settings: Settings, rate: float, step: int, is_decoupled: bool) -> tuple[float, ...]:
    (first, second), decay = settings["betas"], settings["weight_decay"]
    return (
        *(rate, decay, 1 - rate * decay * is_decoupled, settings["eps"]),
        *(first, 1 - first, 1 / (1 - first ** (step + 1))),
        *(second, 1 - second, 1 / (1 - second ** (step + 1)) ** 0.5),
    )


class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient."""

    COEFFICIENTS: ClassVar[tuple[str, ...]] = (
        *("rate", "weight_decay", "kept", "epsilon"),
        *("first_decay", "first_gain", "first_factor", "second_decay", "second_gain", "second_factor"),
    )
    DECOUPLED: ClassVar[bool] = False

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-3),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        return ("first_moment", "second_moment", *(("largest_second_moment",) if settings.get("amsgrad") else ()))

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        return adam_coefficients(settings, rate, step, self.DECOUPLED)

    @staticmethod
    def adam_direction(
        gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> tuple[Tensor, Tensors]:
        first = state["first_moment"].apply("Accumulate", gradient, numbers["first_decay"], numbers["first_gain"])
        second = state["second_moment"].apply(
            "Accumulate", gradient, numbers["second_decay"], numbers["second_gain"], square=True
        )
        following = {"first_moment": first, "second_moment": second}
        if switches["amsgrad"]:
            second = following["largest_second_moment"] = state["largest_second_moment"].apply("Max", second)
        factors = numbers["first_factor"], numbers["second_factor"], numbers["epsilon"]
        return first.apply("AdamUpdater", second, *factors), following

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> tuple[Tensor, Tensors]:
        gradient = gradient if cls.DECOUPLED else decayed(gradient, weight, numbers)
        return cls.adam_direction(gradient, state, numbers, switches)


class AdamW(Adam):
    """Adam with weight decay that shrinks the weights directly."""

    DECOUPLED = True

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-3),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, maximize=maximize, groups=groups)
