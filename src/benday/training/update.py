"""From the gradients of a whole batch to the next weights and optimizer state, whole or in shards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benday.ir.graph import Graph, Scope, Tensor
from benday.ir.types import FLOAT32, FLOAT64, DType
from benday.ops.compose import cast, full, pick, take, total
from benday.training.buckets import all_reduce, flatten, join, part_of, unflatten
from benday.training.recipe import Recipe, SlotKey

CLIP_GUARD = 1e-6  # as in PyTorch


def scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    return x * cast(factor, x.dtype) if factor else x


def clipping_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + CLIP_GUARD)).apply("Min", 1)


@dataclass
class Update:
    """Under sharding, a weight and its gradient here are this rank's flat piece of each, which may be empty."""

    recipe: Recipe
    graph: Graph
    state: Callable[[SlotKey], Tensor]
    coefficients: Callable[[DType], Tensor]

    def reduce(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The gradients summed over the ranks."""
        recipe, pieces = self.recipe, {}
        if not recipe.shard_layouts:
            return all_reduce(gradients, recipe.orders) if recipe.ranks > 1 else dict(gradients)
        for layout in recipe.shard_layouts:
            flat = {
                name: flatten(gradients[name], recipe.order_of(name))
                if name in gradients
                else full(self.graph, (len(span),), 0, layout.dtype)
                for name, span in layout.spans.items()
            }
            summed = join(self.graph, flat, layout.length, layout.dtype).apply("ReduceScatter", ranks=recipe.ranks)
            start = 0
            for name in layout.spans:
                pieces[name] = part_of(summed, name, range(start, start := start + len(recipe.pieces[name])))
        return {name: pieces[name] for name in gradients}

    def _joined(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Sums over pieces, made sums over whole tensors."""
        return all_reduce(sums, {}) if self.recipe.shard_layouts and sums else sums

    def sum_over(self, gradients: Mapping[str, Tensor], term: Callable[[Tensor], Tensor]) -> Tensor:
        """The sum of `term` over every element of every gradient."""
        dtype = FLOAT64 if any(each.dtype == FLOAT64 for each in gradients.values()) else FLOAT32
        sums = (cast(total(term(each), keepdims=False), dtype) for each in gradients.values())
        return self._joined({"sum": self.graph.emit("Sum", self.graph.constant(0, dtype), *sums)})["sum"]

    def weight(self, name: str) -> Tensor:
        whole, recipe = self.state(("weight", name)), self.recipe
        return take(flatten(whole, recipe.order_of(name)), {0: recipe.pieces[name]}) if recipe.shard_layouts else whole

    def apply(
        self, gradients: Mapping[str, Tensor], factor: Tensor | None, unless_skipped: Callable[[Tensor, Tensor], Tensor]
    ) -> dict[SlotKey, Tensor]:
        """`factor` multiplies every gradient. As in PyTorch, a weight with no gradient is not decayed either."""
        optimizer, graph = self.recipe.optimizer, self.graph
        assert optimizer is not None
        following: dict[SlotKey, Tensor] = {}
        proposals: dict[str, tuple[Scope, Tensor, Tensor, dict[str, Tensor]]] = {}
        squares: dict[str, Tensor] = {}
        for number, group in enumerate(self.recipe.groups):
            by_dtype: dict[DType, dict[str, Tensor]] = {}
            for name in filter(gradients.__contains__, group.weights):
                gradient = gradients[name]
                # It stands just after its gradient, which then need not wait for the rest of the backward pass.
                position = gradient.producer.scope.position if gradient.producer and not factor else None
                scope = Scope(f"update of {name}", "update", "update", position or graph.mark())
                with graph.scoped(scope):
                    weight = self.weight(name)
                    if weight.dtype not in by_dtype:
                        row = pick(self.coefficients(weight.dtype), 0, number)
                        by_dtype[weight.dtype] = {key: pick(row, 0, i) for i, key in enumerate(optimizer.COEFFICIENTS)}
                    gradient = scaled(gradient, factor)
                    gradient = -gradient if group.switches["maximize"] else gradient
                    old, numbers = {slot: self.state((slot, name)) for slot in group.slots}, by_dtype[weight.dtype]
                    direction, new = optimizer.direction(weight, gradient, old, numbers, group.switches)
                    following |= {(slot, name): unless_skipped(tensor, old[slot]) for slot, tensor in new.items()}
                    proposals[name] = scope, weight, direction, numbers
                    for key, tensor in ((f"w{name}", weight), (f"d{name}", direction)) if optimizer.USES_NORMS else ():
                        squares[key] = total(tensor * tensor, keepdims=False)

        sums, weights = self._joined(squares), {}
        for name, (scope, weight, direction, numbers) in proposals.items():
            with graph.scoped(scope):
                norms = [sums[key].apply("Sqrt") for key in (f"w{name}", f"d{name}") if key in sums]
                moved = weight.apply("AdamVarUpdate", direction, optimizer.rate(numbers, norms), numbers.get("kept", 1))
                weights[name] = unless_skipped(moved, weight)
        return following | {("weight", name): tensor for name, tensor in self._whole(weights).items()}

    def _whole(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        recipe, whole = self.recipe, dict(weights)
        for layout in recipe.shard_layouts:
            pieces = {name: weights.get(name) or self.weight(name) for name in layout.spans}
            shard = join(self.graph, pieces, layout.length // recipe.ranks, layout.dtype)
            gathered = shard.apply("AllGather", ranks=recipe.ranks)
            for name in filter(weights.__contains__, layout.spans):
                flat = part_of(gathered, name, layout.spans[name])
                whole[name] = unflatten(flat, recipe.weights[name].shape, recipe.order_of(name))
        return whole
