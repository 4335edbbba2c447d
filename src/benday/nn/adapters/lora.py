"""A linear layer with a low-rank adapter."""

from dataclasses import dataclass

from benday.ir.types import Array
from benday.nn import functional as F
from benday.nn.adapters.quantized import QuantizedLinear
from benday.nn.layers.experts import RowGroups
from benday.nn.module import Module, Wrapper
from benday.nn.operations.elementwise import Elementwise
from benday.nn.parameter import Parameter
from benday.nn.tensor import Tensor, apply

#: DoRA divides by no less, so that an output whose weights are all zero stays zero.
SMALLEST_NORM = 1e-12
MAGNITUDES = "lora_magnitude_vector"


@dataclass(frozen=True)
class AddAdapter(Elementwise):
    """The sum of a layer's output and an adapter's. An ONNX file records these sums, so that it can merge them."""

    suffix: str


class LoraLinear(Wrapper):
    """Adds `scale * x @ lora_A @ lora_B` to a layer.

    `lora_A` is [in_features, rank], and `lora_B` is [rank, out_features]. A second adapter on one layer has a number
    after the names of its parameters.
    """

    def __init__(self, base_layer: Module, down: Array, up: Array, scale: float, dropout: float = 0) -> None:
        super().__init__(base_layer)
        self.scale, self.dropout = scale, dropout
        earlier = sum(isinstance(module, LoraLinear) for module in base_layer.modules())
        self.suffix = f"_{earlier}" if earlier else ""
        self.register_parameter(f"lora_A{self.suffix}", Parameter(down.astype("float32")))
        self.register_parameter(f"lora_B{self.suffix}", Parameter(up.astype("float32")))

    @property
    def factors(self) -> tuple[Parameter, Parameter]:
        return getattr(self, f"lora_A{self.suffix}"), getattr(self, f"lora_B{self.suffix}")

    def forward(self, input: Tensor) -> Tensor:
        output, (down, up) = self.base_layer(input), self.factors
        change = (F.dropout(input, self.dropout, self.training) @ down * self.scale) @ up
        return apply(AddAdapter("Add", self.suffix), output, change)


class GroupedLoraLinear(LoraLinear):
    """An adapter for each expert of a `GroupedLinear`. Both factors have a leading axis of experts."""

    def forward(self, input: Tensor, groups: RowGroups) -> Tensor:  # type: ignore[override]
        output, (down, up) = self.base_layer(input, groups), self.factors
        narrow = groups.matmul(F.dropout(input, self.dropout, self.training), down.flatten(0, 1))
        return apply(AddAdapter("Add", self.suffix), output, groups.matmul(narrow * self.scale, up.flatten(0, 1)))


class DoraLinear(LoraLinear):
    """DoRA, as in PEFT: the adapted weight gives each output's direction, and `lora_magnitude_vector` its length.

    Magnitudes that are all zero leave the lengths as they are. That is how a loss switches the adapter off.
    """

    def __init__(
        self, base_layer: Module, down: Array, up: Array, magnitudes: Array, scale: float, dropout: float = 0
    ) -> None:
        super().__init__(base_layer, down, up, scale, dropout)
        self.lora_magnitude_vector = Parameter(magnitudes.astype("float32"))
        #: For generation, the magnitudes are divided by the norms beforehand, and not again for each token.
        self.holds_gains = False

    def forward(self, input: Tensor) -> Tensor:
        output, (down, up) = self.base_layer(input), self.factors
        dropped = F.dropout(input, self.dropout, self.training)
        change, bias = (dropped @ down * self.scale) @ up, 0 if self.bias is None else self.bias
        if not (self.training and self.dropout):
            return (output - bias + change) * self._gains() + bias
        of_dropped = self.base_layer(dropped) - bias
        return (of_dropped + change) * self._gains() + (output - of_dropped)

    def _gains(self) -> Tensor:
        """Return what each output is multiplied by. As in the paper, the norms pass no gradient."""
        layer, magnitudes = self.base_layer, self.lora_magnitude_vector
        if self.holds_gains:
            return magnitudes
        down, up = (factor.detach() for factor in self.factors)
        if isinstance(layer, QuantizedLinear):
            adapted = layer.decoded_weight() + (up.T * self.scale) @ down.T
        elif self.fan_in_fan_out:
            adapted = (self.weight + (down * self.scale) @ up).T
        else:
            adapted = self.weight + (up.T * self.scale) @ down.T
        norms = (adapted * adapted).sum(1).sqrt().detach()
        return F.where(magnitudes.detach().abs().amax() > 0, magnitudes / norms.maximum(SMALLEST_NORM), 1)
