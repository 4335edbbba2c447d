import gc
import signal
import weakref

import numpy as np
import onnx
import pytest

import benday as bd
from benday.backends.cpu.toolchain import Toolchain
from support.helpers import assert_same, labelled, normal, numeric_gradient, parse, perceptron, run_onnxruntime
from support.internals import engine_of

LOSS = bd.CrossEntropy("logits")


def test_a_step_applies_the_gradients_and_leaves_the_model_and_batch_alone():
    model, batch = perceptron(), labelled()
    trainer = bd.Trainer(model, LOSS, bd.SGD(lr=0.5))
    gradients = trainer.gradients(batch)
    assert trainer.step_count == 0
    before = trainer.evaluate(batch)["loss"]
    assert trainer.step(batch)["loss"] == before
    expected = {name: array - 0.5 * gradients[name] for name, array in perceptron().parameters.items()}
    assert_same(trainer.parameters, expected, atol=1e-6)
    assert_same(model.parameters, perceptron().parameters)
    assert_same(batch, labelled())
    assert trainer.step_count == 1


def test_gradients_of_inputs_and_inner_tensors():
    batch = labelled(dtype=np.float64)
    trainer = bd.Trainer(perceptron(np.float64), LOSS, outputs=["hidden", "grad:hidden", "grad:logits"])
    expected = numeric_gradient(lambda x: trainer.evaluate(batch | {"x": x})["loss"], batch["x"])
    np.testing.assert_allclose(trainer.gradients(batch, wrt=["x"])["x"], expected, atol=1e-8)
    weight, results = trainer.parameters["second.weight"], trainer.step(batch)
    assert list(results) == ["loss", "hidden", "grad:hidden", "grad:logits"]
    np.testing.assert_allclose(results["grad:hidden"], results["grad:logits"] @ weight)


def test_a_requested_weight_is_the_one_from_before_the_update():
    model = perceptron()
    results = bd.Trainer(model, LOSS, bd.SGD(lr=1), outputs=["first.weight"]).step(labelled())
    np.testing.assert_array_equal(results["first.weight"], model.parameters["first.weight"])


def test_results_belong_to_the_caller():
    trainer = bd.Trainer(perceptron(), LOSS, outputs=["logits"])
    first = trainer.step(labelled())["logits"]
    kept = first.copy()
    trainer.step(labelled(seed=1))
    np.testing.assert_array_equal(first, kept)


def test_frozen_weights_cost_no_state_and_no_gradient():
    model, batch = perceptron(inputs=200, hidden=100), labelled(inputs=200)
    whole, head = bd.Trainer(model, LOSS), bd.Trainer(model, LOSS, frozen=["first.*"])
    assert head.plan(batch).state_bytes < 0.4 * whole.plan(batch).state_bytes
    products = [
        sum(e.nodes[0].op.type == "Einsum" for e in t.plan(batch)._schedule.entries if e.nodes) for t in (whole, head)
    ]
    assert products == [5, 3]
    head.step(batch)
    assert list(head.gradients(batch)) == ["second.weight", "second.bias"]
    np.testing.assert_array_equal(head.parameters["first.weight"], model.parameters["first.weight"])


def test_a_glob_that_matches_nothing_suggests_names():
    with pytest.raises(bd.InputError, match=r"'frist.weight' in trainable.*'first.weight'"):
        bd.Trainer(perceptron(), LOSS, trainable=["frist.weight"])


def test_schedules_groups_and_assignments_need_no_compile(monkeypatch):
    optimizer = bd.SGD(lr=lambda step: 0.1 * (step + 1), weight_decay=0.5, groups={"*.bias": {"weight_decay": 0}})
    trainer, batch = bd.Trainer(perceptron(), LOSS, optimizer), labelled()
    for step, rate in enumerate([0.1, 0.2, 0.05]):
        before, gradients = dict(trainer.parameters), trainer.gradients(batch)
        if step == 2:
            trainer.optimizer.lr = 0.05
        trainer.step(batch)
        monkeypatch.setattr("benday.runtime.compiling.pipeline.compile_call", None)
        expected = {k: w - rate * (gradients[k] + 0.5 * w * k.endswith("weight")) for k, w in before.items()}
        assert_same(trainer.parameters, expected, atol=1e-6)


def test_momentum_can_be_switched_on_later():
    trainer, batch = bd.Trainer(perceptron(), LOSS, bd.SGD(lr=0.1)), labelled()
    trainer.step(batch)
    trainer.optimizer.momentum = 0.5
    start, first = dict(trainer.parameters), trainer.gradients(batch)
    trainer.step(batch)
    second = trainer.gradients(batch)
    trainer.step(batch)
    assert_same(trainer.parameters, {k: start[k] - 0.1 * (1.5 * first[k] + second[k]) for k in start}, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bd.SGD(lr=-1),
        lambda: bd.Adam(betas=(0.9, 1.0)),
        lambda: bd.AdamW(groups={"*": {"weightdecay": 0}}),
        lambda: bd.Trainer(perceptron(), LOSS, bd.AdamW(groups={"nothing": {"lr": 0}})),
        lambda: setattr(bd.AdamW(), "learning_rate", 1),
        lambda: bd.Trainer(perceptron(), LOSS, bd.SGD(lr=lambda step: float("nan"))).step(labelled()),
        lambda: bd.Trainer(perceptron(), LOSS, threads=0),
        lambda: bd.Trainer(perceptron(), LOSS, outputs=["hiden"]),
        lambda: bd.Trainer(perceptron(), bd.CrossEntropy("logit")),
        lambda: bd.Trainer("model.onnx", LOSS),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(bd.InputError):
        make()


def test_three_ways_to_give_a_loss_agree(tmp_path):
    def squared_error(b):
        return b.op.ReduceMean(
            (b["logits"] - b.input("labels", np.float32, ["batch", 3])) ** 2, keepdims=0, name="error"
        )

    extended = bd.Builder(perceptron())
    named = extended.build("logits", squared_error(extended))
    trainers = [
        bd.Trainer(perceptron(), bd.MSE("logits")),
        bd.Trainer(perceptron(), squared_error),
        bd.Trainer(named, "error"),
    ]
    batch = {"x": normal(4, 5), "labels": normal(4, 3)}
    for trainer in trainers:
        trainer.step(batch)
        assert_same(trainer.parameters, trainers[0].parameters, atol=1e-6)
        assert list(trainer.evaluate({"x": batch["x"]})) == ["logits"]
    trainers[1].export(tmp_path / "tuned.onnx")
    assert list(bd.load(tmp_path / "tuned.onnx").inputs) == ["x"]


def test_parameters_read_as_copies_and_can_be_set():
    trainer = bd.Trainer(perceptron(), LOSS)
    trainer.parameters["second.bias"][:] = 9
    assert not np.any(trainer.parameters["second.bias"] == 9)
    trainer.parameters["second.weight"] = np.zeros((3, 7))
    trainer.parameters["second.bias"] = [1, 2, 3]
    assert trainer.evaluate({"x": normal(1, 5)})["logits"].tolist() == [[1, 2, 3]]
    with pytest.raises(bd.InputError, match="shape"):
        trainer.parameters["second.bias"] = 0


def test_a_trainer_does_not_keep_the_models_weights():
    model = perceptron()
    watched = weakref.ref(model.arrays["first.weight"])
    trainer = bd.Trainer(model, LOSS)
    del model
    gc.collect()
    assert watched() is None
    assert np.isfinite(trainer.step(labelled())["loss"])


def test_a_plan_needs_no_compiler_and_no_arena(monkeypatch):
    monkeypatch.setattr(Toolchain, "start", None)
    trainer = bd.Trainer(perceptron(), LOSS)
    plan = trainer.plan(labelled(rows=10**5))
    assert 10**5 * 7 * 4 < plan.lower_bound_bytes <= plan.arena_bytes == plan.total_bytes - plan.state_bytes
    assert engine_of(trainer).arena.size <= 1


def test_dropout_draws_by_seed_and_step_and_is_off_outside_training(tmp_path):
    model, batch = perceptron(hidden=500, dropout=0.25), labelled(rows=40)

    def masks(seed):
        trainer = bd.Trainer(model, LOSS, seed=seed, outputs=["hidden", "dropped", "grad:hidden", "grad:dropped"])
        results = [trainer.step(batch) for _ in range(2)]
        for each in results:
            kept = each["dropped"] != 0
            np.testing.assert_allclose(each["dropped"], each["hidden"] * kept / 0.75, rtol=1e-6)
            np.testing.assert_allclose(each["grad:hidden"], each["grad:dropped"] * kept / 0.75, rtol=1e-6)
        return trainer, [each["dropped"] != 0 for each in results]

    trainer, (first, second) = masks(0)
    assert first.mean() == pytest.approx(0.75, abs=0.01)
    for other in (second, masks(1)[1][0], np.roll(first, 1)):
        assert (first == other).mean() == pytest.approx(0.625, abs=0.015)
    np.testing.assert_array_equal(first, masks(0)[1][0])
    results = trainer.evaluate({"x": batch["x"]})
    np.testing.assert_array_equal(results["hidden"], results["dropped"])
    trainer.export(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "tuned.onnx", batch)["logits"], results["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("in_file", "batch_norm", "trains"),
    [(1, "file", True), (0, "file", False), (0, "train", True), (1, "frozen", False)],
)
def test_batch_norm_modes(in_file, batch_norm, trains, tmp_path):
    attributes = f"<training_mode = {in_file}, momentum = 0.75>"
    node = f"y{', a, c' * in_file} = BatchNormalization {attributes} (x, s, b, mean, variance)"
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    proto = parse(f"(float[n,2] x) => (float[n,2] y) {{ {node} }}", s=ones, b=zeros, mean=zeros, variance=ones)
    trainer = bd.Trainer(bd.load(proto), bd.L1("y", None), bd.SGD(lr=0), outputs=["y"], batch_norm=batch_norm)
    x = normal(9, 2) * 3 + 1
    trainer.gradients({"x": x})
    np.testing.assert_allclose(trainer.step({"x": x})["y"], (x - x.mean(0)) / x.std(0) if trains else x, atol=1e-4)
    mean, variance = (0.25 * x.mean(0), 0.75 + 0.25 * x.var(0)) if trains else (zeros, ones)
    np.testing.assert_allclose(trainer.parameters["variance"], variance, rtol=1e-5)
    trainer.export(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    for y in (trainer.evaluate({"x": x})["y"], run_onnxruntime(tmp_path / "tuned.onnx", {"x": x})["y"]):
        np.testing.assert_allclose(y, (x - mean) / np.sqrt(variance), atol=1e-4)


def test_results_do_not_depend_on_the_thread_count():
    model, batch = perceptron(inputs=500, hidden=300, dropout=0.1), labelled(rows=700, inputs=500)
    trainers = [bd.Trainer(model, LOSS, threads=threads) for threads in (1, 2, 3)]
    for trainer in trainers:
        for _ in range(2):
            trainer.step(batch)
        assert_same(trainer.parameters, trainers[0].parameters)


def test_an_interrupt_leaves_whole_steps():
    model, batch = perceptron(inputs=300, hidden=300), labelled(rows=200, inputs=300)
    interrupted, steady = bd.Trainer(model, LOSS), bd.Trainer(model, LOSS)
    interrupted.step(batch)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for trial in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + 0.0003 * trial)
                while True:
                    interrupted.step(batch)
    finally:
        signal.signal(signal.SIGALRM, previous)
    for _ in range(interrupted.step_count):
        steady.step(batch)
    assert_same(interrupted.parameters, steady.parameters)


def test_a_product_whose_gradient_is_one_number_everywhere():
    model, x = bd.load(parse("(float[4,5] x) => (float[4,3] y) { y = MatMul(x, w) }", w=normal(5, 3))), normal(4, 5)
    gradient = bd.Trainer(model, lambda b: b.op.ReduceSum(b["y"])).gradients({"x": x})["w"]
    np.testing.assert_allclose(gradient, x.T @ np.ones((4, 3)), rtol=1e-5)
