"""A checkpoint fits the same model however that is spelled, and no other."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.models.onnx import lora
from support.checkpoints import write_recorded
from support.helpers import normal, parse, perceptron
from support.resuming import save_as_version_1
from support.sample_files import measurements

LOOP = """(float[n,5] x) => (float[n,5] y) {{
    count = Constant<value = int64 {name}_count {{2}}>()
    {name} = MatMul(x, w)
    y = Loop(count, "", {name}) <body = body (int64 i, bool go, float[n,5] {name}_in) => (bool on, float[n,5] out) {{
        on = Identity(go)
        {name}_inner = LeakyRelu<alpha = {slope}>({name}_in)
        out = Sub({operands})
    }}>
}}"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_of(model):
    return bd.Trainer(model, bd.MSE(next(iter(model.outputs))))


def looping(name="h", slope=0.1, operands="{0}_inner, {0}"):
    return bd.load(parse(LOOP.format(name=name, slope=slope, operands=operands.format(name)), w=normal(5, 5)))


def test_the_names_of_intermediate_tensors_do_not_count():
    trainer_of(looping()).save("state")
    trainer_of(looping("other")).restore("state")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("change", "message"), [({"slope": 0.2}, "other settings"), ({"operands": "{0}, {0}_inner"}, "another model")]
)
def test_another_graph_is_refused(change, message, version):
    trainer_of(looping()).save("state")
    if version == 1:
        save_as_version_1("state", looping())
    with pytest.raises(bd.ModelError, match=message):
        trainer_of(looping(**change)).restore("state")


def test_the_spelling_of_adapters_does_not_count(monkeypatch):
    trainer_of(bd.lora(perceptron())).save("state")
    branch = lora._branch

    def with_identity(*arguments):
        *nodes, addition = branch(*arguments)
        base, change = addition.inputs
        copy = lora.NewNode("Identity", [change], f"{change}/copy")
        return [*nodes, copy, addition._replace(inputs=[base, copy.output])]

    monkeypatch.setattr(lora, "_branch", with_identity)
    trainer_of(bd.lora(perceptron())).restore("state")


def test_an_added_head_counts_by_its_settings_and_not_by_its_nodes(monkeypatch):
    def model_for(scale):
        measurements(Path("data.csv"), lambda x: scale * x[:, 0])
        return bd.prepare(perceptron(), "data.csv", task="regress").model

    (model := model_for(100)).save("prepared.onnx")
    trainer_of(model).save("state")
    trainer_of(bd.load("prepared.onnx")).restore("state")
    monkeypatch.setattr("benday.tasks.heads.onnx._mean_of_features", lambda x, *_: x.builder.op.Identity(x))
    trainer_of(model_for(100)).restore("state")
    with pytest.raises(bd.ModelError, match="another model"):
        trainer_of(model_for(200)).restore("state")
    builder = bd.Builder(model)
    with pytest.raises(bd.ModelError, match="another model"):
        trainer_of(builder.build(builder[next(iter(model.outputs))] * np.float32(2))).restore("state")


def test_a_pretrained_model_counts_by_what_decides_its_computation():
    def llama(folder, alpha=16, **changes):
        write_recorded(folder, "LlamaForCausalLM")
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return bd.lora(bd.load(folder), alpha=alpha)

    trainer_of(model := llama("first")).save("state")
    trainer_of(llama("renamed", transformers_version="9.9", use_cache=False, eos_token_id=7)).restore("state")
    with pytest.raises(bd.ModelError, match="another rms_norm_eps in its config"):
        trainer_of(llama("other", rms_norm_eps=0.25)).restore("state")
    with pytest.raises(bd.ModelError, match="alpha"):
        trainer_of(llama("scaled", alpha=3)).restore("state")
    save_as_version_1("state", model)
    trainer_of(model).restore("state")
