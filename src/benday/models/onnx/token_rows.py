"""A few trainable rows in a frozen embedding table or output head, as in PEFT's trainable tokens.

The parameter holds what is added to each row. The table itself is never copied and gets no gradient: a lookup adds the
change of the row that it finds, and a head adds the change of those tokens' logits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from benday.formats.onnx.editing import insert_nodes, prepend_nodes, remove_producers
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.nodes import FileNode, NewNode
from benday.formats.onnx.records import read_record, remove_record, trusting, write_record
from benday.ir.types import INT64, Array
from benday.models.adapters import TokenRows
from benday.models.onnx.layers import is_read_elsewhere, linear_layers

KEY, VERSION = "benday.token_rows", 1
SUFFIX = ".token_rows"


@dataclass
class RecordedTable:
    """The metadata's record of one table that has trainable rows."""

    table: str
    tokens: list[int]
    parameter: str
    sums: list[str]  # the outputs of the Add nodes that join it to each lookup and head
    token_axis: int | None  # of the table, or None if the changes cannot be merged into that


def recorded_tables(onnx_graph: OnnxGraph) -> list[RecordedTable]:
    record = read_record(onnx_graph, KEY, VERSION, {"tables": []})
    with trusting(KEY):
        entries = [RecordedTable(**entry) for entry in record["tables"]]
        return [entry for entry in entries if entry.parameter in onnx_graph.roles]


def _record(onnx_graph: OnnxGraph, entries: Sequence[RecordedTable]) -> None:
    if entries:
        write_record(onnx_graph, KEY, VERSION, {"tables": [asdict(entry) for entry in entries]})
    else:
        remove_record(onnx_graph, KEY)


def token_row_names(onnx_graph: OnnxGraph) -> dict[str, str]:
    """Return the name of the parameter for each table that has trainable rows."""
    return {entry.table: entry.parameter for entry in recorded_tables(onnx_graph)}


def token_rows_of(onnx_graph: OnnxGraph, array_of: Callable[[str], Array]) -> list[TokenRows]:
    return [TokenRows(entry.table, entry.tokens, array_of(entry.parameter)) for entry in recorded_tables(onnx_graph)]


def attach_token_rows(onnx_graph: OnnxGraph, rows: TokenRows) -> None:
    """Make those rows trainable in every lookup and head that reads their table."""
    heads = [layer for layer in linear_layers(onnx_graph, [rows.table]) if layer.weight == rows.table]
    lookups = [node for node in onnx_graph.all_nodes if _is_lookup(node, rows.table)]
    vocabulary_size = heads[0].shape[1] if heads else len(onnx_graph.arrays[rows.table])
    dtype = heads[0].dtype if heads else onnx_graph.type_of(rows.table).dtype
    token_axis = 1 if heads and not heads[0].is_transposed else 0
    readers = [node.outputs[0] for node in (*lookups, *(layer.node for layer in heads))]
    has_plain_heads = all(layer.is_stored_plainly for layer in heads)
    can_merge = has_plain_heads and not is_read_elsewhere(onnx_graph)(rows.table, readers)

    parameter = rows.table.removesuffix(".weight") + SUFFIX
    onnx_graph.add_initializer(parameter, rows.changes.astype(dtype, order="C"), Role(True, "the rows of a few tokens"))
    # Every other token takes row 0 of `padded`, which is zero.
    slots, zeros, padded = (f"{parameter}/{name}" for name in ("slots", "zeros", "padded"))
    slot_of_token = np.zeros(vocabulary_size, INT64)
    slot_of_token[list(rows.tokens)] = np.arange(1, len(rows.tokens) + 1)
    shared_nodes = [
        NewNode("Constant", [], slots, slot_of_token),
        NewNode("Constant", [], zeros, np.zeros((1, rows.changes.shape[1]), dtype)),
        NewNode("Concat", [zeros, parameter], padded, attributes={"axis": 0}),
    ]

    branches: dict[str, list[NewNode]] = {}
    for number, node in enumerate((*lookups, *(layer.node for layer in heads))):
        base, step, change = (f"{parameter}/{number}/{name}" for name in ("base", "step", "change"))
        if node.op_type == "Gather":
            nodes = [NewNode("Gather", [slots, node.inputs[1]], step), NewNode("Gather", [padded, step], change)]
        else:
            nodes = [
                NewNode("Transpose", [padded], f"{step}/columns"),
                NewNode("MatMul", [node.inputs[0], f"{step}/columns"], step),
                NewNode("Gather", [step, slots], change, attributes={"axis": -1}),
            ]
        branches[base] = [*nodes, NewNode("Add", [base, change], node.outputs[0])]
        node.set_output(0, base)
    insert_nodes(onnx_graph, branches)
    prepend_nodes(onnx_graph, shared_nodes)
    entry = RecordedTable(
        rows.table, list(map(int, rows.tokens)), parameter, readers, token_axis if can_merge else None
    )
    _record(onnx_graph, [*recorded_tables(onnx_graph), entry])


def _is_lookup(node: FileNode, table: str) -> bool:
    return node.op_type == "Gather" and node.inputs[0] == table and node.attribute("axis", 0) == 0


def _detach(onnx_graph: OnnxGraph, entries: Iterable[RecordedTable]) -> None:
    for entry in entries:
        producers = onnx_graph.all_producers
        with trusting(KEY):
            for name in filter(producers.__contains__, entry.sums):  # a Builder may have left out the head
                addition = producers[name]
                producers[addition.inputs[0]].set_output(0, name)
                addition.set_output(0, f"{entry.parameter}/removed")
        remove_producers(
            onnx_graph, {name for name in onnx_graph.all_producers if name.startswith(f"{entry.parameter}/")}
        )
        onnx_graph.remove_initializers({entry.parameter})
        _record(onnx_graph, recorded_tables(onnx_graph))


def without_token_rows(source: OnnxGraph) -> OnnxGraph:
    """Return a copy whose graph is as it was before any rows were made trainable."""
    onnx_graph = source.copy()
    _detach(onnx_graph, recorded_tables(onnx_graph))
    return onnx_graph


def merge_token_rows(onnx_graph: OnnxGraph, array_of: Callable[[str], Array]) -> Callable[[str], Array]:
    """Take out the rows that can be merged, and return an `array_of` that adds them to their tables."""
    merging = {entry.table: entry for entry in recorded_tables(onnx_graph) if entry.token_axis is not None}
    _detach(onnx_graph, merging.values())

    def merged(name: str) -> Array:
        if name not in merging:
            return array_of(name)
        entry, table = merging[name], np.array(array_of(name))
        by_token = table.T if entry.token_axis else table
        by_token[entry.tokens] += array_of(entry.parameter)
        return table

    return merged
