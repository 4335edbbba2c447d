"""Run under mpiexec by test_sharded_weights.py: python sharding_scenarios.py FOLDER SCENARIO [ARGUMENT]"""

import sys
import tracemalloc
import warnings

import numpy as np
import pytest

import benday as bd
from benday.cli.demo import small_network
from benday.distributed import communication_thread
from support.gguf_files import lora_on_gguf, token_batch
from support.helpers import assert_same, deep_perceptron, labelled, normal, parse, perceptron, tied_model
from support.internals import engine_of
from support.replica_scenarios import FOLDER, LOSS, WORLD, own, whole_batch

NOTHING_BUT_THE_LAST = [0] * (WORLD.size - 1)


def sharded(model, *arguments, **options):
    return bd.Trainer(model, LOSS, *arguments, replicas=WORLD, shard_weights=True, **options)


def in_float32(seed):
    return (batch := whole_batch(seed)) | {"x": batch["x"].astype(np.float32)}


def tokens(seed):
    return dict(zip(("ids", "labels"), np.random.default_rng(seed).integers(0, 901, (2, 13, 3)), strict=True))


def images(seed):
    return {"images": normal(13, 1, 8, 8, seed=seed), "labels": np.arange(13) % 10}


def qlora():
    return bd.lora(bd.quantize(deep_perceptron(width=272), bits=4), rank=3)


#: The model, its batches, the optimizer, the options and the tolerance.
CASES = {
    "clipping": lambda: (deep_perceptron(np.float64), whole_batch, bd.AdamW(lr=0.01), {"clip_norm": 0.1}, 1e-10),
    "lora": lambda: (bd.lora(deep_perceptron(), rank=3), in_float32, bd.SGD(lr=0.1, momentum=0.9), {}, 1e-5),
    "qlora": lambda: (qlora(), in_float32, bd.SGD(lr=0.1, momentum=0.9), {}, 1e-5),
    "qlora_in_parts": lambda: (qlora(), in_float32, bd.SGD(lr=0.1, momentum=0.9), {"micro_batches": 2}, 1e-5),
    "bfloat16": lambda: (deep_perceptron(), in_float32, bd.SGD(lr=0.03, momentum=0.9), {"precision": "bfloat16"}, 2e-3),
    "parts": lambda: (
        deep_perceptron(np.float64),
        whole_batch,
        bd.Lamb(lr=0.01, weight_decay=0.1),
        {"micro_batches": 3, "loss_scale": "dynamic", "frozen": "2.*", "offload": FOLDER},
        1e-10,
    ),
    "tied": lambda: (tied_model(901, 83), tokens, bd.SGD(lr=0.5, momentum=0.9), {}, 1e-5),
    "filters": lambda: (small_network(0), images, bd.SGD(lr=0.1), {"batch_norm": "frozen"}, None),
}


def equal_one_process(case):
    model, batch, optimizer, options, tolerance = CASES[case]()
    alone, trainer = bd.Trainer(model, LOSS, optimizer, **options), sharded(model, optimizer, **options)
    logits = trainer.evaluate({name: each[:2] for name, each in batch(0).items() if name != "labels"})
    np.testing.assert_allclose(logits["logits"], alone.evaluate(batch(0))["logits"][:2], atol=10 * (tolerance or 1e-6))
    assert_same(trainer.parameters, alone.parameters)
    if tolerance is None:  # ranks draw their own dropout masks
        return
    found = [trainer.step(own(batch(0)))["loss"], trainer.step(own(batch(1), NOTHING_BUT_THE_LAST))["loss"]]
    found += list(trainer.steps([own(batch(step)) for step in (2, 3)])["loss"])
    np.testing.assert_allclose(found, [alone.step(batch(step))["loss"] for step in range(4)], rtol=10 * tolerance)
    assert_same(trainer.parameters, alone.parameters, atol=tolerance)
    moved = max(np.abs(each - model.parameters[name]).max() for name, each in alone.parameters.items())
    assert moved > 10 * tolerance
    held, whole = (engine_of(each).store.layout.total_bytes for each in (trainer, alone))
    assert held < {2: 0.55, 3: 0.4}[WORLD.size] * whole
    if case == "clipping":
        assert_same(trainer.gradients(own(batch(0))), alone.gradients(batch(0)), atol=tolerance)


def long_vectors_go_in_pieces():
    communication_thread.ELEMENTS_PER_MESSAGE = 30_000  # so large that a copy which is freed too early is unmapped
    model = deep_perceptron(np.float64, layers=1)
    (alone := bd.Trainer(model, LOSS)).step(whole_batch())
    for options in ({}, {"shard_optimizer": True}, {"shard_weights": True}):
        (trainer := bd.Trainer(model, LOSS, replicas=WORLD, **options)).step(own(whole_batch()))
        assert_same(trainer.parameters, alone.parameters, atol=1e-10)


def a_bad_batch_raises_everywhere():
    model = deep_perceptron(np.float64)
    alone, trainer, good = bd.Trainer(model, LOSS), sharded(model), own(whole_batch())
    for bad in ({"labels": good["labels"] * 0 + 9}, {"x": [1]}, {"x": good["x"] * np.nan}):
        with pytest.raises((bd.InputError, bd.NonFiniteError)):
            trainer.step(good | bad if WORLD.rank == 1 else good)
    with pytest.raises(bd.InputError, match="batch 1 of 3"):
        trainer.steps([good, good | {"labels": good["labels"] * 0 + 9 * WORLD.rank}, good])
    with pytest.raises(bd.InputError, match="same calls"):
        (trainer.step if WORLD.rank else trainer.evaluate)(good)
    trainer.step(good), alone.step(whole_batch()), alone.step(whole_batch())
    assert_same(trainer.parameters, alone.parameters, atol=1e-10)


def ranks_whose_shapes_train_other_weights_refuse():
    text = """(float[n,3] x) => (float[n,3] logits) {
        rows = Shape <end = 1> (x)  is_one = Equal(rows, one)  y = Mul(x, w)
        logits = If(is_one) <then_branch = a () => (u) { u = Identity(y) },
                             else_branch = b () => (v) { v = Add(y, bias) }> }"""
    model = bd.load(parse(text, one=[1], w=normal(3), bias=normal(3)))
    trainer = bd.Trainer(model, LOSS, replicas=WORLD, trainable=["w", "bias"])
    with pytest.raises(bd.InputError, match="shapes put to use"):
        trainer.step(labelled(rows=1 + WORLD.rank, inputs=3))


def gguf_blocks_are_sharded():
    model, batch = lora_on_gguf(), token_batch()
    trainer, alone = sharded(model, bd.SGD(lr=0.1)), bd.Trainer(model, LOSS, bd.SGD(lr=0.1))
    rows = {name: array[WORLD.rank :: WORLD.size] for name, array in batch.items()}
    assert trainer.plan(rows).applied["ReadBlocks"] == alone.plan(batch).applied["ReadBlocks"] > 0
    assert trainer.plan(rows).state_bytes < 0.55 * alone.plan(batch).state_bytes
    for _ in range(2):
        trainer.step(rows)
        alone.step(batch)
    assert_same(trainer.parameters, alone.parameters, atol=1e-5)


def a_quantized_base_is_sharded():
    model, batch = qlora(), in_float32(0)
    with warnings.catch_warnings(action="error"):
        trainer = sharded(model, bd.SGD(lr=0.1))
    alone = bd.Trainer(model, LOSS, bd.SGD(lr=0.1))
    assert trainer.plan(own(batch)).applied["ReadBlocks"] == alone.plan(batch).applied["ReadBlocks"] > 0
    assert trainer.plan(own(batch)).state_bytes < 0.55 * alone.plan(batch).state_bytes
    trainer.step(own(batch))
    trainer.save(FOLDER / "state")
    trainer.export(FOLDER / "tuned.onnx")
    trainer.export_c(FOLDER / "c", batch)
    for state in ("state", "c/model.state"):
        alone.restore(FOLDER / state)
        assert_same(alone.parameters, trainer.parameters)
    exported = bd.Runner(bd.load(FOLDER / "tuned.onnx")).run({"x": batch["x"]})
    np.testing.assert_allclose(exported["logits"], alone.evaluate(batch)["logits"], atol=1e-5)


def a_lost_disk_spoils_every_rank():
    for options in ({}, {"shard_optimizer": True}, {"shard_weights": True}):
        trainer = bd.Trainer(perceptron(), LOSS, replicas=WORLD, offload=FOLDER, **options)
        trainer.step(labelled()), trainer.save(FOLDER / "state")
        before = dict(trainer.parameters)
        for call in (trainer.step, lambda batch: trainer.steps([batch] * 3)):  # noqa: B023
            if WORLD.rank == 1:
                engine_of(trainer).store.file._file.truncate(0)
            with pytest.raises(bd.Error, match="cut short"):
                call(labelled())
            for use in (trainer.save, trainer.export):
                with pytest.raises(bd.Error, match="failed half way"):
                    use(FOLDER / "corrupted.onnx")
            trainer.restore(FOLDER / "state")
            assert_same(trainer.parameters, before)
    assert not (FOLDER / "corrupted.onnx").exists()


def one_rank_may_read_and_export_alone():
    trainer = sharded(perceptron(), frozen="first.bias")
    for name in ("first.bias", "first.weight"):
        for _ in range(3 * (WORLD.rank == 0)):  # so the others come to their assignment long before
            trainer.parameters[name]
        trainer.parameters[name] = trainer.parameters[name][::-1] * 2
        np.testing.assert_array_equal(trainer.parameters[name], perceptron().parameters[name][::-1] * 2)
    trainer.step(labelled())
    trainer.export_c(FOLDER / "c", labelled())
    expected = dict(trainer.parameters)
    if WORLD.rank == 0:
        trainer.export(FOLDER / "alone.onnx")
        assert_same(bd.load(FOLDER / "alone.onnx").parameters, expected)
        (single := bd.Trainer(bd.load(FOLDER / "alone.onnx"), LOSS, frozen="first.bias")).restore(
            FOLDER / "c/model.state"
        )
        assert_same(single.parameters, expected)


def no_rank_holds_the_whole_model():
    model, batch = bd.load(FOLDER / "deep.onnx"), labelled()
    weights = sum(each.nbytes for each in model.parameters.values())
    tracemalloc.start()
    trainer = sharded(model)
    plan = trainer.plan(batch)
    assert plan.arena_bytes < (1 / WORLD.size + 0.25) * weights  # its share of the gradients, and a few buckets
    for use in (trainer.save, trainer.restore, trainer.export):
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        use(FOLDER / ("out.onnx" if use == trainer.export else "state"))
        assert tracemalloc.get_traced_memory()[1] - before < 0.4 * weights, use


def gradients_travel_during_the_backward_pass():
    def carries_gradients(op):
        return op.type in ("AllReduce", "ReduceScatter") and "subject" in op.attributes

    for options in ({}, {"shard_optimizer": True}, {"shard_weights": True}):
        plan = bd.Trainer(deep_perceptron(), LOSS, replicas=WORLD, **options).plan(labelled())
        entries, beside = plan._schedule.entries, []
        for start, entry in enumerate(entries):
            if entry.kind == "collective" and carries_gradients(entry.nodes[0].op):
                end = next(at for at, each in enumerate(entries) if each.awaited is entry.nodes[0])
                ops = (node.op for each in entries[start:end] if each.kind == "kernel" for node in each.nodes)
                beside.append(any(op.scope.phase == "backward" and op.type == "Einsum" for op in ops))
        assert beside == [True, True, True, False], (options, beside)  # nothing is left to do beside the last


def resumes(name):
    trainer = sharded(deep_perceptron(np.float64, layers=1), frozen="0.bias")
    trainer.restore(FOLDER / name)
    trainer.step(own(whole_batch(trainer.step_count)))
    trainer.save(FOLDER / name)


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:])
    print("done")
