"""A graph as text, for people who work on the compiler."""

import textwrap

from benday.ir.graph import Graph, Tensor


def format_graph(graph: Graph) -> str:
    """Return the graph with a line for each op. The bodies of loops and branches are indented."""
    labels: dict[Tensor, str] = {}

    def label(tensor: Tensor) -> str:
        if tensor.value is not None:
            return str(tensor.value.tolist()) if tensor.size <= 4 else f"constant<{tensor.type}>"
        names = [name for name in tensor.names if not name.startswith("\0")]  # which marks the compiler's own
        return labels.setdefault(tensor, f"%{names[0] if names else len(labels)}")

    def declare(tensors: list[Tensor]) -> str:
        return ", ".join(f"{label(tensor)}: {tensor.type}" for tensor in tensors)

    lines = [f"graph({declare(graph.inputs)})"]
    for op in graph.ordered():
        arguments = [label(tensor) for tensor in op.inputs]
        arguments += [f"{key}={value}" for key, value in op.attributes.items() if not isinstance(value, Graph)]
        note = "" if op.scope.phase == "forward" else f"  # {op.scope.phase}"
        lines.append(f"  {declare(op.outputs)} = {op.type}({', '.join(arguments)}){note}")
        lines += [textwrap.indent(format_graph(region), "    ") for region in op.regions]
    lines.append(f"  return {', '.join(label(tensor) for tensor in graph.outputs)}")
    return "\n".join(lines)
