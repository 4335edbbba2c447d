"""What is a weight, and what is refused, in the forms that onnxruntime's tools write."""

import numpy as np
import onnx
import pytest

import benday as bd
from benday.data.collation.text_inputs import TextInputs
from support.helpers import normal, parse, run_onnxruntime

LEVELS, SCALES = np.ones((4, 4), np.int8), np.float32([0.1, 0.2, 0.3, 0.4])
GROUPED = "com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1"


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("h = com.microsoft.DynamicQuantizeMatMul(x, q, s)", {"q": LEVELS, "s": SCALES}),
        (
            "l, r, z = DynamicQuantizeLinear(x) p = MatMulInteger(l, q, z) c = Cast <to = 1> (p) "
            "f = Mul(r, s) h = Mul(c, f)",
            {"q": LEVELS, "s": SCALES},
        ),
        ("c = Sub(x, mean) h = Div(c, pixel_std)", {"mean": SCALES, "pixel_std": SCALES + 1}),
    ],
)
def test_scales_and_statistics_are_no_parameters(nodes, constants):
    proto = parse(f"(float[n,4] x) => (float[n,4] y) {{ {nodes} y = Add(h, shift) }}", shift=normal(4), **constants)
    assert list(bd.load(proto).parameters) == ["shift"]


def test_a_bias_that_was_fused_into_packed_weights_is_a_parameter():
    node = 'y = com.microsoft.MatMulNBits <K = 16, N = 4, block_size = 16> (x, q, s, "", "", b)'
    proto = parse(
        f"(float[n,16] x) => (float[n,4] y) {{ {node} }}", q=np.ones((4, 1, 8), np.uint8), s=SCALES, b=normal(4)
    )
    assert list(bd.load(proto).parameters) == ["b"]


def test_fused_products_take_adapters(tmp_path):
    nodes = 'h = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3, transB = 1> (x, v, b)'
    nodes += " y = com.microsoft.FusedMatMul <alpha = 0.5> (h, w)"
    proto = parse(f"(float[n,4] x) => (float[n,3] y) {{ {nodes} }}", v=normal(5, 4), b=normal(5), w=normal(5, 3))
    trainer, batch = bd.Trainer(bd.lora(bd.load(proto)), bd.MSE("y", None), bd.SGD(lr=0.01)), {"x": normal(6, 4)}
    assert len(trainer.parameters) == 4
    np.testing.assert_allclose(trainer.evaluate(batch)["y"], run_onnxruntime(proto, batch)["y"], atol=1e-5)
    trainer.step(batch)
    trainer.export(tmp_path / "tuned.onnx")
    exported = run_onnxruntime(tmp_path / "tuned.onnx", batch)["y"]
    np.testing.assert_allclose(exported, trainer.evaluate(batch)["y"], atol=1e-5)


def test_a_cache_of_open_width_can_be_fed_empty():
    inputs = "int64[b,s] input_ids, float[b,1,p,kv_cache_dim] past_key, float[b,1,p,kv_cache_dim] past_value"
    nodes = f'x = Gather(t, input_ids) a = {GROUPED}> (x, "", "", past_key, past_value, last, total) y = Relu(a)'
    proto = parse(
        f"({inputs}) => (float[b,s,32] y) {{ {nodes} }}", t=normal(5, 64), last=np.int32([2]), total=np.int32(3)
    )
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["b", "s", 32]))
    ids = np.ones((1, 3), np.int64)
    assert TextInputs(bd.load(proto).inputs).inputs(ids, ids, ids)["past_key"].shape == (1, 1, 0, 16)


@pytest.mark.parametrize(
    ("attribute", "more", "last", "message"),
    [
        (", causal = 0", "", 2, "causal=0 is not supported"),
        ("", ', "", "", "", "", sink', 2, "input head_sink is not supported"),
        ("", "", 5, "Fit the mask to the cache"),
    ],
)
def test_grouped_attention_names_what_it_refuses(attribute, more, last, message):
    node = f'y = {GROUPED}{attribute}> (x, "", "", past, past, last, total{more})'
    text = f"(float[1,1,64] x, float[1,1,2,16] past, int32[1] last) => (float[1,1,32] y) {{ {node} }}"
    runner = bd.Runner(bd.load(parse(text, total=np.int32(3), sink=normal(2))))
    with pytest.raises(bd.Error, match=message):
        runner.run({"x": normal(1, 1, 64), "past": normal(1, 1, 2, 16), "last": [last]})
