"""A plugin: a residual Add overwrites the output of the Dropout before it, and so leaves the skip connection alone.

benday plan bert.onnx --shape input_ids=8x128 --plugin examples/residual_add_in_place.py --disable Fuse
"""

import benday as bd


class ResidualAddInPlace(bd.Pattern):
    def matches(self, op):
        source = op.inputs[0].producer if op.type == "Add" else None
        return source is not None and source.type == "Dropout" and not op.inplace_priorities

    def apply(self, op, rewriter):
        rewriter.prefer_inplace(op, {"AddLhsInplace": 1000})
