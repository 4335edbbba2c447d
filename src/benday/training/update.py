"""From the gradients of a whole batch to the next state."""

from collections.abc import Callable, Mapping

from benday.ir.graph import Scope, Tensor
from benday.ir.types import FLOAT32, FLOAT64, DType
from benday.ops.compose import cast, pick, total
from benday.training.recipe import Recipe, SlotKey

CLIP_GUARD = 1e-6  # as in PyTorch


def sum_over(gradients: Mapping[str, Tensor], term: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of `term` over every element of every gradient."""
    tensors = list(gradients.values())
    dtype = FLOAT64 if any(each.dtype == FLOAT64 for each in tensors) else FLOAT32
    return tensors[0].graph.emit("Sum", *(cast(total(term(each), keepdims=False), dtype) for each in tensors))


def clipping_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + CLIP_GUARD)).apply("Min", 1)


def update_weights(
    recipe: Recipe,
    gradients: Mapping[str, Tensor],
    factor: Tensor | None,
    state: Callable[[SlotKey], Tensor],
    coefficients: Callable[[DType], Tensor],
) -> dict[SlotKey, Tensor]:
    """`factor` multiplies every gradient. As in PyTorch, a weight with no gradient is not decayed either."""
    optimizer, following = recipe.optimizer, {}
    assert optimizer is not None
    for number, group in enumerate(recipe.groups):
        numbers: dict[DType, dict[str, Tensor]] = {}
        for name in filter(gradients.__contains__, group.weights):
            weight, gradient = state(("weight", name)), gradients[name]
            # It stands just after its gradient, which then need not wait for the rest of the backward pass.
            position = gradient.producer.scope.position if gradient.producer and not factor else None
            with weight.graph.scoped(Scope(f"update of {name}", "update", "update", position)):
                if weight.dtype not in numbers:
                    row = pick(coefficients(weight.dtype), 0, number)
                    numbers[weight.dtype] = {each: pick(row, 0, i) for i, each in enumerate(optimizer.COEFFICIENTS)}
                gradient = gradient * cast(factor, gradient.dtype) if factor else gradient
                gradient = -gradient if group.settings.get("maximize") else gradient
                own = {slot: state((slot, name)) for slot in group.slots}
                following["weight", name], slots = optimizer.update(
                    weight, gradient, own, numbers[weight.dtype], group.settings
                )
            following |= {(slot, name): tensor for slot, tensor in slots.items()}
    return following
