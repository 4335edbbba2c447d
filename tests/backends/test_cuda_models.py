"""The op table, the random graphs and the models: on the card against the CPU, and under NVRTC."""

from contextlib import nullcontext

import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.cli.demo import small_network
from benday.cli.groups import OPTIMIZERS
from benday.importer.support import INTEGER_OPS
from support import SUPPORT, checkpoints
from support.cuda.checks import (
    ARCHITECTURES,
    assert_as_on_cpu,
    assert_compiles,
    small_products_in_the_library,
    with_gradients,
)
from support.helpers import labelled, normal, perceptron, tied_model
from support.internals import engine_of
from support.op_table import CASES, instantiate
from support.random_graphs import LARGE, SMALL, build, stepped

pytestmark = pytest.mark.usefixtures("card")
SLOW, LOSS = pytest.mark.slow, bd.CrossEntropy("logits")
#: For small float32 models. Each kind of kernel, and a full-sized step, is compiled for the older cards too.
NEWEST = ARCHITECTURES[-1:]


@SLOW
@pytest.mark.parametrize("case", CASES, ids=[f"{case.op}-{number}" for number, case in enumerate(CASES)])
@pytest.mark.sweep
def test_op(case):
    proto, batch = instantiate(case, np.float32, rows=3)
    model, trains = bd.load(proto), case.op.rpartition(".")[2] not in INTEGER_OPS
    work = with_gradients(model, batch) if trains else lambda device: bd.Runner(model, device=device).run(batch)
    assert_compiles(assert_as_on_cpu(work, 5e-5))


@pytest.mark.parametrize("number", [pytest.param(each, marks=[SLOW] * (each > 1)) for each in range(24)])
@pytest.mark.sweep
def test_random_graph(number):
    graph, model, outputs = build([7, number], LARGE if number % 2 else SMALL)
    with small_products_in_the_library() if number % 3 else nullcontext():
        assert_as_on_cpu(lambda device: stepped(graph, model, outputs, device=device), 1e-9)


def training(make, batch, steps=2):
    def work(device):
        trainer = make(device)
        return {"losses": np.array([trainer.step(batch)["loss"] for _ in range(steps)])} | dict(trainer.parameters)

    return work


#: One of each family of blocks. `pytest --on-cuda tests/models` has them all.
CHECKPOINTS = ("RobertaForSequenceClassification", "Gemma3ForCausalLM", "T5ForConditionalGeneration gated")
CHECKPOINTS += ("Qwen3_5MoeForCausalLM", "Gemma2ForCausalLM", "DebertaV2ForMaskedLM convolution")


@SLOW
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.sweep
def test_checkpoint(name, tmp_path):
    case, model = checkpoints.recorded()[name], bd.load(checkpoints.write_recorded(tmp_path, name))
    batch = checkpoints.batch_for(case["config"], model.inputs)
    direction = checkpoints.direction_for(batch, case["output"].shape)
    work = training(lambda device: checkpoints.trainer_for(model, direction, device=device), batch)
    assert_compiles(assert_as_on_cpu(work, 1e-4), NEWEST)


@SLOW
@pytest.mark.parametrize("name", ["decoder_dynamo", "residual", "recurrent"])
def test_export(name):
    record, model = np.load(SUPPORT / f"recorded/{name}.npz"), bd.load(SUPPORT / f"recorded/{name}.onnx")
    batch = {"x": record["x0"], "labels": record["labels0"]}
    work = training(lambda device: bd.Trainer(model, LOSS, bd.SGD(lr=0.05), device=device), batch)
    assert_compiles(assert_as_on_cpu(work, 1e-4), NEWEST)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adamw", {"clip_norm": 0.1, "micro_batches": 2, "loss_scale": "dynamic"}),
        *(pytest.param(each, {}, marks=SLOW) for each in OPTIMIZERS),
    ],
)
@pytest.mark.sweep
def test_optimizer(optimizer, options):
    def make(device):
        return bd.Trainer(perceptron(dropout=0.25), LOSS, OPTIMIZERS[optimizer](lr=0.01), device=device, **options)

    assert_compiles(assert_as_on_cpu(training(make, labelled(), steps=3)), NEWEST)


@SLOW
def test_lora_within_a_memory_limit():
    model, ids = bd.lora(small_bert(layers=2), rank=4), np.arange(4 * 40).reshape(4, 40) % 50
    batch = {"input_ids": ids, "labels": ids}
    plan = bd.Trainer(model, LOSS, bd.SGD(lr=0.1), device="cuda").plan(batch)
    limit = plan.total_bytes - plan.arena_bytes // 8

    def make(device):
        return bd.Trainer(model, LOSS, bd.SGD(lr=0.1), device=device, memory_limit=limit if device == "cuda" else None)

    images = assert_as_on_cpu(training(make, batch))
    assert images[0].total_bytes <= limit
    assert_compiles(images, NEWEST)


@SLOW
def test_a_head_in_chunks_stops_after_the_last_that_counts():
    ids = np.arange(3 * 30).reshape(3, 30) % 41
    batch = {"ids": ids, "labels": np.where(ids % 4, -100, ids)}
    with small_products_in_the_library(fewest_head_logits=1, fewest_head_chunk_rows=8, most_head_chunk_rows=16):
        assert bd.Trainer(tied_model(41, 12), LOSS, device="cuda").plan(batch).applied["ChunkOutputHead"]
        assert_as_on_cpu(
            training(lambda device: bd.Trainer(tied_model(41, 12), LOSS, bd.SGD(lr=1), device=device), batch)
        )


@SLOW
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["transformer", "convolutions"])
def test_the_kernels_of_a_full_sized_step_compile(name, precision, emulated):
    """Large shapes choose other tiles and teams than those that the host can run in good time."""
    ids = np.zeros((32, 256), np.int64)
    model, batch = small_bert(layers=1, width=512, heads=8, longest=256), {"input_ids": ids, "labels": ids}
    if name == "convolutions":
        model, batch = small_network(0), {"images": normal(8192, 1, 8, 8), "labels": ids.ravel()}
    trainer = bd.Trainer(model, LOSS, device="cuda", precision=precision)
    assert_compiles([trainer.plan(batch)._executable])
    assert engine_of(trainer).arena.size == 0
