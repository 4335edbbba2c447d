"""`benday inspect`"""

import math
from collections.abc import Iterator
from typing import Any

from benday.cli import options, terminal
from benday.cli.groups import Plugins
from benday.importer.support import integer_arithmetic, unsupported_ops
from benday.ir.network import Signature
from benday.ir.types import is_float
from benday.models.loading import load
from benday.models.model import Model
from benday.models.selection import select


def inspect(
    *,
    model_path: options.ModelArgument,
    trainable: options.Trainable = None,
    frozen: options.Frozen = None,
    _plugins: Plugins,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, what will train and why, what was repaired, and any unsupported ops."""
    facts = _facts(load(model_path, repair=repair), trainable, frozen or [])
    if as_json:
        terminal.print_json(facts)
    else:
        terminal.print_text("\n".join(_lines(facts)))


def _facts(model: Model, trainable: list[str] | None, frozen: list[str]) -> dict[str, Any]:
    chosen = set(select(model, trainable, "--trainable") if trainable else model.parameter_names)
    excluded = set(select(model, frozen, "--frozen"))
    initializers, encodings = {}, model.encodings
    for name, role in model.roles.items():
        if is_float(model.arrays[name].dtype) or name in encodings:
            shape = model.matrix(name).shape if name in encodings else model.arrays[name].shape
            trains = name in chosen and name not in excluded
            override = "--frozen names it" if name in excluded else f"--trainable {'names' if trains else 'omits'} it"
            initializers[name] = {
                "shape": list(shape),
                "values": math.prod(shape),
                "trains": trains,
                "reason": role.reason if trains == role.trains else override,
                "aliases": list(role.aliases),
            }

    def described(signatures: dict[str, Signature]) -> dict[str, Any]:
        return {
            name: {"dtype": signature.dtype and signature.dtype.name, "shape": signature.shape}
            for name, signature in signatures.items()
        }

    graph = model.without_arrays(encodings).to_onnx()  # so that no blocks are decoded
    unsupported = unsupported_ops(graph)
    return {
        "opset": graph.opset,
        "nodes": len(graph.nodes),
        "inputs": described(model.inputs),
        "outputs": described(model.outputs),
        "initializers": initializers,
        "repairs": model.repairs,
        "cautions": [*model.load_warnings, *model.lost_gradients, *filter(None, [integer_arithmetic(graph)])],
        "unsupported": {op_type: nodes for op_type, (_, nodes) in unsupported.items()},
        "reasons": {op_type: reason for op_type, (reason, _) in unsupported.items()},
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield f"Opset {facts['opset']}, {facts['nodes']:,} nodes"
    for title in ("inputs", "outputs"):
        yield f"\n{title.capitalize()}"
        for name, signature in facts[title].items():
            yield f"  {name}  {signature['dtype']}{'[...]' if signature['shape'] is None else list(signature['shape'])}"
    for title, trains in (("Will train", True), ("Will not train", False)):
        chosen = {name: tensor for name, tensor in facts["initializers"].items() if tensor["trains"] == trains}
        yield f"\n{title}: {len(chosen)} float tensors, {sum(tensor['values'] for tensor in chosen.values()):,} values"
        for name, tensor in chosen.items():
            also = f" ({', '.join(tensor['aliases'])})" if tensor["aliases"] else ""
            yield f"  {name}{also}  {tensor['shape']}  {tensor['reason']}"
    for title in ("repairs", "cautions"):
        if facts[title]:
            yield f"\n{title.capitalize()}"
            yield from (f"  {line}" for line in facts[title])
    yield "\nUnsupported ops" if facts["unsupported"] else "\nEvery op is supported."
    for op_type, nodes in facts["unsupported"].items():
        more = f" and {len(nodes) - 5} more" if len(nodes) > 5 else ""
        yield f"  {op_type}: {', '.join(nodes[:5])}{more} ({facts['reasons'][op_type]})"
