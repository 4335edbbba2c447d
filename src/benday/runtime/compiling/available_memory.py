"""Refuses a plan that has no room, and says what would make it fit."""

from benday.backends.executable import Executable
from benday.backends.store import WeightStore
from benday.base.errors import MemoryLimitError
from benday.base.options import option
from benday.base.sizes import format_bytes
from benday.base.system import physical_bytes
from benday.ir.graph import Graph
from benday.training.step_spec import STEPS, EntryPoint, StepSpec


def too_large(
    step_spec: StepSpec, problem: str, smallest: Executable, can_raise_limit: bool = True
) -> MemoryLimitError:
    """Return the error for a call whose `smallest` plan does not fit, with the remedies that apply to it."""
    first = f"set {option('memory_limit')} to that" if can_raise_limit else "free that much memory"
    remedies, state = f"{first}, or use a smaller batch", "weights"
    if step_spec.optimizer and step_spec.trained:
        state = "weights and optimizer state"
        ways = []
        if step_spec.state_tensors and not step_spec.offloads:
            ways.append(f"{option('offload')} to a folder")
        if step_spec.ranks > 1 and not step_spec.shards_weights:
            ways.append(option("shard_weights"))
        precision = "" if step_spec.low_precision else f", {option('precision', 'bfloat16')}"
        remedies = (
            f"{first}, or shrink the rest with a smaller batch{precision} or {option('micro_batches')}, and the "
            "state by freezing weights or with "
            f"{' or '.join([*ways, 'SGD'])}"
        )
    total = smallest.total_bytes
    return MemoryLimitError(
        f"{problem}. The smallest plan found takes {total:,} bytes ({format_bytes(total)}), of which "
        f"{format_bytes(smallest.stored_bytes)} is {state}. To go on, {remedies}.",
        total,
    )


def available_for(entry_point: EntryPoint, store: WeightStore, arena_bytes: int) -> int:
    """Return the most memory that an executable may take.

    The optimizer's state takes no host memory until a step touches it. The system counts the pages of mapped weights
    as available, whether or not they are resident, and so does a GPU its copies of frozen weights.
    """
    layout, available = store.layout, store.device.available_bytes() + arena_bytes
    if not store.device.is_host:
        return available + layout.state_bytes
    moments = sum(place.size for (kind, _), place in layout.state_tensors.items() if kind != "weight")
    untouched = moments if entry_point.purpose == "step" and not store.read(STEPS) else 0
    return available + layout.total_bytes - layout.mapped_bytes - untouched


def check_tensors(top: Graph, available: int = 0) -> None:
    """Refuse a tensor that is larger than the host's memory, and than what is `available` on the device.

    Fused away it would take none, but computing it would take hours.
    """
    ops = (op for graph in top.with_regions() for op in graph.ops)
    named = (tensor for op in ops for tensor in (*op.inputs, *op.outputs) if tensor.names)
    largest = max(named, key=lambda tensor: tensor.size, default=None)
    if largest and (size := largest.size * largest.dtype.itemsize) > max(physical_bytes(), available):
        raise MemoryLimitError(
            f"The tensor {largest.name!r} is {largest.type}, which is {format_bytes(size)} and more than the "
            "machine's memory. Check the shapes that the model and the batch give it.",
            size,
        )
