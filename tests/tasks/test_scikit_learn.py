"""Graphs as skl2onnx writes them run and train, and the tuned file means the same to onnxruntime."""

import numpy as np
import onnx
import pytest

import benday as bd
from support.helpers import normal, parse, run_onnxruntime

X = normal(60, 3) * 2 + 1
SCALER = "s = ai.onnx.ml.Scaler <offset = [1.0, 1.0, 1.0], scale = [0.5, 0.5, 0.5]> (x)"
LINEAR = "label, p = ai.onnx.ml.LinearClassifier"
THREE = "coefficients = [1.0, 0.5, 0.0, 0.0, 1.0, 0.5, 0.5, 0.0, 1.0], intercepts = [0.3, 0.0, -0.3]"
TWO = "coefficients = [-1.0, 0.5, 0.0, 1.0, -0.5, 0.0], intercepts = [-0.2, 0.2], classlabels_ints = [4, 7]"
SHARES = 'y = ai.onnx.ml.Normalizer <norm = "L1"> (p)'
LAYER = "m = MatMul(s, w) z = Add(m, b)"
LOOKUP = "i = ArgMax <axis = 1> (y) e = ai.onnx.ml.ArrayFeatureExtractor(classes, i) label = Reshape(e, flat)"
#: The nodes, the classes, and whether `y` holds probabilities.
CLASSIFIERS = {
    "softmax": (
        f'{LINEAR} <{THREE}, classlabels_strings = ["b", "c", "a"], post_transform = "SOFTMAX"> (s) {SHARES}',
        ["b", "c", "a"],
        True,
    ),
    "each against the rest": (
        f'{LINEAR} <{THREE}, classlabels_ints = [-1, 0, 9], post_transform = "LOGISTIC"> (s) {SHARES}',
        [-1, 0, 9],
        True,
    ),
    "binary": (f'{LINEAR} <{TWO}, post_transform = "LOGISTIC"> (s) y = Identity(p)', [4, 7], True),
    "support vectors": (
        "label, y = ai.onnx.ml.SVMClassifier <classlabels_ints = [4, 7], coefficients = [0.5, -0.5], rho = [0.1], "
        'kernel_type = "LINEAR", kernel_params = [1.0, 0.0, 3.0], vectors_per_class = [1, 1], '
        "support_vectors = [0.0, 1.0, 1.0, 2.0, 0.0, 1.0]> (s)",
        [4, 7],
        False,
    ),
    "binary network": (
        f"{LAYER} p = Sigmoid(z) q = Sub(unity, p) y = Concat <axis = 1> (q, p) {LOOKUP}",
        ["no", "yes"],
        True,
    ),
    "overflowing": (
        f"{LAYER} u = Mul(z, steep) v = Exp(u) d = Add(v, unity) r = Reciprocal(d) t = ReduceSum <axes = [1]> (r) "
        f"n = Add(r, nothing) y = Div(n, t) {LOOKUP}",
        [0, 1, 2],
        True,
    ),
}


def classifier(kind):
    nodes, classes, _ = CLASSIFIERS[kind]
    has_names, width = isinstance(classes[0], str), 1 if len(classes) == 2 else 3
    stored = {
        "w": np.eye(3, width, dtype="f") - np.float32(1 / 3),
        "b": np.zeros((1, width), "f"),
        "unity": np.ones(1, "f"),
    }
    stored |= {"classes": np.array(classes, object if has_names else int), "flat": [-1]}
    stored |= {"steep": np.float32(-90), "nothing": np.float32(0)}
    head = f"(float[n,3] x) => ({'string' if has_names else 'int64'}[n] label, float[n,{len(classes)}] y)"
    proto = parse(f"{head} {{ {SCALER} {nodes} }}", opset=11, **(stored if LAYER in nodes else {}))
    proto.producer_name = "skl2onnx"
    return proto


def table(folder, labels):
    rows = "".join(",".join(map(str, [*row, label])) + "\n" for row, label in zip(X, labels, strict=True))
    (folder / "rows.csv").write_text("a,b,c,label\n" + rows)
    return folder / "rows.csv"


def assert_predicts_as_onnxruntime(source, rows, classes, has_probabilities):
    expected, columns = run_onnxruntime(source, {"x": X}), bd.predict(source, rows)
    is_clear = np.diff(np.sort(expected["y"]))[:, -1] > 1e-5  # saturated probabilities tie
    assert is_clear.mean() > 0.5
    assert np.array(columns["prediction"])[is_clear].tolist() == list(map(str, expected["label"][is_clear]))
    if has_probabilities:
        np.testing.assert_allclose(
            np.transpose([columns[f"score_{each}"] for each in classes]), expected["y"], atol=1e-4
        )


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_runs(kind, tmp_path):
    proto = classifier(kind)
    found, expected = bd.Runner(bd.load(proto)).run({"x": X}), run_onnxruntime(proto, {"x": X})
    assert found["label"].tolist() == expected["label"].tolist()
    np.testing.assert_allclose(found["y"], expected["y"], atol=1e-4)
    assert_predicts_as_onnxruntime(proto, table(tmp_path, expected["label"]), *CLASSIFIERS[kind][1:])


@pytest.mark.parametrize(
    "kind", [each if each == "binary network" else pytest.param(each, marks=pytest.mark.slow) for each in CLASSIFIERS]
)
def test_a_classifier_is_tuned_on_its_own_classes(kind, tmp_path):
    proto, (_, classes, has_probabilities) = classifier(kind), CLASSIFIERS[kind]
    labels = np.array(classes)[X[:, : len(classes)].argmax(1) if len(classes) == 3 else 1 * (X[:, 0] > X[:, 1])]
    job = bd.prepare(proto, rows := table(tmp_path, labels), validation=0)
    assert job.labels == list(map(str, classes))
    assert len(job.model.parameters) == 2
    job.model.save(tmp_path / "ready.onnx")
    before, ready = (run_onnxruntime(each, {"x": X})["y"] for each in (proto, tmp_path / "ready.onnx"))
    np.testing.assert_allclose(ready, before, atol=1e-5)
    bd.finetune(job, tmp_path / "tuned.onnx", epochs=150)
    assert np.mean(run_onnxruntime(tmp_path / "tuned.onnx", {"x": X})["label"] == labels) > 0.9
    assert_predicts_as_onnxruntime(tmp_path / "tuned.onnx", rows, classes, has_probabilities)


def test_arrays_need_no_task(tmp_path):
    np.savez(tmp_path / "rows.npz", x=X, labels=np.where(X[:, 0] > 1, 7, 4))
    assert bd.prepare(classifier("binary"), tmp_path / "rows.npz").labels == ["4", "7"]


@pytest.mark.parametrize("names", ["xyz", "wxyz"])
def test_other_classes_take_the_label_output_away(names, tmp_path):
    job = bd.prepare(classifier("softmax"), table(tmp_path, list(names * 20)[:60]))
    assert any("label output is gone" in note for note in job.notes)
    job.model.save(tmp_path / "ready.onnx")
    assert [each.shape for each in run_onnxruntime(tmp_path / "ready.onnx", {"x": X}).values()] == [(60, len(names))]


@pytest.mark.parametrize(
    "node",
    [
        "LinearRegressor <coefficients = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], intercepts = [1.0, 0.0], targets = 2>",
        "LinearRegressor <coefficients = [1.0, 2.0, 3.0]>",
        'SVMRegressor <coefficients = [1.0, -0.5], rho = [2.0], n_supports = 2, kernel_type = "LINEAR", '
        "kernel_params = [1.0, 0.0, 3.0], support_vectors = [1.0, 2.0, 3.0, 0.0, 1.0, 1.0]>",
    ],
)
def test_a_regressor_trains_in_a_file_with_no_standard_opset(node, tmp_path):
    proto = parse(f"(float[n,3] x) => (float[n,k] y) {{ {SCALER} y = ai.onnx.ml.{node} (s) }}")
    del proto.opset_import[0]
    trainer, expected = bd.Trainer(bd.load(proto), bd.MSE("y"), bd.SGD(lr=0.1)), run_onnxruntime(proto, {"x": X})["y"]
    np.testing.assert_allclose(trainer.evaluate({"x": X})["y"], expected, atol=1e-5)
    for _ in range(200):
        trainer.step({"x": X, "labels": expected * 2})
    trainer.export(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "tuned.onnx", {"x": X})["y"], expected * 2, atol=1e-3)


def test_a_new_head_shares_no_name_with_a_node(tmp_path):
    text = "(float[n,3] x) => (float[n,1] y) { [MatMul] h = MatMul(x, v) y = MatMul(h, w) }"
    bd.prepare(parse(text, v=normal(3, 4), w=normal(4, 1)), table(tmp_path, "ab" * 30)).model.save(tmp_path / "m.onnx")
    assert run_onnxruntime(tmp_path / "m.onnx", {"x": X})["y"].shape == (60, 2)


def test_an_op_off_the_way_to_the_loss_does_not_stop_training(tmp_path):
    text = "(float[n,3] x) => (int64[2,k] where, float[n,2] y) { y = MatMul(x, w) where = NonZero(y) }"
    bd.finetune(bd.prepare(parse(text, w=normal(3, 2)), table(tmp_path, "ab" * 30)), tmp_path / "m.onnx", epochs=1)
    assert [each.name for each in onnx.load(tmp_path / "m.onnx").graph.output] == ["where", "y"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (f'{LINEAR} <{TWO}, post_transform = "PROBIT">', "post_transform NONE, SOFTMAX or LOGISTIC"),
        ('label, p = ai.onnx.ml.SVMClassifier <kernel_type = "RBF">', "kernel_type LINEAR"),
        (f"{LINEAR} <{TWO.replace('-1.0, ', '')}>", "do not fit each other"),
    ],
)
def test_other_forms_are_refused(node, message):
    with pytest.raises(bd.ModelError, match=message):
        bd.Runner(bd.load(parse(f"(float[n,3] x) => (float[n,2] p) {{ {node} (x) }}")))


def test_an_unknown_category_is_refused_where_the_encoder_says_so():
    node = "y = ai.onnx.ml.OneHotEncoder <cats_int64s = [2, 5], zeros = 0> (x)"
    runner = bd.Runner(bd.load(parse(f"(int64[n] x) => (float[n,2] y) {{ {node} }}")))
    assert runner.run({"x": [5, 2]})["y"].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(bd.Error, match=r"categories \[2, 5\]"):
        runner.run({"x": [5, 3]})
