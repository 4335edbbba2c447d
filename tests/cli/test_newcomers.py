"""What a user of transformers and PEFT tries first either works, or gets a message that leads on."""

import pytest

import benday as bd
from support.helpers import command, perceptron
from support.sample_files import lines
from support.text_models import checkpoint, reviews


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("targets", ["all-linear", ["all-linear"]])
def test_pefts_name_for_the_default_targets(targets):
    for model in (perceptron(), bd.load(checkpoint("LlamaForCausalLM"))):
        assert list(bd.lora(model, targets=targets).parameters) == list(bd.lora(model).parameters)


@pytest.mark.parametrize("flag", ["--learning_rate 1e-3", "--learning-rate=1e-3"])
def test_a_flag_of_transformers_names_ours(flag):
    done = command("train", "m", "a.csv", *flag.split())
    assert done.returncode == 2 and "nearest is --lr" in done.stderr


def test_an_argument_of_transformers_names_ours():
    job = bd.prepare(checkpoint("BertForMaskedLM"), [{"text": text, "label": label} for text, label in reviews(8)])
    with pytest.raises(bd.InputError, match="nearest is micro_batches"):
        bd.finetune(job, "out", gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    "row", [{"messages": [{"role": "user", "content": "film"}]}, {"instruction": "the", "input": "", "output": "film"}]
)
def test_conversations_without_a_task_show_the_command(row):
    lines([row] * 4, "a.jsonl")
    done = command("train", checkpoint("LlamaForCausalLM"), "a.jsonl")
    assert done.returncode == 2 and done.stderr.rstrip().endswith("benday train m a.jsonl --task chat")
