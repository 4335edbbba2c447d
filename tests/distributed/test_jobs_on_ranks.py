"""A job draws the same batches on any number of ranks."""

import json
from pathlib import Path

import pytest

from support.checkpoints import write_recorded
from support.helpers import result_of
from support.launching import mpiexec
from support.sample_files import lines
from support.text_models import WORDS, save_tokenizer

pytestmark = pytest.mark.slow
LENGTHS = [20, 21, 6, 29, 4, 20, 3, 15, 15, 21, 7, 32, 5, 22, 21, 9, 11, 11, 19, 19, 5]
TEXTS = [" ".join(WORDS[5 + (row + place) % 13] for place in range(length)) for row, length in enumerate(LENGTHS)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(Path(write_recorded("m", "LlamaForCausalLM"), "tokenizer.json"))


def on_two_ranks(line):
    done = mpiexec(2, "-m", "benday", *line.split(), "--replicas", "mpi", "--threads", 1, "--json", "-o", "two.onnx")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_two_ranks_have_the_losses_of_one_process():
    lines({"text": text, "label": row % 2} for row, text in enumerate(TEXTS))
    line = "train m a.jsonl --validation 0 --batch-size 8 --steps 6 --lr 1e-2"
    alone = result_of(*line.split(), "-o", "one.onnx", cwd=".")
    assert on_two_ranks(line)["loss"] == pytest.approx(alone["loss"], rel=1e-4)


def test_embed_validates_a_last_batch_with_fewer_rows_than_ranks():
    lines({"anchor": first, "positive": second} for first, second in zip(TEXTS[:9], TEXTS[9:], strict=False))
    line = "train m a.jsonl --task embed --validation a.jsonl --batch-size 8 --steps 1"
    alone = result_of(*line.split(), "-o", "one.onnx", cwd=".")
    assert on_two_ranks(line)["validation_before"]["mrr"] == pytest.approx(alone["validation_before"]["mrr"])
