"""Each fault raises the right error, names its cause, and changes nothing."""

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, normal, parse
from support.internals import stored

TEXT = """(int64[batch, length] ids, float[batch, length] mask) => (float[batch, 3] logits) <int64[1] axes = {1}> {
    [lookup] rows = Gather(table, ids)
    gate = Unsqueeze(mask, last)
    gated = Mul(rows, gate)
    pooled = ReduceSum <keepdims = 0> (gated, axes)
    [norm] logits, a, b = BatchNormalization <training_mode = 1> (pooled, scale, bias, mean, variance)
}"""
GOOD = {"ids": [[1, 2], [3, 9]], "mask": np.ones((2, 2)), "labels": [0, 2]}


def make_trainer():
    vectors = {name: np.full(3, 0.5, np.float32) for name in ("scale", "bias", "mean", "variance")}
    return bd.Trainer(bd.load(parse(TEXT, table=normal(10, 3), last=[2], **vectors)), bd.CrossEntropy("logits"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": None, "Mask": np.ones((2, 2))}, bd.InputError, "lacks the input 'mask'.*'Mask'"),
        ({"labels": None}, bd.InputError, "lacks the input 'labels'"),
        ({"ids": [1, 2]}, bd.InputError, r"'ids' has shape \[2\].*int64\[batch, length\]"),
        ({"mask": np.ones((2, 1))}, bd.InputError, "'mask'.*length is 1.*'ids'.*2"),
        ({"labels": [0, 1, 2]}, bd.InputError, r"'labels' has shape \[3\].*needs \[2\]"),
        ({"ids": [[1, 2], [3]]}, bd.InputError, "'ids' is not a rectangular array"),
        ({"ids": [["a", "b"], ["c", "d"]]}, bd.InputError, "'ids' holds str"),
        ({"ids": [[1, 2], [3.5, 4]]}, bd.InputError, r"'ids' has the value 3.5 at \[1, 0\].*whole numbers"),
        ({"labels": [0.5, 1]}, bd.InputError, "'labels' has the value 0.5"),
        ({"ids": [[1, 2], [3, 10]]}, bd.InputError, r"'ids' of node 'lookup' has the value 10 at \[1, 1\].*-10 to 9"),
        ({"ids": [[-11, 2], [3, 1]]}, bd.InputError, "value -11"),
        ({"labels": [0, 3]}, bd.InputError, r"'labels' has the value 3 at \[1\].*3 classes"),
        ({"labels": [-1, 0]}, bd.InputError, "'labels' has the value -1"),
        ({"mask": [[1, np.nan], [1, 1]]}, bd.NonFiniteError, "The loss is nan"),
    ],
)
def test_a_bad_batch_changes_nothing(change, error, message):
    trainer, twin = make_trainer(), make_trainer()
    trainer.step(GOOD)
    with pytest.raises(error, match=message):
        trainer.step({name: value for name, value in (GOOD | change).items() if value is not None})
    trainer.step(GOOD)
    twin.step(GOOD)
    twin.step(GOOD)
    assert stored(trainer) == stored(twin)


def test_arrays_of_any_layout_and_whole_floats_are_accepted():
    ids = np.array(GOOD["ids"])
    forms = [
        ids.astype(np.float64),
        ids.astype(">i4"),
        np.asfortranarray(ids),
        ids[::-1].copy()[::-1],
        ids.astype(np.uint8),
    ]
    trainer = make_trainer()
    for form in forms:
        form.flags.writeable = False
        assert_same(trainer.evaluate(GOOD | {"ids": form}), trainer.evaluate(GOOD))


def test_a_shape_that_a_node_rejects_names_the_node():
    model = bd.load(parse("(float[n,m] x) => (float[n,2] y) { [project] y = MatMul(x, w) }", w=normal(4, 2)))
    with pytest.raises(bd.InputError, match=r"'project'.*\[3, 5\] and \[4, 2\]"):
        bd.Runner(model).run({"x": normal(3, 5)})


def test_unsupported_ops_are_listed_together_before_any_batch():
    text = "(float[3] x) => (float[3] y) { [first] a = NonZero(x) b = Unique(a) [mine] y = my.Thing(b) }"
    with pytest.raises(bd.ModelError, match=r"NonZero \(node 'first'\).*Unique.*my.Thing \(node 'mine'\)"):
        bd.Runner(bd.load(parse(text)))


def test_a_truncated_file_is_refused(tmp_path):
    content = parse("(float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }", w=normal(4, 2)).SerializeToString()
    for length in range(len(content)):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(bd.ModelError, match=r"cut\.onnx.*truncated"):
            bd.load(tmp_path / "cut.onnx")
    with pytest.raises(bd.ModelError, match=r"absent\.onnx"):
        bd.load(tmp_path / "absent.onnx")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler(compiler, monkeypatch):
    trainer = make_trainer()
    with monkeypatch.context() as patch:
        patch.setenv("CC", compiler)
        with pytest.raises(bd.ToolchainError, match=f"'{compiler}'.*set CC"):
            trainer.step(GOOD)
    assert trainer.step(GOOD)["loss"] == make_trainer().step(GOOD)["loss"]
