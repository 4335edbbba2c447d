"""Muon, which orthogonalizes the momentum of each hidden matrix, with AdamW for all other weights."""

from typing import ClassVar

from benday.ir.graph import Tensor
from benday.ops.compose import total, transpose
from benday.training.optimizers.standard import (
    Adam,
    DefaultLearningRate,
    Groups,
    LearningRate,
    Optimizer,
    Settings,
    Switches,
    Tensors,
    adam_coefficients,
)

#: Those of PyTorch: the Newton-Schulz iteration's polynomial, its number of steps, and the least norm to divide by.
POLYNOMIAL, ITERATIONS, SMALLEST_NORM = (3.4445, -4.775, 2.0315), 5, 1e-7


def orthogonalized(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near one."""
    is_tall, (linear, cubic, quintic) = matrix.shape[0] > matrix.shape[1], POLYNOMIAL
    x = transpose(matrix, (1, 0)) if is_tall else matrix
    x = x / total(x * x).apply("Sqrt").apply("Max", SMALLEST_NORM)
    for _ in range(ITERATIONS):
        gram = x.apply("MatMul", transpose(x, (1, 0)))
        x = x * linear + (gram * cubic + gram.apply("MatMul", gram) * quintic).apply("MatMul", x)
    return transpose(x, (1, 0)) if is_tall else x


class Muon(Optimizer):
    """Muon for the matrices of hidden linear layers and adapters, and AdamW for embeddings, heads and all else.

    With `adjust_lr_fn="match_rms_adamw"`, a learning rate that suits AdamW suits the matrices too. `betas` and `eps`
    are AdamW's. The iteration runs in float32, where PyTorch's runs in bfloat16.
    """

    COEFFICIENTS: ClassVar[tuple[str, ...]] = (*Adam.COEFFICIENTS, "momentum", "gain")
    NEEDS_WHOLE_MATRICES = True

    def __init__(
        self,
        lr: LearningRate = DefaultLearningRate(1e-3),
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        adjust_lr_fn: str = "original",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        groups: Groups | None = None,
    ) -> None:
        own = {"momentum": momentum, "nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(groups, lr=lr, weight_decay=weight_decay, **own, betas=betas, eps=eps)

    def state_tensors(self, settings: Settings) -> tuple[str, ...]:
        return ("velocity",) if settings.get("outputs_axis") is not None else ("first_moment", "second_moment")

    @staticmethod
    def switches(settings: Settings) -> Switches:
        own = {
            "matches_adamw": settings["adjust_lr_fn"] != "original",
            "is_transposed": settings.get("outputs_axis") == 1,
        }
        return {**Optimizer.switches(settings), **own}

    def coefficients(self, settings: Settings, rate: float, step: int) -> tuple[float, ...]:
        return (
            *adam_coefficients(settings, rate, step, is_decoupled=True),
            settings["momentum"],
            1 - settings["momentum"],
        )

    @classmethod
    def direction(
        cls, weight: Tensor, gradient: Tensor, state: Tensors, numbers: Tensors, switches: Switches
    ) -> tuple[Tensor, Tensors]:
        if "velocity" not in state:
            return Adam.adam_direction(gradient, state, numbers, switches)
        velocity = state["velocity"].apply("Accumulate", gradient, numbers["momentum"], numbers["gain"])
        ahead = velocity * numbers["momentum"] + gradient * numbers["gain"] if switches["nesterov"] else velocity
        outputs, inputs = weight.shape[::-1] if switches["is_transposed"] else weight.shape
        scale = 0.2 * max(outputs, inputs) ** 0.5 if switches["matches_adamw"] else max(1, outputs / inputs) ** 0.5
        return orthogonalized(ahead) * scale, {"velocity": velocity}
