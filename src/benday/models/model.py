"""What every kind of model offers: to users, and to the runtime and the tasks."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.mapped import files_behind
from benday.formats.file_names import require_fitting_name
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.writing import write_graph
from benday.formats.pretrained import HeadKind, Pretrained
from benday.ir.arrays import read_only
from benday.ir.encodings import EncodedMatrix, Encoding
from benday.ir.network import Network, Signature
from benday.ir.types import FLOAT32, Array, Type
from benday.models.adapters import ArrayOf, Factors, LinearLayer, LoraSettings, Quantized, Targets, TokenRows
from benday.models.onnx.labels import Classifier
from benday.models.onnx.roles import write_roles

POSITION_TABLE = re.compile(r"(position_embeddings?|embed_positions|wpe|pos_emb\w*|positions?)(\.weight)?$")


class Model(ABC):
    """A computation and its weights, from `load`, `trace` or `Builder.build`. Training never changes it.

    It is either an ONNX graph or a tree of modules. Only the members in the manual's Python API are public.
    """

    # For users

    @property
    @abstractmethod
    def inputs(self) -> dict[str, Signature]:
        """Name to `(dtype, shape)`. Free axes are strings."""

    @property
    @abstractmethod
    def outputs(self) -> dict[str, Signature]:
        """Name to `(dtype, shape)`. Free axes are strings."""

    @property
    def parameters(self) -> dict[str, Array]:
        """Name to read-only array, for the weights that train by default."""
        return {name: read_only(self.arrays[name]) for name in self.parameter_names}

    @abstractmethod
    def prefer_inplace(self, tensor: str, priorities: Mapping[str, float]) -> None:
        """Set priorities for the in-place variants of the op that produces `tensor`. Zero or less forbids one."""

    def save(self, path: PathLike) -> None:
        """Write plain ONNX, atomically. Which weights train is kept in its metadata."""
        require_fitting_name(path, "onnx", ".onnx")
        onnx_graph = self.to_onnx()
        write_roles(onnx_graph)

        def array_of(name: str) -> Array:
            return self.arrays[name].astype(self.type_of(name).dtype, copy=False)

        write_graph(onnx_graph, path, array_of, files_behind(self.arrays.values()))

    def __repr__(self) -> str:
        count = sum(array.size for array in self.parameters.values())
        return f"<benday.Model {list(self.inputs)} -> {list(self.outputs)}, {count:,} parameter values>"

    # Weights

    @property
    @abstractmethod
    def arrays(self) -> dict[str, Array]:
        """Its weights and constants, read-only. A trainer's copy leaves out those that live in its store."""

    @property
    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """For each array, whether it trains by default, and why."""

    @property
    @abstractmethod
    def low_precision_names(self) -> frozenset[str]:
        """The weights that are float32 to the model and in any file of it, though their arrays have 16 bits."""

    @property
    def parameter_names(self) -> list[str]:
        return [name for name, role in self.roles.items() if role.trains]

    @property
    @abstractmethod
    def frozen_weight_names(self) -> list[str]:
        """The arrays that never train but are no constants to fold, such as LoRA's base and quantized weights."""

    @property
    @abstractmethod
    def statistics_names(self) -> list[str]:
        """The running statistics of batch normalization."""

    @property
    @abstractmethod
    def filter_names(self) -> set[str]:
        """The weights that convolutions slide."""

    @property
    def encodings(self) -> dict[str, Encoding]:
        """The encoding of each weight whose array holds GGUF's quantized blocks, as bytes. These never train."""
        return {}

    def matrix(self, name: str, array_of: ArrayOf | None = None) -> Array | EncodedMatrix:
        """Return a weight in a form whose rows can be read as floats, however it is stored."""
        array = array_of(name) if array_of else self.arrays[name]
        return EncodedMatrix(array, self.encodings[name]) if name in self.encodings else array

    def type_of(self, name: str) -> Type:
        array = self.arrays[name]
        return Type(array.shape, FLOAT32 if name in self.low_precision_names else array.dtype)

    @abstractmethod
    def with_arrays(self, arrays: Mapping[str, Array]) -> Self:
        """Return a copy that has those arrays in the place of all its own."""

    def without_arrays(self, names: Collection[str]) -> Self:
        """Return a copy that does not keep those arrays alive."""
        return self.with_arrays({name: array for name, array in self.arrays.items() if name not in names})

    def copy(self) -> Self:
        """Return a copy whose metadata and priorities can be changed. The arrays are shared."""
        return self.with_arrays(self.arrays)

    # The computation

    @property
    def declared_inputs(self) -> dict[str, Signature]:
        """The inputs, and any arrays that a caller may override as if they were inputs."""
        return self.inputs

    @property
    @abstractmethod
    def tensor_names(self) -> list[str]:
        """All that `outputs=`, `wrt=` and a loss may name."""

    @abstractmethod
    def sources_of(self, names: Iterable[str]) -> set[str]:
        """Return those tensors, and all that they are computed from."""

    @abstractmethod
    def in_order_of_use(self, names: Collection[str]) -> list[str]:
        """Return those weights in the order in which the forward pass reads them."""

    @abstractmethod
    def network(self, weights: Collection[str]) -> Network:
        """Return the model as the compiler takes it. The arrays other than `weights` are its constants."""

    def check_supported(self, wanted: Iterable[str], trains: bool) -> None:  # noqa: B027 (most have nothing to check)
        """Refuse ops that the compiler lacks, if the `wanted` tensors need any."""

    def check_exportable(self) -> None:  # noqa: B027
        """Refuse, before it trains, a model that could never be written."""

    def text_tensors(self) -> dict[str, Array]:
        """Return the tensors that hold strings, each with the table of those. Kernels give their numbers."""
        return {}

    def computes_in_float16(self, tensors: Collection[str]) -> bool:
        return False

    @property
    def can_pack(self) -> bool:
        """Whether it can compute on a batch's rows end to end, with no padding between them."""
        return False

    def can_share_prefixes(self, is_training: bool) -> bool:
        """Return whether its packed rows may have only once the tokens that they begin with in common."""
        return False

    @property
    def auxiliary_losses(self) -> dict[str, float]:
        """The scalar tensors that a training step adds to any loss, each with its weight."""
        return {}

    @property
    @abstractmethod
    def has_attention(self) -> bool: ...

    @abstractmethod
    def batch_norms(self) -> list[bool]:
        """Return, for each batch normalization, whether it uses the batch's statistics in training."""

    @abstractmethod
    def closing_bias(self, output: str, width: int) -> str | None:
        """Return the parameter that is added to `output` last, if it has `width` values and does nothing else."""

    @abstractmethod
    def hidden_layers(self) -> list[LinearLayer]:
        """Return the linear layers that come before the last ones, and whose weight has no other use."""

    @abstractmethod
    def output_head(self, logits: str) -> LinearLayer | None:
        """Return the last linear layer behind `logits`, unless it has an adapter."""

    @abstractmethod
    def embedding_table(self, ids: str) -> str | None:
        """Return the weight in which the input `ids` is looked up."""

    def own_classifier(self) -> Classifier | None:
        """Return its classes and their scores, if an output is the label of each row's best score."""
        return None

    @abstractmethod
    def scores_behind(self, label: str) -> str | None:
        """Return the tensor among whose values the output `label` chooses, as an argmax does."""

    # Adapters and quantization

    @abstractmethod
    def with_adapters(self, settings: LoraSettings, spared: Collection[str] = ()) -> Self:
        """Return a model whose parameters are new LoRA adapters, `spared`, and any trainable token rows."""

    @abstractmethod
    def adapters(self, array_of: ArrayOf) -> list[Factors]:
        """Return one adapter for each layer that has any."""

    @property
    @abstractmethod
    def adapter_scales(self) -> dict[str, float]:
        """The scale of each adapter, by the name of its `lora_A`."""

    @property
    def magnitude_names(self) -> list[str]:
        """The parameters that DoRA has beside LoRA's."""
        return []

    @property
    @abstractmethod
    def adapted_names(self) -> list[str]:
        """The float weights that adapters are merged into."""

    @abstractmethod
    def merged_weights(self, array_of: ArrayOf) -> ArrayOf:
        """Return a function that gives the weights with adapters and token rows merged in."""

    @abstractmethod
    def quantized(self, bits: int, block: int, spared: Collection[str] = (), is_blank: bool = False) -> Self:
        """Return a model whose matrices are frozen, but for `spared`. One that `is_blank` is only good for a plan."""

    @abstractmethod
    def quantized_weights(self, array_of: ArrayOf) -> dict[str, Quantized]:
        """Return what `quantized` has made, by the names that the weights had."""

    @abstractmethod
    def with_token_rows(self, tables: Iterable[TokenRows]) -> Self:
        """Return a model in which those rows of tokens train, in the place of any that did."""

    @abstractmethod
    def token_rows(self, array_of: ArrayOf) -> list[TokenRows]: ...

    @property
    @abstractmethod
    def trainable_tokens(self) -> dict[str, list[int]]:
        """The tokens whose rows train, by the name of the parameter that holds them."""

    # Where it came from

    @property
    def pretrained(self) -> Pretrained | None:
        """Its config and tokenizer files, if it was built from a pretrained model and is still that class."""
        return None

    @property
    def head_kind(self) -> HeadKind | None:
        """Which of its architecture's heads it has, if it has an architecture that can give it another."""
        return self.pretrained.kind if self.pretrained else None

    @property
    def max_positions(self) -> int | None:
        """The most tokens that it has positions for, if its config or its table of positions says."""
        if self.pretrained:
            return self.pretrained.max_positions
        limits = []
        for name, role in self.roles.items():
            shape = self.arrays[name].shape
            if len(shape) == 2 and any(map(POSITION_TABLE.search, (name, *role.aliases))):
                rows = max(shape) if 1 in shape else shape[0]
                limits.append(rows - 2 if rows % 32 == 2 and rows > 2 else rows)  # RoBERTa and BART keep two in reserve
        return min(filter(None, limits), default=None)

    @property
    def inference_warnings(self) -> list[str]:
        """Those of the `load_warnings` that matter even if it is only run."""
        return []

    @property
    @abstractmethod
    def load_warnings(self) -> list[str]:
        """What loading has found that the user should know."""

    @property
    def repairs(self) -> list[str]:
        """What loading has put right."""
        return []

    @property
    def lost_gradients(self) -> tuple[str, ...]:
        """What to tell whoever trains it."""
        return ()

    def file_beside(self, name: str) -> Path | None:
        """Return a file such as tokenizer.json that lies beside the model's own."""
        return None

    @property
    @abstractmethod
    def metadata(self) -> Mapping[str, str]:
        """The entries that an ONNX file of it would have, such as its task."""

    @abstractmethod
    def set_metadata(self, key: str, value: str) -> None: ...

    @abstractmethod
    def to_onnx(self, must_train: bool = False) -> OnnxGraph:
        """Return a new ONNX graph of it, which shares its arrays. With `must_train`, that also trains as it does."""


def require_model(model: Model) -> Model:
    if not isinstance(model, Model):
        remedy = "Give it to benday.trace first." if hasattr(model, "forward") else "Load it with benday.load first."
        raise InputError(f"Expected a benday.Model, not {type(model).__name__}. {remedy}")
    return model


def lora(
    model: Model,
    *,
    rank: int = 8,
    alpha: float = 16,
    dropout: float = 0,
    dora: bool = False,
    targets: Targets = None,
    seed: int = 0,
) -> Model:
    """Return a model whose only parameters are LoRA adapters. `Trainer.export` merges them, and `save` keeps them.

    Args:
        model: The base, which may be quantized.
        rank: The rank of each adapter.
        alpha: An adapter's output is scaled by `alpha / rank`.
        dropout: The dropout on each adapter's input in training, as in PEFT.
        dora: Whether to train the length of each output's weights apart from their direction, as DoRA does.
        targets: The names or globs of the modules to adapt. The default is all linear layers but the output head.
        seed: Decides the adapters' initial weights.
    """
    return require_model(model).with_adapters(LoraSettings(rank, alpha, targets, dropout, dora, seed))


def quantize(model: Model, *, bits: int = 4, block: int = 32) -> Model:
    """Return a model whose matrices are frozen, and whose linear layers are quantized. With `lora`, that is QLoRA.

    Args:
        model: The model.
        bits: 4 or 8.
        block: How many weights share a scale and a zero point. It is a power of two from 16 to 256.
    """
    return require_model(model).quantized(bits, block)
