"""The ops of ai.onnx.ml that prepare features and report classes. Their attributes are statistics, which never train.

The ops whose attributes are weights have become standard ones on loading.
"""

import math

from benday.importer.converters.reductions import norm
from benday.importer.node import TABULAR, OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT32, INT64, is_float, require
from benday.ops.compose import cast, concat, pad, reduce, reshape, total, unsqueeze, where
from benday.ops.control_flow.checks import checked_index


def _per_feature(node: OnnxNode, name: str, like: Tensor) -> Tensor:
    values, width = node[name], like.shape[-1]
    require(like.rank <= 2 or len(values) == 1, "its input must be one row of features, or a matrix of them")
    require(len(values) in (1, width), f"its {name} has {len(values)} entries, for {width} features")
    return node.graph.constant(values, like.dtype)


@converts("Scaler", domain=TABULAR)
def scaler(node: OnnxNode) -> Tensor:
    x = node.x if is_float(node.x.dtype) else cast(node.x, FLOAT32)
    return cast((x - _per_feature(node, "offset", x)) * _per_feature(node, "scale", x), FLOAT32)


@converts("Normalizer", domain=TABULAR)
def normalizer(node: OnnxNode) -> Tensor:
    x, kind = cast(node.x, FLOAT32), node.choice("norm", "MAX", "L1", "L2")
    require(x.rank <= 2, "its input must be one row of features, or a matrix of them")
    size = reduce("ReduceMax", x, [-1]) if kind == "MAX" else norm(x, int(kind[1]), lambda tensor: total(tensor, [-1]))
    return x / where(size.apply("Equal", 0), 1, size)


@converts("Imputer", domain=TABULAR)
def imputer(node: OnnxNode) -> Tensor:
    x, kind = node.x, "float" if is_float(node.x.dtype) else "int64"
    missing = node[f"replaced_value_{kind}"]
    is_missing = x.apply("IsNaN") if math.isnan(missing) else x.apply("Equal", missing)
    return where(is_missing, _per_feature(node, f"imputed_value_{kind}s", x), x)


@converts("Binarizer", domain=TABULAR)
def binarizer(node: OnnxNode) -> Tensor:
    x = node.x if is_float(node.x.dtype) else cast(node.x, FLOAT32)
    return cast(x.apply("Greater", node["threshold"]), node.x.dtype)


@converts("OneHotEncoder", domain=TABULAR)
def one_hot_encoder(node: OnnxNode) -> Tensor:
    require(not node.get("cats_strings"), "cats_strings is not supported")
    values, known = unsqueeze(cast(node.x, INT64), -1), node.graph.constant(node["cats_int64s"], INT64)
    hot = cast(values.apply("Equal", known), INT64)
    if not node["zeros"]:
        subject = f"the number of categories of node {node.graph.scope.name!r} that a value matches"
        remedy = f"Give only the categories {node['cats_int64s']!r:.200}."
        hot = hot * total(hot, [-1]).apply("CheckIndex", low=1, limit=2, ignore=None, subject=subject, remedy=remedy)
    return cast(hot, FLOAT32)


@converts("FeatureVectorizer", domain=TABULAR)
def feature_vectorizer(node: OnnxNode) -> Tensor:
    rows = [reshape(x, (x.shape[0], math.prod(x.shape[1:])) if x.rank > 1 else (1, x.size)) for x in node.operands]
    widths = zip(rows, node["inputdimensions"], strict=True)
    return concat([pad(cast(x, FLOAT32), {1: (0, width - x.shape[1])}) for x, width in widths], 1)


@converts("ArrayFeatureExtractor", domain=TABULAR)
def feature_extractor(node: OnnxNode) -> Tensor:
    x, index = node.x if node.x.rank > 1 else unsqueeze(node.x, 0), node.input(1)
    return x.apply("Gather", checked_index(reshape(index, (index.size,)), x.shape[-1]), axis=x.rank - 1)


@converts("ZipMap", domain=TABULAR)
def zip_map(node: OnnxNode) -> Tensor:
    """Pass the scores on as a matrix, since results are arrays. Its columns are in the order of the node's labels."""
    count = len(node.get("classlabels_int64s") or node["classlabels_strings"])
    require(node.x.rank in (1, 2) and node.x.shape[-1] == count, f"it needs rows of {count} scores")
    return node.x if node.x.rank == 2 else unsqueeze(node.x, 0)
