"""The forms in which files hold a layer's experts. In a model they are two matrices, as `GroupedLinear` has them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from benday.base.errors import ModelError
from benday.base.joined import joined_rows
from benday.ir.types import Array, Shape

#: For each of the model's two layers, the linear layers that a single expert has in its place.
PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
OF_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")
OF_ALL_EXPERTS = re.compile(r".+\.experts\.(gate_up_proj|down_proj)")


class StoredRows(NamedTuple):
    """A tensor of a file, and the rows of a model's weight that it holds."""

    name: str
    shape: Shape
    rows: slice


@dataclass(frozen=True)
class ExpertFiles:
    """How an architecture's files hold experts. Both forms are read, and its own is written."""

    #: Whether each expert has three tensors of its own. Otherwise a layer has two, with a leading axis of experts.
    are_apart: bool = False
    #: From the ends of names as transformers has them in memory, to those that its files have.
    file_names: Mapping[str, str] = field(default_factory=dict)

    def read(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Return a file's tensors as the model names and shapes them."""
        arrays: dict[str, Array] = {}
        apart: dict[str, dict[tuple[int, int], Array]] = {}  # by the expert, and by the place in its rows
        for file_name, tensor in tensors.items():
            name = _with_other_end(file_name, {in_file: own for own, in_file in self.file_names.items()})
            if found := OF_ONE_EXPERT.fullmatch(name):
                layer = next(layer for layer, parts in PARTS.items() if found[3] in parts)
                apart.setdefault(f"{found[1]}.{layer}", {})[int(found[2]), PARTS[layer].index(found[3])] = tensor
            elif OF_ALL_EXPERTS.fullmatch(name) and tensor.ndim == 3:
                arrays[f"{name}.weight"] = tensor.reshape(len(tensor) * tensor.shape[1], tensor.shape[2])
            else:
                arrays[name] = tensor
        return arrays | {f"{module}.weight": _joined(module, parts) for module, parts in apart.items()}

    def stored(self, name: str, shape: Shape, experts: int | None) -> Iterator[StoredRows]:
        """Yield the file's tensors for one of the model's weights. `experts` is how many have their matrices in it."""
        module = name.removesuffix(".weight")
        owner, _, layer = module.rpartition(".")
        if not experts:
            yield StoredRows(_with_other_end(name, self.file_names), shape, slice(None))
        elif not self.are_apart:
            stacked = experts, shape[0] // experts, shape[1]
            yield StoredRows(_with_other_end(module, self.file_names), stacked, slice(None))
        else:
            names = [f"{owner}.{expert}.{part}.weight" for expert in range(experts) for part in PARTS[layer]]
            rows = shape[0] // len(names)
            for number, own in enumerate(names):
                yield StoredRows(own, (rows, shape[1]), slice(number * rows, (number + 1) * rows))


def _with_other_end(name: str, ends: Mapping[str, str]) -> str:
    return next((name.removesuffix(old) + new for old, new in ends.items() if name.endswith(f".{old}")), name)


def _joined(module: str, parts: Mapping[tuple[int, int], Array]) -> Array:
    per_expert = len(PARTS[module.rpartition(".")[2]])
    places = [divmod(number, per_expert) for number in range(len(parts))]
    forms = {(part.shape, part.dtype) for part in parts.values()}
    if sorted(parts) != places or len(forms) > 1 or parts[0, 0].ndim != 2:
        raise ModelError(
            f"The experts of {module.rpartition('.')[0]!r} are incomplete, or differ in shape or type. Download the "
            "model again."
        )
    return joined_rows([parts[place] for place in places])
