"""From the gradients of a whole batch to the next weights and optimizer state, whole or in shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benday.ir.graph import Graph, Scope, Tensor
from benday.ir.types import FLOAT32, FLOAT64, DType
from benday.ops.compose import cast, full, pick, take, total
from benday.training.optimizers.state import Moments, OffloadedMoments
from benday.training.parallel.buckets import Layout, all_reduce, flatten, join, part_of
from benday.training.step_spec import Group, StateKey, StepSpec

CLIP_GUARD = 1e-6  # as in PyTorch


def scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    return x * cast(factor, x.dtype) if factor else x


def clipping_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + CLIP_GUARD)).apply("Min", 1)


def reduced(step_spec: StepSpec, graph: Graph, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the gradients of the trainable weights, summed over the ranks.

    Under sharding, each is this rank's flat shard.
    Each bucket stands just after its last gradient, so that it travels while the backward pass goes on.
    """
    if step_spec.ranks == 1:
        return {name: gradients[name] for name in step_spec.trainable if name in gradients}
    sums, position = dict[str, Tensor](), 0
    for layout in reversed(step_spec.buckets):
        present = {name: gradients[name] for name in layout.spans if name in gradients}
        position = max(
            [position, *(tensor.producer.scope.position or 0 for tensor in present.values() if tensor.producer)]
        )
        with graph.scoped(Scope("all gradients", "update", "update", position)):
            sums |= _reduced_bucket(step_spec, graph, layout, present) if present else {}
    return sums


def _reduced_bucket(
    step_spec: StepSpec, graph: Graph, layout: Layout, gradients: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    flat = {
        name: flatten(gradients[name], step_spec.order_of(name))
        if name in gradients
        else full(graph, (len(span),), 0, layout.dtype)
        for name, span in layout.spans.items()
    }
    bucket = join(graph, flat, layout.length, layout.dtype)
    subject = tuple(gradients)  # ranks compare it, since a branch on a shape may give them different ones
    if not step_spec.shards_optimizer:
        return _members(step_spec, bucket.apply("AllReduce", subject=subject), layout, gradients)
    summed = bucket.apply("ReduceScatter", ranks=step_spec.ranks, window=layout.size, subject=subject)
    shards, start = {}, 0
    for name in layout.spans:
        shards[name] = part_of(summed, name, range(start, start := start + len(step_spec.pieces[name])))
    return {name: shards[name] for name in gradients}


def _members(step_spec: StepSpec, bucket: Tensor, layout: Layout, names: Iterable[str]) -> dict[str, Tensor]:
    return {
        name: layout.member(bucket, name, step_spec.weights[name].shape, step_spec.order_of(name)) for name in names
    }


class _Proposal(NamedTuple):
    """How a weight is to move, part by part."""

    scope: Scope
    weights: list[Tensor]
    directions: list[Tensor]
    numbers: dict[str, Tensor]


@dataclass
class Update:
    """Emits the ops of the optimizer's update.

    Under sharding, a weight and its gradient here are this rank's flat shard of each, which may be empty.
    """

    step_spec: StepSpec
    graph: Graph
    state: Callable[[StateKey], Tensor]
    coefficients: Callable[[DType], Tensor]

    def _joined(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Turn sums over this rank's shards into sums over the whole tensors."""
        return all_reduce(sums, {}) if self.step_spec.shards_optimizer and sums else sums

    def sum_over(self, gradients: Mapping[str, Tensor], term: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the sum of `term` over every element of every gradient."""
        dtype = FLOAT64 if any(gradient.dtype == FLOAT64 for gradient in gradients.values()) else FLOAT32
        sums = (cast(total(term(gradient), keepdims=False), dtype) for gradient in gradients.values())
        return self._joined({"sum": self.graph.emit("Sum", self.graph.constant(0, dtype), *sums)})["sum"]

    @property
    def _weights_are_whole(self) -> bool:
        """Whether the state holds whole weights, though each rank updates only its shard."""
        return self.step_spec.shards_optimizer and not self.step_spec.shards_weights

    def weight(self, name: str) -> Tensor:
        held, step_spec = self.state(("weight", name)), self.step_spec
        return (
            take(flatten(held, step_spec.order_of(name)), {0: step_spec.pieces[name]})
            if self._weights_are_whole
            else held
        )

    def apply(
        self, gradients: Mapping[str, Tensor], factor: Tensor | None, unless_skipped: Callable[[Tensor, Tensor], Tensor]
    ) -> dict[StateKey, Tensor]:
        """Emit the update, and return the next weights and optimizer state.

        `factor` multiplies every gradient. As in PyTorch, a weight with no gradient is not decayed either.
        """
        optimizer, graph = self.step_spec.optimizer, self.graph
        assert optimizer is not None
        moments = OffloadedMoments(self.state, self.step_spec) if self.step_spec.offloads else Moments(self.state)
        proposals: dict[str, _Proposal] = {}
        squares: dict[str, Tensor] = {}
        for number, group in enumerate(self.step_spec.groups):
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
                    proposal = proposals[name] = _Proposal(scope, moments.cut(name, weight), [], by_dtype[weight.dtype])
                    parts = [scaled(tensor, factor) for tensor in moments.cut(name, gradient)]
                    self._direct(name, group, proposal, parts, moments, unless_skipped)
                    if optimizer.USES_NORMS:
                        direction = moments.join(name, proposal.directions)
                        for key, tensor in ((f"w{name}", weight), (f"d{name}", direction)):
                            squares[key] = total(tensor * tensor, keepdims=False)

        sums, weights = self._joined(squares), {}
        for name, (scope, parts, directions, numbers) in proposals.items():
            with graph.scoped(scope):
                norms = [sums[key].apply("Sqrt") for key in (f"w{name}", f"d{name}") if key in sums]
                rate, kept = optimizer.rate(numbers, norms), numbers.get("kept", 1)
                moved = (
                    unless_skipped(part.apply("AdamVarUpdate", direction, rate, kept), part)
                    for part, direction in zip(parts, directions, strict=True)
                )
                weights[name] = moments.join(name, list(moved))
        return moments.following | {("weight", name): tensor for name, tensor in self._whole(weights).items()}

    def _direct(
        self,
        name: str,
        group: Group,
        proposal: _Proposal,
        gradients: Sequence[Tensor],
        moments: Moments,
        unless_skipped: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """Fill in the proposal's directions, and advance the optimizer state."""
        assert self.step_spec.optimizer is not None
        old = {state_name: moments.read((state_name, name), proposal.weights) for state_name in group.state_tensors}
        following: dict[str, list[Tensor]] = {state_name: [] for state_name in group.state_tensors}
        for at, (weight, gradient) in enumerate(zip(proposal.weights, gradients, strict=True)):
            own, gradient = (
                {state_name: old[state_name][at] for state_name in old},
                -gradient if group.switches["maximize"] else gradient,
            )
            direction, new = self.step_spec.optimizer.direction(weight, gradient, own, proposal.numbers, group.switches)
            proposal.directions.append(direction)
            for state_name, tensor in new.items():
                following[state_name].append(unless_skipped(tensor, own[state_name]))
        for state_name, parts in following.items():
            if parts:
                moments.write((state_name, name), parts)

    def _whole(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        step_spec, whole = self.step_spec, dict(weights)
        for layout in step_spec.buckets if self._weights_are_whole else ():
            own_shards = {name: weights.get(name) or self.weight(name) for name in layout.spans}
            shard = join(self.graph, own_shards, layout.length // step_spec.ranks, layout.dtype)
            gathered = shard.apply("AllGather", ranks=step_spec.ranks)
            whole |= _members(step_spec, gathered, layout, filter(weights.__contains__, layout.spans))
        return whole
