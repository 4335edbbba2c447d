"""What cannot be compiled is named, and so is each limit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

import benday as bd
from support.helpers import assert_same, labelled, normal, parse, perceptron, run_onnxruntime

BODY = "body = b (int64 i, bool go, float[] h) => (bool on, float[] next)"
BEFORE_ANY_BATCH = {
    "[it] n = NonZero(x) y = Cast <to = 1> (n)": "NonZero.*'it'.*depends on data",
    "a = Abs(x) [it] y = Unique(a)": "Unique.*'it'.*depends on data",
    "[it] s = SequenceConstruct(x) y = SequenceAt(s, zero)": "SequenceConstruct.*'it'.*sequences",
    "s = Cast <to = 8> (x) [it] y = StringConcat(s, s)": "StringConcat.*'it'.*strings",
}
ON_IMPORT = {
    "[it] y = Cast <to = 8> (x)": "'it'.*STRING",
    f'[it] y = Loop(huge, "", x) <{BODY} {{ on = Identity(go) next = Neg(h) }}>': "'it' has more iterations",
    f'[it] y = Loop("", yes, x) <{BODY} {{ on = Identity(go) next = Identity(h) }}>': "'it' unrolls to more nodes",
    f'[it] y = Loop("", yes, x) <{BODY} {{ next = Neg(h) s = ReduceMax(h) on = IsNaN(s) }}>': "'it'.*depends on data",
    "s = ReduceMax(x) c = IsNaN(s) [it] y = If(c) <then_branch = t () => (a) { a = Neg(x) }, "
    "else_branch = e () => (b) { b = Neg(s) }>": "'it'.*different types",
    "z = ConstantOfShape(vast) n = Cast <to = 7> (z) t = ReduceSum(n) [it] y = Expand(x, t)": "'it'.*limit is",
    '[it] y = Pad <mode = "wrap"> (x, vast)': "'it'.*limit is",
    "n = Neg(vast) [it] y = ConstantOfShape(n)": "'it'.*negative",
    "m = Mul(vast, vast) [it] y = ConstantOfShape(m)": "'it'.*larger than any memory",
}


def model_of(nodes):
    constants = {"zero": 0, "huge": 2**62, "yes": True, "vast": [2**26, 2**26]}
    return bd.load(parse(f"(float[3] x) => (float[] y) {{ {nodes} }}", **constants))


@pytest.mark.parametrize("nodes", BEFORE_ANY_BATCH)
def test_refused_before_any_batch(nodes):
    with pytest.raises(bd.ModelError, match=BEFORE_ANY_BATCH[nodes]):
        bd.Runner(model_of(nodes))


@pytest.mark.parametrize("nodes", ON_IMPORT)
def test_refused_on_import(nodes):
    with pytest.raises(bd.ModelError, match=ON_IMPORT[nodes]):
        bd.Runner(model_of(nodes)).plan({"x": [1, 2, 3]})


@pytest.mark.parametrize("last", ["y = Identity(big)", "y = ReduceSum(big)", "y = MatMul(big, big)"])
def test_a_tensor_larger_than_memory_is_refused_even_if_it_would_be_fused_away(last):
    model = model_of(f"s = ReduceMax(x) e = Expand(s, vast) big = Sin(e) {last}")
    for call in (bd.Runner(model).run, bd.Trainer(model, bd.MSE("y", None)).step):
        with pytest.raises(bd.MemoryLimitError):
            call({"x": [1, 2, 3]})


def test_positions_found_from_shapes_alone_are_fine():
    runner = bd.Runner(model_of("s = Shape(x) z = ConstantOfShape(s) e = Exp(z) y = NonZero(e)"))
    assert runner.run({"x": [5, 0, 7]})["y"].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(("calls", "message"), [("F{0}", "calls itself"), ("F{1}", "more nodes")])
def test_functions_that_recurse_or_multiply(calls, message):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    callees = [f"local.{calls.format(level, level + 1)}" for level in range(20)]
    functions = "".join(f"{header} F{i} (x) => (y) {{ h = {each}(x) y = {each}(h) }}" for i, each in enumerate(callees))
    with pytest.raises(bd.ModelError, match=message):
        bd.load(parse(f"(float[3] x) => (float[3] y) {{ y = local.F0(x) }} {functions}"))


def test_graphs_nested_too_deep():
    model = parse("(bool c, float x) => (float y) { y = Neg(x) }")
    for _ in range(30):
        inner = onnx.GraphProto(node=model.graph.node, output=model.graph.output)
        model.graph.node[0].CopyFrom(helper.make_node("If", ["c"], ["y"], then_branch=inner))
    with pytest.raises(bd.ModelError, match="nested"):
        bd.load(model)


def test_an_initializer_with_too_few_bytes():
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))
    model.graph.initializer[0].raw_data = bytes(15)
    with pytest.raises(bd.ModelError, match="'w' of shape"):
        bd.load(model)


def test_external_data_behind_a_link_out_of_the_folder(tmp_path):
    (tmp_path / "model").mkdir()
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))
    onnx.save(model, tmp_path / "model/m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "model/data").rename(tmp_path / "elsewhere")
    (tmp_path / "model/data").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(bd.ModelError, match="outside the model's folder"):
        bd.load(tmp_path / "model/m.onnx")


@pytest.mark.parametrize("fmod", [0, 1])
def test_an_integer_remainder_never_traps(fmod):
    runner = bd.Runner(bd.load(parse(f"(int32[2] a, int32[2] b) => (int32[2] y) {{ y = Mod <fmod = {fmod}> (a, b) }}")))
    assert runner.run({"a": [5, -(2**31)], "b": [0, -1]})["y"].tolist() == [0, 0]


def test_two_threads_on_one_trainer():
    shared, alone = (bd.Trainer(perceptron(hidden=300), bd.CrossEntropy("logits")) for _ in range(2))

    def work(rows):
        for _ in range(50):
            shared.step(labelled(40))
            assert shared.evaluate(labelled(rows))["logits"].shape == (rows, 3)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (7, 900)))
    alone.steps([labelled(40)] * 100)
    assert_same(shared.parameters, alone.parameters)


@pytest.mark.slow
def test_a_model_over_two_gigabytes_trains_and_exports_twice_over_itself(tmp_path):
    rows, path = 2**21 + 1000, tmp_path / "large.onnx"
    proto = parse("(int64[n] i) => (float[n,256] y) { e = Gather(table, i) y = Add(e, bias) }", bias=np.ones(256, "f"))
    table = proto.graph.initializer.add(name="table", dims=[rows, 256], data_type=1, data_location=1)
    table.external_data.add(key="location", value="table.bin")
    onnx.save(proto, path)
    np.memmap(tmp_path / "table.bin", np.float32, "w+", shape=(rows, 256))[-1] = 2
    for expected in (3, 1.5):
        trainer = bd.Trainer(bd.load(path), bd.MSE("y", None, reduction="sum"), bd.SGD(lr=0.125))
        assert trainer.step({"i": [-1]})["loss"] == 256 * expected**2
        trainer.export(path)
        trainer.export(path)
        del trainer
    assert len(list(tmp_path.glob("large.onnx.*"))) == 1
    assert run_onnxruntime(path, {"i": np.array([rows - 1])})["y"][0, 0] == 0.75
    for each in tmp_path.iterdir():
        each.unlink()
