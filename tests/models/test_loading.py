"""Reading and writing files, finding parameters, and repairs."""

import numpy as np
import onnx
import pytest

import benday as bd
from benday.formats.onnx import writing
from benday.models.onnx import roles
from benday.models.onnx.roles import FX_NODE, KIND
from support.helpers import assert_same, normal, parse, run_onnxruntime

LINEAR = "(float[n,40] x) => (float[n,30] y) { y = MatMul(x, w) }"


def mark(proto, name, key, value):
    next(tensor for tensor in proto.graph.initializer if tensor.name == name).metadata_props.add(key=key, value=value)


def test_sources_and_signatures(tmp_path):
    proto = parse(LINEAR, w=normal(40, 30))
    onnx.save(proto, tmp_path / "m.onnx")
    for source in (proto, proto.SerializeToString(), tmp_path / "m.onnx", str(tmp_path / "m.onnx")):
        model = bd.load(source)
        assert model.inputs == {"x": (np.float32, ("n", 40))}
        assert_same(model.parameters, {"w": normal(40, 30)})
    assert proto == parse(LINEAR, w=normal(40, 30))


@pytest.mark.parametrize("opset", range(1, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_loads_and_runs(opset):
    y = bd.Runner(bd.load(parse(LINEAR, opset, w=normal(40, 30)))).run({"x": normal(2, 40)})["y"]
    np.testing.assert_allclose(y, normal(2, 40) @ normal(40, 30), atol=1e-5)


@pytest.mark.parametrize("inline_bytes", [writing.INLINE_BYTES, 0])
def test_export_may_overwrite_its_source_and_its_external_data(inline_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_BYTES", inline_bytes)
    path, batch = tmp_path / "m.onnx", {"x": normal(2, 40)}
    onnx.save(parse(LINEAR, w=normal(40, 30)), path, save_as_external_data=True, location="m.bin")
    for _ in range(2):
        model = bd.load(path)
        start, trainer = model.parameters["w"].copy(), bd.Trainer(model, bd.L1("y", None))
        trainer.step(batch)
        trainer.export(path)
        np.testing.assert_array_equal(model.parameters["w"], start)
        assert_same(bd.load(path).parameters, trainer.parameters)
        np.testing.assert_allclose(run_onnxruntime(path, batch)["y"], trainer.evaluate(batch)["y"], atol=1e-5)
    assert len(list(tmp_path.iterdir())) == (2 if inline_bytes else 3)


def test_external_data_that_is_short_missing_or_outside(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(parse(LINEAR, w=normal(40, 30)), path, save_as_external_data=True, location="m.bin")
    (tmp_path / "m.bin").write_bytes(bytes(100))
    with pytest.raises(bd.ModelError, match=r"'w'.*too short"):
        bd.load(path)
    (tmp_path / "m.bin").unlink()
    with pytest.raises(bd.ModelError, match=r"'w'.*m\.bin"):
        bd.load(path)
    path.write_bytes(path.read_bytes().replace(b"m.bin", b"../mb"))
    with pytest.raises(bd.ModelError, match="outside the model's folder"):
        bd.load(path)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "m.onnx").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(bd.InputError, match="No space left"):
        bd.load(parse(LINEAR, w=normal(40, 30))).save(tmp_path / "m.onnx")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_where_the_file_is_silent_only_weights_train():
    text = """(float[2] x) => (float[2] y) {
        a = Mul(x, w)  b = Mul(a, scalar)  s = Sin(angles)
        c = Add(b, s)  shape = Shape(template)  y = Reshape(c, shape) }"""
    vector = np.ones(2, np.float32)
    model = bd.load(parse(text, w=vector, scalar=np.float32(2), angles=vector, template=vector, unused=vector))
    assert list(model.parameters) == ["w"]
    assert bd.Trainer(model, bd.L1("y", None), trainable=["scalar"]).gradients({"x": [1, 3]}) == {"scalar": 2}


def test_the_exporters_marks_are_believed_and_survive_saving(tmp_path):
    text = "(float[2] x) => (float[2] y) { y = Sum(x, gain, table, val_1, val_2, val_3) }"
    proto = parse(text, gain=np.float32(1), **{name: normal(2) for name in ("table", "val_1", "val_2", "val_3")})
    mark(proto, "gain", roles.KIND, "PARAMETER")
    mark(proto, "table", roles.KIND, "BUFFER")
    mark(proto, "val_1", roles.FOLDED_FROM, "['layer.weight', 'val_9']")
    mark(proto, "val_2", roles.FOLDED_FROM, "['ones', 'val_7']")
    mark(proto, "val_3", roles.FOLDED_FROM, "['table']")
    bd.load(proto).save(tmp_path / "m.onnx")
    for model in (bd.load(proto), bd.load(tmp_path / "m.onnx")):
        assert list(model.parameters) == ["gain", "val_1"]
        assert list(bd.Trainer(model, bd.L1("y", None), trainable="layer").gradients({"x": [1, 2]})) == ["val_1"]


@pytest.mark.parametrize(
    ("table", "head", "names"),
    [
        (normal(5, 3), normal(5, 3).T, ["table"]),
        (normal(5, 3), normal(5, 3).T + np.float32(1e-6), ["table", "head"]),
        (np.ones((5, 3), np.float32), np.ones((3, 5), np.float32), ["table", "head"]),
    ],
)
def test_only_an_exact_transpose_is_tied(table, head, names):
    proto = parse(
        "(int64[n] i) => (float[n,5] y) { h = Gather(table, i)  y = MatMul(h, head) }", table=table, head=head
    )
    assert list(bd.load(proto).parameters) == names
    assert list(bd.load(proto, repair=False).parameters) == ["table", "head"]


def test_an_identity_that_shares_a_weight_on_purpose_is_not_split():
    proto = parse("(float[2] x) => (float[2] y) { v = Identity(w)  a = Mul(x, w)  y = Mul(a, v) }", w=normal(2))
    assert list(bd.load(proto).parameters) == ["w"]


def test_an_input_that_decides_a_shape_joins_the_compile_key():
    runner = bd.Runner(bd.load(parse("(float[6] x, int64[2] s) => (float[a,b] y) { t = Abs(s)  y = Reshape(x, t) }")))
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert list(runner.run({"x": np.zeros(6), "s": shape})["y"].shape) == shape


def test_nodes_may_be_unsorted_but_not_cyclic_or_dangling():
    model = bd.load(parse("(float[1] x) => (float[1] y) { y = Neg(a)  a = Abs(x) }"))
    assert bd.Runner(model).run({"x": [-2]})["y"] == -2
    with pytest.raises(bd.ModelError, match="cycle"):
        bd.load(parse("(float[1] x) => (float[1] y) { y = Neg(a)  a = Add(x, y) }"))
    with pytest.raises(bd.ModelError, match="'ghost'"):
        bd.load(parse("(float[1] x) => (float[1] y) { y = Add(x, ghost) }"))


@pytest.mark.parametrize("exporter", ["dynamo", "TorchScript"])
def test_what_an_exporter_destroyed_is_reported(exporter):
    text = "(int64[n] i) => (float[] y) { e = Gather(table, i) y = BatchNormalization(e, s, s, m, m) }"
    proto = parse(text, table=normal(9, 2), s=normal(2), m=np.ones(2, "f"))
    proto.producer_name = "pytorch"
    if exporter == "dynamo":
        proto.graph.initializer[0].metadata_props.add(key=KIND, value="PARAMETER")
        proto.graph.node[0].metadata_props.add(
            key=FX_NODE, value="[target=torch.ops.aten.embedding.default](args = (%p, %i, 3)"
        )
    load_warnings = " ".join(bd.load(proto).load_warnings)
    assert (
        ("padding_idx, so row 3" in load_warnings) == ("batch_norm='train'" in load_warnings) == (exporter == "dynamo")
    )
    assert ("buffers from parameters, so table, s" in load_warnings) == (exporter != "dynamo")


def test_a_weight_that_is_frozen_as_an_angle_is_pointed_out():
    text = "(float[2,3] x) => (float[2,1] y) { a = MatMul(x, first) s = Sin(a) y = MatMul(s, second) }"
    model = bd.load(parse(text, first=normal(3, 4), second=normal(4, 1)))
    assert list(model.parameters) == ["second"]
    assert model.load_warnings[0].startswith("first will not train")


def test_a_new_data_file_is_as_private_as_the_model_that_it_replaces(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_BYTES", 0)
    (path := tmp_path / "m.onnx").touch(0o600)
    bd.load(parse(LINEAR, w=normal(40, 30))).save(path)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 2
