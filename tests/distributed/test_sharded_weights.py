"""Real MPI jobs. sharding_scenarios.py holds what each rank does and asserts."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import benday as bd
from benday.backends.executable import Transfer
from benday.distributed.collectives import GATHER, merged
from support import launching
from support.helpers import assert_same, deep_perceptron, labelled, perceptron, result_of
from support.sample_files import write_csv
from support.text_models import checkpoint, reviews

succeeds = partial(launching.succeeds, script="sharding_scenarios.py")
slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    "case", ["clipping", "lora", "qlora", "qlora_in_parts", "bfloat16", "parts", "tied", "filters"]
)
def test_three_ranks_with_uneven_batches_equal_one_process(case, tmp_path):
    succeeds(3, tmp_path, "equal_one_process", case)


@slow
@pytest.mark.parametrize(
    "scenario",
    [
        "long_vectors_go_in_pieces",
        "gradients_travel_during_the_backward_pass",
        "a_bad_batch_raises_everywhere",
        "ranks_whose_shapes_train_other_weights_refuse",
        "a_quantized_base_is_sharded",
        "gguf_blocks_are_sharded",
        "a_lost_disk_spoils_every_rank",
        "one_rank_may_read_and_export_alone",
    ],
)
def test_two_ranks(scenario, tmp_path):
    succeeds(2, tmp_path, scenario)


@slow
def test_no_rank_holds_the_whole_model(tmp_path):
    deep_perceptron(width=512, layers=32).save(tmp_path / "deep.onnx")
    succeeds(2, tmp_path, "no_rank_holds_the_whole_model")


@slow
def test_a_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    model, loss = deep_perceptron(np.float64, layers=1), bd.CrossEntropy("logits")
    alone, resumed = (bd.Trainer(model, loss, frozen="0.bias") for _ in range(2))
    alone.save(tmp_path / "state")
    for step, ranks in enumerate((3, 2)):
        batch = labelled(rows=13, seed=step, dtype=np.float64)
        batch["labels"][[0, 1, 2, 7]] = -100
        succeeds(ranks, tmp_path, "resumes", "state"), alone.step(batch)
    resumed.restore(tmp_path / "state")
    resumed.step(batch), alone.step(batch)
    assert_same(resumed.parameters, alone.parameters, atol=1e-10)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", "--task chat --lora 2 --format peft"),
        ("T5ForConditionalGeneration", "--task seq2seq --text prompt --label completion --format transformers"),
    ],
)
def test_a_job_writes_what_one_process_would(name, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint(name, decoder_start_token_id=4, dropout_rate=0)
    write_csv(Path("a.csv"), ["prompt", "completion"], [(text, text.split()[-1]) for text, _ in reviews(9)])
    one_step = "--batch-size 9 --epochs 1 --optimizer sgd --lr 0.1 --precision float32"
    line = f"train m a.csv {options} --validation a.csv {one_step} -o".split()
    alone = result_of(*line, "alone", cwd=tmp_path)
    done = launching.mpiexec(2, "-m", "benday", *line, "shared", "--replicas", "mpi", "--shard-weights", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["validation"]["loss"] == pytest.approx(alone["validation"]["loss"], rel=1e-4)
    assert_same(bd.load("shared").parameters, bd.load("alone").parameters, atol=1e-5)


def test_it_needs_replicas():
    with pytest.raises(bd.InputError, match="Give `replicas` too"):
        bd.Trainer(perceptron(), bd.CrossEntropy("logits"), shard_weights=True)


@given(st.lists(st.lists(st.lists(st.integers(0, 4), max_size=6), min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_merged_sequence_has_each_rank_s_gathers_between_the_same_collectives(ranks):
    def transfer(kind, number):
        return Transfer(kind, np.dtype(np.float32), 0, 8, (number,))

    def sequence(runs):
        parts = ([*(transfer(GATHER, n) for n in run), transfer("AllReduce", at)] for at, run in enumerate(runs))
        return [each for part in parts for each in part]

    found = merged(list(map(sequence, ranks)))
    assert [each.subject for each in found if each.kind != GATHER] == [(0,), (1,), (2,)]
    for runs in ranks:
        rest = iter(found)
        assert all(each in rest for each in sequence(runs))
    assert merged([sequence(ranks[0])] * 3) == sequence(ranks[0])
