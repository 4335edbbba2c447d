"""Prepares attention's gradient for kernels that work as FlashAttention's do.

The gradient reads the forward pass's result and softmax statistics, and so needs no pass over the scores to find them.
"""

import math

from benday.ir.graph import Graph, Op, Tensor
from benday.ops.compose import reshape

#: With so many keys in all, a GPU is busy even if one block goes through all the query heads that share its keys.
FEWEST_KEYS_FOR_SUMMING = 8192


def keep_attention_statistics(top: Graph) -> None:
    for graph in top.with_regions():
        for op in [op for op in graph.ops if op.type == "AttentionGrad"]:
            _replace(op)
        graph.prune()


def _replace(old: Op) -> None:
    graph, (queries, keys, values), wanted = old.graph, old.inputs[:3], old.attributes["wanted"]
    operands = {"keys": keys, "values": values}
    shares = {role: output for role, output in zip(wanted, old.outputs, strict=True) if role in operands}
    sums = {role: _sum_of(output, operands[role]) for role, output in shares.items()}
    is_grouped = queries.shape[:-2] != keys.shape[:-2] and old.attributes["parts"] == 1
    sums_heads = is_grouped and math.prod(keys.shape[:-1]) >= FEWEST_KEYS_FOR_SUMMING and all(sums.values())
    attributes = {**old.attributes, "has_statistics": True} | ({"sums_heads": True} if sums_heads else {})
    forward = _forward_with_statistics(old)
    with graph.scoped(old.scope):
        outputs = graph.emit_all(old.type, [*old.inputs, *forward.outputs], attributes)
        for role, old_output, output in zip(wanted, old.outputs, outputs, strict=True):
            if role in operands:
                output.stored_as = operands[role].root.stored_as
            replaced = (sums.get(role) if sums_heads else None) or old_output
            graph.substitute(replaced, reshape(output, replaced.shape))


def _sum_of(shares: Tensor, operand: Tensor) -> Tensor | None:
    """Return the sum over each group's heads, if nothing else reads the heads' shares of the operand's gradient."""
    tensor = shares
    for op_type in ("Reshape", "ReduceSum"):
        if [reader.type for reader, _ in tensor.uses] != [op_type]:
            return None
        tensor = tensor.consumers[0].output
    assert tensor.producer is not None
    grouped, axes = tensor.producer.inputs[0], tensor.producer.attributes["axes"]
    is_over_heads = [axis for axis in axes if grouped.shape[axis] > 1] == [grouped.rank - 3]
    return (
        tensor if is_over_heads and tensor.size == operand.size and grouped.shape[-2:] == operand.shape[-2:] else None
    )


def _forward_with_statistics(gradient: Op) -> Op:
    """Return the gradient's attention, with the statistics as a second output. It runs again if it is not there."""
    graph, operands, form = gradient.graph, gradient.inputs[:-1], gradient.attributes["form"]
    readers = (op for op in operands[0].consumers if op.type == "Attention")
    old = next((op for op in readers if op.inputs == operands and op.attributes["form"] == form), None)
    if old and "has_statistics" in old.attributes:
        return old
    with graph.scoped((old or gradient).scope):
        new = graph.add_op("Attention", operands, {"form": form, "has_statistics": True})
    if old:
        graph.substitute(old.output, new.output)
        graph.remove(old)
    return new
