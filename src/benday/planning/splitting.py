"""Splits a reduction with few results in two, so that threads can share it. The split depends on the shape alone."""

from dataclasses import dataclass, replace

from benday.ir.access import Access, Value
from benday.ir.nodes import Node, Reduce
from benday.ir.target import Target
from benday.ir.types import widened


@dataclass(frozen=True, slots=True)
class Split:
    """A reduction in two nodes, and the partial results that the first writes and the second reads."""

    partial: Access
    nodes: list[Node]


def split_reduction(node: Reduce, target: Target) -> Split | None:
    (read,), write = node.reads, node.write
    order = [axis for axis in read.order if read.shape[axis] > 1]
    reduced, kept = ([axis for axis in order if bool(write.strides[axis]) == keeps] for keeps in (False, True))
    wanted = min(read.size // target.sum_chunk_elements, read.size // write.footprint // 16, target.most_sum_chunks)
    if write.footprint > (target.few_sum_columns if order[-1] in kept else target.few_sum_rows) or wanted < 2:
        return None

    # The chunks are the outermost reduced axes, and a factor of the next.
    whole, chunks = 0, 1
    while chunks * read.shape[reduced[whole]] <= wanted:
        chunks *= read.shape[reduced[whole]]
        whole += 1
    cut, extent = reduced[whole], read.shape[reduced[whole]]
    factor = max(divisor for divisor in range(1, 2 * wanted // chunks + 1) if extent % divisor == 0)
    if chunks * factor == 1 or chunks * factor * write.footprint == read.size:
        return None
    outer = [*reduced[:whole], cut]
    shape = (*(read.shape[axis] for axis in reduced[:whole]), factor, *(read.shape[axis] for axis in kept))
    partial = Access.dense(Value(f"{write.value.name} (partial)", widened(write.value.dtype)), shape)

    inner = read.select([cut, *reduced[whole + 1 :]])
    first = read.select([*outer, *kept])
    strides = list(first.strides)
    strides[whole] *= extent // factor
    domain = (*shape, extent // factor, *inner.shape[1:])
    spread = Access(read.value, domain, (*strides, *inner.strides), read.offset).broadcast(domain)
    into_partial = partial.arrange(domain, [*range(len(shape)), *[None] * len(inner.shape)])
    final = write.arrange(shape, [*[None] * len(outer), *kept])
    return Split(
        partial, [replace(node, reads=[spread], writes=[into_partial]), replace(node, reads=[partial], writes=[final])]
    )
