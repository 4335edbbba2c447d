"""The options of `train` on the command line, in a config file and in Python, and the help that lists them."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import typer

import benday as bd
from benday.cli import app
from support.helpers import assert_same, command, labelled, perceptron, result_of

CONFIG = """
model = "m.onnx"
data = "data.npz"
steps = 3
batch_size = 16
optimizer = "sgd"
momentum = 0.5
weight-decay = 0.1
lr = 0.2
schedule = "cosine"
frozen = "first.bias"
disable = ["Fuse"]
no-checkpoint = true
seed = 4
"""
FLAGS = (
    "m.onnx data.npz --batch-size 16 --optimizer sgd --momentum 0.5 --weight-decay 0.1 --lr 0.2 --schedule cosine "
    "--frozen first.bias --disable Fuse"
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron().save("m.onnx")
    np.savez("data.npz", **labelled(64))
    Path("a.toml").write_text(CONFIG)


def trained(line):
    result_of("train", *line.split(), "-o", "out.onnx", cwd=".")
    return bd.load("out.onnx").parameters


def test_every_flag_of_train_is_an_argument_in_python():
    """A flag that starts with --no is the argument False, and `finetune` returns what --json prints."""
    flags = [max(option.opts, key=len) for option in typer.main.get_command(app).commands["train"].params]
    names = {flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in flags} - {"json"}
    functions = bd.prepare, bd.finetune, bd.Trainer  # `finetune` passes its other arguments on to `Trainer`
    assert not names - {name for function in functions for name in inspect.signature(function).parameters}


def test_flags_a_config_file_and_arguments_give_one_model():
    expected = trained(f"{FLAGS} --steps 3 --seed 4")
    assert_same(trained("--config a.toml"), expected)
    options = {"steps": 3, "batch_size": 16, "optimizer": "sgd", "momentum": 0.5, "weight_decay": 0.1, "lr": 0.2}
    options |= {"schedule": "cosine", "frozen": "first.bias", "patterns": "default", "disable": ["Fuse"]}
    for job, given in (
        (bd.prepare("m.onnx", "data.npz", seed=4), options),
        (bd.prepare(config="a.toml"), {}),
        (bd.prepare("m.onnx", "data.npz", seed=4), {"config": "a.toml"}),
    ):
        bd.finetune(job, "python.onnx", **given)
        assert_same(bd.load("python.onnx").parameters, expected)


def test_what_is_given_wins_over_the_config_file_even_if_it_is_the_default():
    expected = trained(f"{FLAGS} --steps 2")
    assert_same(trained("--config a.toml --steps 2 --seed 0 --checkpoint state"), expected)
    assert Path("state").exists()
    bd.finetune(bd.prepare(config="a.toml", seed=0), "python.onnx", steps=2)
    assert_same(bd.load("python.onnx").parameters, expected)


def test_finetune_refuses_a_config_file_that_prepare_should_have_had():
    with pytest.raises(bd.InputError, match="sets seed, which is an argument of prepare"):
        bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", config="a.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epocs = 2", "no option.*epochs"),
        ("epochs = 1.5", "epochs"),
        ("epochs = [1, 2]", "epochs"),
        ("epochs = true", "epochs"),
        ("shard-weights = 'maybe'", "shard.weights"),
        ("epochs: 2", "is not TOML"),
        ("batch-size = 2\nbatch_size = 4", "twice"),
        ("[training]\nepochs = 2", "training"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_config_file_is_refused(content, message):
    if content:
        Path("bad.toml").write_text(content)
    done = command("train", "m.onnx", "data.npz", "--config", "bad.toml")
    assert done.returncode == 2 and re.search(message, done.stderr), done.stderr
    with pytest.raises(bd.InputError, match=message):
        bd.finetune(bd.prepare("m.onnx", "data.npz", config="bad.toml"), "out.onnx")


def test_help_lists_the_common_options_first_and_the_others_in_sections():
    text = command("train", "--help").stdout
    order = [
        "\nOptions:",
        "\n  --task",
        "\n  --lora ",
        "\nOptimization:",
        "\n  --warmup",
        "\nThe compiler:",
        "\n  --enable",
    ]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "write hf://HuggingFaceTB/SmolLM2-135M."),
        ("Qwen/Qwen2.5-0.5B", "write hf://Qwen/Qwen2.5-0.5B."),
        ("gpt2", "write hf://OWNER/gpt2."),
        ("https://huggingface.co/Qwen/Qwen3-0.6B/tree/main", "write hf://Qwen/Qwen3-0.6B."),
        ("weights.pt", "torch.onnx.export"),
        ("out.checkpoint", "--checkpoint out.checkpoint"),
        ("state.safetensors", "--checkpoint state.safetensors"),
    ],
)
def test_each_command_says_what_to_do_with_what_is_no_model(model, advice):
    Path("weights.pt").write_bytes(b"PK\x03\x04" + bytes(60))
    if model in advice and "checkpoint" in advice:
        bd.Trainer(perceptron(), bd.CrossEntropy("logits")).save(model)
    lines = ["train data.npz", "evaluate data.npz", "run data.npz -o a.npz", "generate hello", "inspect", "plan"]
    for line in (*lines, "export -o a.onnx", "export-c -o library"):
        name, *rest = line.split()
        done = command(name, model, *rest)
        assert done.returncode == 2 and advice in done.stderr, (line, done.stderr)
