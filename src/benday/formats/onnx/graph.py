"""An ONNX model as Benday holds it: a skeleton without weights, the arrays, and what is known about each."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import helper

from benday.base.mapped import detached
from benday.formats.onnx.nodes import FileNode
from benday.formats.onnx.protos import (
    all_graphs,
    all_nodes,
    metadata_of,
    needed_nodes,
    opsets_of,
    replace_all,
    set_metadata,
    signature_of,
    tensor_names,
)
from benday.ir.arrays import read_only
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, Array, Type


@dataclass(frozen=True)
class Role:
    """Whether an initializer trains by default, why, and what the original framework called it."""

    trains: bool
    reason: str
    aliases: tuple[str, ...] = ()
    #: It looks like a weight, but is taken for a constant. As in PyTorch, it can be set, and is saved with the weights.
    is_buffer: bool = False


class Origin(NamedTuple):
    """What Benday made a model from, when it gave that a head or adapters for a job."""

    digest: str  # of the user's graph and the head's settings
    result: str  # the digest of the graph that came of it, which shows whether it has been edited since


@dataclass
class OnnxGraph:
    """An ONNX model in memory, with its initializers' arrays kept apart from the protobuf message."""

    skeleton: onnx.ModelProto  # its nodes are sorted, and its initializers have a name and a type but no data
    arrays: dict[str, Array]  # read-only; a trainer's copy leaves out the weights, which live in its store
    path: Path | None = None  # of the file that it was loaded from
    roles: dict[str, Role] = field(default_factory=dict)
    repairs: list[str] = field(default_factory=list)
    load_warnings: list[str] = field(default_factory=list)  # damage that cannot be repaired
    lost_gradients: tuple[str, ...] = ()  # what to tell whoever trains it
    #: The initializers that are float32 to the model and in any file of it, though their arrays have 16 bits.
    low_precision_names: frozenset[str] = frozenset()
    lifted: frozenset[str] = frozenset()  # the initializers that were Constant nodes in the file
    origin: Origin | None = None

    @property
    def graph(self) -> onnx.GraphProto:
        return self.skeleton.graph

    @property
    def inputs(self) -> dict[str, Signature]:
        """The model's inputs. Old files list their initializers as inputs too, and those are left out."""
        return {info.name: signature_of(info) for info in self.graph.input if info.name not in self.roles}

    @property
    def outputs(self) -> dict[str, Signature]:
        return {info.name: signature_of(info) for info in self.graph.output}

    @property
    def parameter_names(self) -> list[str]:
        return [name for name, role in self.roles.items() if role.trains]

    @property
    def statistics_names(self) -> list[str]:
        """The initializers that are running statistics of batch normalization."""
        nodes = (node for node in all_nodes(self.graph.node) if node.op_type == "BatchNormalization")
        return list(dict.fromkeys(name for node in nodes for name in node.input[3:5] if name in self.roles))

    @property
    def filter_names(self) -> set[str]:
        """The names of the convolutions' filters."""
        nodes = all_nodes(self.graph.node)
        return {name for node in nodes if node.op_type in ("Conv", "ConvTranspose") for name in node.input[1:2]}

    @property
    def declared_inputs(self) -> dict[str, Signature]:
        """All inputs that the file lists, including any initializers, which a caller may override."""
        return {info.name: signature_of(info) for info in self.graph.input}

    @property
    def declared_tensors(self) -> dict[str, Signature]:
        """What the file says of the tensors between its inputs and outputs, if anything."""
        return {info.name: signature_of(info) for info in self.graph.value_info}

    @property
    def opset(self) -> int | None:
        return opsets_of(self.skeleton).get("")

    @property
    def producer(self) -> str:
        return self.skeleton.producer_name

    @property
    def metadata(self) -> dict[str, str]:
        return metadata_of(self.skeleton)

    def set_metadata(self, key: str, value: str) -> None:
        set_metadata(self.skeleton, key, value)

    @property
    def nodes(self) -> list[FileNode]:
        """The nodes of the main graph, in topological order."""
        return list(map(FileNode, self.graph.node))

    @property
    def all_nodes(self) -> list[FileNode]:
        """All nodes, including those inside loops and branches."""
        return list(map(FileNode, all_nodes(self.graph.node)))

    @property
    def producers(self) -> dict[str, FileNode]:
        """The node that makes each tensor of the main graph."""
        return {name: node for node in self.nodes for name in node.outputs}

    @property
    def all_producers(self) -> dict[str, FileNode]:
        return {name: node for node in self.all_nodes for name in node.outputs}

    @property
    def tensor_names(self) -> list[str]:
        """The names of the main graph's tensors."""
        return tensor_names(self.graph)

    @property
    def all_tensor_names(self) -> set[str]:
        return {name for graph in all_graphs(self.graph) for name in tensor_names(graph)}

    @property
    def all_output_names(self) -> set[str]:
        return {info.name for graph in all_graphs(self.graph) for info in graph.output}

    @property
    def initializer_metadata(self) -> dict[str, dict[str, str]]:
        infos = {info.name: info for info in self.graph.value_info}
        return {
            tensor.name: metadata_of(tensor) | (metadata_of(infos[tensor.name]) if tensor.name in infos else {})
            for tensor in self.graph.initializer
        }

    @property
    def wiring_digest(self) -> str:
        """A digest of each node's type and tensor names. Files store it, so it must never change."""
        wiring = [(node.op_type, list(node.input), list(node.output)) for node in all_nodes(self.graph.node)]
        return hashlib.sha256(ascii(wiring).encode()).hexdigest()

    @property
    def attributes_digest(self) -> str:
        """A digest of the attributes of the main graph's nodes. Files store it, so it must never change."""
        summary = hashlib.sha256()
        for attribute in (attribute for node in self.graph.node for attribute in node.attribute):
            summary.update(attribute.SerializeToString(deterministic=True))
        return summary.hexdigest()

    def sources_of(self, names: Iterable[str]) -> set[str]:
        """Return `names`, and the names of all tensors that they are computed from."""
        return needed_nodes(self.graph.node, names)[1]

    def type_of(self, name: str) -> Type:
        return Type(self.arrays[name].shape, FLOAT32 if name in self.low_precision_names else self.arrays[name].dtype)

    def copy(self) -> OnnxGraph:
        """Return a copy that can be edited. The arrays are shared."""
        skeleton = onnx.ModelProto()
        skeleton.CopyFrom(self.skeleton)
        return replace(self, skeleton=skeleton, arrays=dict(self.arrays), roles=dict(self.roles))

    def without_arrays(self, names: Collection[str]) -> OnnxGraph:
        """Return a copy that does not keep those arrays alive, and whose others do not lie in the model's own file."""
        arrays = {name: detached(array) for name, array in self.arrays.items() if name not in names}
        return replace(self.copy(), arrays=arrays)

    def add_initializer(self, name: str, array: Array, role: Role | None = None) -> None:
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.initializer.add(name=name, dims=array.shape, data_type=code)
        self.skeleton.ir_version = max(self.skeleton.ir_version, 4)  # before that, it had to be an input too
        self.arrays[name] = read_only(array)
        if role:
            self.roles[name] = role

    def prune(self) -> None:
        """Remove the nodes and initializers that no output needs."""
        for graph in reversed(all_graphs(self.graph)):
            nodes, read = needed_nodes(graph.node, [info.name for info in graph.output])
            replace_all(graph.node, nodes)
            replace_all(graph.value_info, (info for info in graph.value_info if info.name in read))
        self.remove_initializers(set(self.roles) - read)

    def file_beside(self, name: str) -> Path | None:
        """Find a file such as tokenizer.json: beside the model, or above it as in the hub's layout."""
        above = list(self.path.parents) if self.path else []
        in_cache = (n for n, path in enumerate(above) if path.match("models--*/snapshots/*"))
        folders = above[: 1 + next(in_cache, bool(above) and above[0].name == "onnx")]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    def remove_initializers(self, names: set[str]) -> None:
        replace_all(self.graph.initializer, (tensor for tensor in self.graph.initializer if tensor.name not in names))
        replace_all(self.graph.input, (info for info in self.graph.input if info.name not in names))
        self.low_precision_names -= names
        for name in names:
            self.arrays.pop(name, None)
            self.roles.pop(name, None)
