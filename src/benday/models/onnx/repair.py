"""Undoes what exporters do: tied parameters stored twice, equal ones stored once, and a cache of no known width."""

import re
from dataclasses import replace

import numpy as np

from benday.base.names import fresh_name
from benday.formats.onnx.editing import prepend_nodes, remove_producers, settle_dimension
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import FileNode, NewNode
from benday.ir.types import Array, is_float
from benday.models.onnx.roles import KIND, decide_roles, folded_sources, module_name, readers

PARAMETER_NAME = re.compile(r".*\.(weight|bias|running_mean|running_var)")
CACHE_WIDTH = "kv_cache_dim"


def repair_exports(onnx_graph: OnnxGraph) -> None:
    """Repair the ONNX graph in place, and fill in its roles."""
    _split_identities(onnx_graph)
    onnx_graph.roles = decide_roles(onnx_graph)
    _tie_folded_copies(onnx_graph)
    _tie_embeddings(onnx_graph)
    _split_filled(onnx_graph)
    _fix_cache_width(onnx_graph)


def _fix_cache_width(onnx_graph: OnnxGraph) -> None:
    """Give the KV cache's head width a fixed value.

    onnxruntime-genai leaves it dynamic, and the cache could then not be fed empty.
    """
    if not any(CACHE_WIDTH in (signature.shape or ()) for signature in onnx_graph.inputs.values()):
        return
    declared, widths = onnx_graph.declared_tensors, set()
    for node in (node for node in onnx_graph.nodes if node.op_type in ("GroupQueryAttention", "MultiHeadAttention")):
        shape = declared[node.outputs[0]].shape if node.outputs[0] in declared else None
        heads = node.attribute("num_heads")
        widths.add(shape[-1] // heads if heads and shape and isinstance(shape[-1], int) else 0)
    if len(widths) == 1 and (width := widths.pop()):
        settle_dimension(onnx_graph, CACHE_WIDTH, width)
        onnx_graph.repairs.append(f"Set {CACHE_WIDTH}, which the exporter left open, to the width of a head, {width}")


def _is_filled(array: Array) -> bool:
    return bool(array.size and array.flat[0] == array.flat[-1] and np.all(array == array.flat[0]))


def _are_equal(first: Array, second: Array) -> bool:
    """Return whether two arrays are equal. The first row decides most cases without reading two large tables."""
    same_type = first.dtype == second.dtype and first.shape == second.shape
    return same_type and np.array_equal(first[:1], second[:1]) and np.array_equal(first, second)


def _split_identities(onnx_graph: OnnxGraph) -> None:
    """Give merged tensors their own initializers again.

    The TorchScript exporter keeps one of several equal tensors, and an Identity node for each other name.
    """
    outputs = set(onnx_graph.outputs)
    from_pytorch = onnx_graph.producer == "pytorch"
    split = []
    for node in onnx_graph.nodes:
        source = onnx_graph.arrays.get(node.inputs[0]) if node.op_type == "Identity" else None
        name = node.outputs[0] if node.outputs else ""
        deduplicated = PARAMETER_NAME.fullmatch(name) or (from_pytorch and re.fullmatch(r"Identity_\d+", node.name))
        if source is not None and is_float(source.dtype) and name not in outputs and deduplicated:
            onnx_graph.add_initializer(name, source)
            split.append(name)

    if split:
        remove_producers(onnx_graph, split)
        onnx_graph.repairs.append(f"Split {len(split)} tensors that the exporter merged as equal: {', '.join(split)}")


def _tie(onnx_graph: OnnxGraph, ties: dict[str, tuple[str, bool]]) -> None:
    """Compute each copy from its original, through a Transpose if the flag says so."""
    nodes = []
    for copy, (original, transposed) in ties.items():
        nodes.append(NewNode("Transpose" if transposed else "Identity", [original], copy))
        role = onnx_graph.roles[original]
        aliases = dict.fromkeys((*role.aliases, copy, *onnx_graph.roles[copy].aliases))
        onnx_graph.roles[original] = replace(role, aliases=tuple(alias for alias in aliases if alias != original))
        onnx_graph.repairs.append(
            f"Tied {copy} to {original}: it is {'the transpose' if transposed else 'a copy'} of it"
        )
    if ties:
        onnx_graph.remove_initializers(set(ties))
        prepend_nodes(onnx_graph, nodes)


def _tie_folded_copies(onnx_graph: OnnxGraph) -> None:
    """Tie the copies of a small weight, which the dynamo exporter folds once for each use."""
    ties, arrays = {}, onnx_graph.arrays
    originals: dict[tuple[str, ...], list[str]] = {}
    for name, sources in folded_sources(onnx_graph, onnx_graph.initializer_metadata).items():
        if not onnx_graph.roles[name].trains or not arrays[name].ndim:
            continue
        earlier = originals.setdefault(tuple(sources), [s for s in sources if s in arrays and len(sources) == 1])
        forms = ((other, flag) for other in earlier for flag in (False, True))
        match = next(((o, f) for o, f in forms if _are_equal(arrays[name], arrays[o].T if f else arrays[o])), None)
        if match:
            ties[name] = match
            continue
        if earlier:
            onnx_graph.load_warnings.append(
                f"{name} and {earlier[0]} were both folded from {', '.join(sources)} in ways that cannot be undone, "
                "so they train apart. Export with optimize=False."
            )
        earlier.append(name)
    _tie(onnx_graph, ties)


def _tie_embeddings(onnx_graph: OnnxGraph) -> None:
    """Tie an output head to the embedding table, where the TorchScript exporter stored it as a transposed copy."""
    uses = readers(onnx_graph)

    def matrices(op_type: str, positions: tuple[int, ...]) -> list[str]:
        return [
            name
            for name in onnx_graph.parameter_names
            if onnx_graph.arrays[name].ndim == 2
            if any(node.op_type == op_type and position in positions for node, position in uses.get(name, ()))
        ]

    tables = [name for name in matrices("Gather", (0,)) if not _is_filled(onnx_graph.arrays[name])]
    ties = {}
    for head in matrices("MatMul", (0, 1)):
        twins = [table for table in tables if _are_equal(onnx_graph.arrays[table], onnx_graph.arrays[head].T)]
        if twins and head not in tables:
            ties[head] = (twins[0], True)
    _tie(onnx_graph, ties)


def _split_filled(onnx_graph: OnnxGraph) -> None:
    """Give each module its own copy of a parameter that is filled with a single value.

    The dynamo exporter merges equal tensors without trace, and such a one is surely not shared.
    """
    metadata, uses = onnx_graph.initializer_metadata, readers(onnx_graph)
    taken = set(onnx_graph.tensor_names)
    for name in onnx_graph.parameter_names:
        if metadata.get(name, {}).get(KIND) != "PARAMETER":
            continue
        by_module: dict[str, list[tuple[FileNode, int]]] = {}
        for number, (node, position) in enumerate(uses.get(name, ())):
            if node.op_type not in ("Shape", "Size", "CastLike"):
                by_module.setdefault(module_name(node, position) or f"{name}_{number}", []).append((node, position))
        if len(by_module) < 2:
            continue
        if not _is_filled(onnx_graph.arrays[name]):
            if onnx_graph.arrays[name].ndim == 1:  # a shared matrix is usually a tied embedding
                onnx_graph.load_warnings.append(
                    f"{name} serves {len(by_module)} modules and trains as one tensor. If they only happened to be "
                    "equal, export with optimize=False."
                )
            continue
        del by_module[name if name in by_module else next(iter(by_module))]
        for module, places in by_module.items():
            own = fresh_name(module, taken)
            role = replace(onnx_graph.roles[name], reason=f"split from {name}", aliases=())
            onnx_graph.add_initializer(own, onnx_graph.arrays[name], role)
            for node, position in places:
                node.set_input(position, own)
        onnx_graph.repairs.append(f"Split {name}, which the exporter made serve {len(by_module) + 1} modules")
