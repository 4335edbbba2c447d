"""Replaces sharded weights by gathers of their buckets, which last only while ops close together read them.

Until this pass each is a whole input of the graph, so patterns, autodiff and recomputation see an ordinary weight.
"""

from benday.ir.graph import Op, Tensor
from benday.training.step import Program
from benday.training.step_spec import SMALLEST_BUCKET, StepSpec

#: The buckets that were read last are held, at least so many. Any other is gathered again if it is needed later.
FEWEST_HELD_BUCKETS = 3


def gather_weights(program: Program, step_spec: StepSpec) -> None:
    graph, layouts = program.graph, step_spec.sharded_buckets
    fed = list(zip(program.feeds, graph.inputs, strict=True))
    names = {tensor: feed.name for feed, tensor in fed if feed.source == "gathered"}
    if not names:
        return
    numbers = {name: number for number, layout in enumerate(layouts) for name in layout.spans}
    window = max(sorted(layout.size for layout in layouts)[len(layouts) // 2], SMALLEST_BUCKET)
    # A layer may read a bucket of each kind in turn: codes, scales, adapters and 16-bit norms.
    kinds = {(layout.dtype, next(iter(layout.spans)) in step_spec.trained) for layout in layouts}
    most_held = max(FEWEST_HELD_BUCKETS, len(kinds) + 1)
    #: Each bucket that is held, the most recently read last; and what stands for a weight or a view of one in it.
    held: dict[int, tuple[Tensor, dict[Tensor, Tensor]]] = {}

    def bucket_for(number: int) -> tuple[Tensor, dict[Tensor, Tensor]]:
        length, dtype = layouts[number].length, layouts[number].dtype
        if number not in held:
            held[number] = graph.emit("GatherWeights", length=length, dtype=dtype, subject=(number,), window=window), {}
        held[number] = held.pop(number)
        for old in [other for other in held if layouts[other].size >= SMALLEST_BUCKET // 2][:-most_held]:
            del held[old]
        return held[number]

    def rebuilt(tensor: Tensor, bucket: Tensor, copies: dict[Tensor, Tensor]) -> Tensor:
        if tensor not in copies:
            if view := tensor.producer:
                copy = graph.add_op(view.type, [rebuilt(view.inputs[0], bucket, copies)], view.attributes)
                copy.priorities, copies[tensor] = view.priorities, copy.output
            else:
                name = names[tensor]
                copies[tensor] = layouts[numbers[name]].member(bucket, name, tensor.shape, step_spec.order_of(name))
            copies[tensor].names = list(tensor.names)
        return copies[tensor]

    def rewire(reader: Op) -> None:
        for position, tensor in enumerate(reader.inputs):
            if name := names.get(tensor.root):
                with graph.scoped(reader.scope._replace(name=name)):
                    reader.set_input(position, rebuilt(tensor, *bucket_for(numbers[name])))

    for op in graph.ordered():
        if not op.definition.is_view:
            rewire(op)
    rewire(graph.sink)
    graph.prune()
    program.feeds = [feed for feed, tensor in fed if tensor not in names]
    graph.inputs = [tensor for tensor in graph.inputs if tensor not in names]
