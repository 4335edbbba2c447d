"""A linear layer whose weight is frozen, and stored in blocks of 4 or 8 bits."""

from benday.nn.adapters.blocks import Blocks
from benday.nn.layers.experts import GroupedLinear, RowGroups
from benday.nn.layers.linear import Linear
from benday.nn.module import Module
from benday.nn.operations import products
from benday.nn.parameter import Buffer
from benday.nn.tensor import Tensor, apply

#: What the name of a weight gets for its codes, by whether it was [in_features, out_features].
CODES = {False: ".codes", True: ".transposed_codes"}


class QuantizedLinear(Module):
    """A linear layer whose weight is frozen, in blocks of 4 or 8 bits."""

    def __init__(self, layer: Linear, blocks: Blocks) -> None:
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.fan_in_fan_out, self.bias = layer.fan_in_fan_out, layer.bias
        self.bits, self.block = blocks.bits, blocks.block
        self.table_names = (f"weight{CODES[self.fan_in_fan_out]}", "weight.scales", "weight.zeros")
        for name, table in zip(self.table_names, (blocks.codes, blocks.scales, blocks.zeros), strict=True):
            self.register_buffer(name, Buffer.empty(*table.shape, dtype=table.dtype).share(table))

    def forward(self, input: Tensor) -> Tensor:
        tables = [getattr(self, name) for name in self.table_names]
        product = apply(products.QuantizedLinear(self.in_features, self.bits, self.block), input, *tables)
        return product if self.bias is None else product + self.bias

    def decoded_weight(self) -> Tensor:
        """Return the weight as floats, with a row for each output."""
        tables = [getattr(self, name) for name in self.table_names]
        return apply(products.DecodedWeight(self.in_features, self.bits, self.block), *tables)


class QuantizedGroupedLinear(QuantizedLinear):
    """The same for the matrices of a layer's experts."""

    def __init__(self, layer: GroupedLinear, blocks: Blocks) -> None:
        super().__init__(layer, blocks)
        self.experts = layer.experts

    def forward(self, input: Tensor, groups: RowGroups) -> Tensor:  # type: ignore[override]
        tables = [getattr(self, name) for name in self.table_names]
        operation = products.QuantizedGroupedLinear(self.in_features, self.bits, self.block, groups.most_rows)
        return apply(operation, input, *tables, groups.offsets)
