"""Each architecture against transformers' answers, which tests/support/oracles/pretrained.py records."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import benday as bd
from benday.models.pretrained.layers import RelativePositionBias
from benday.models.pretrained.multimodal import text_config_of
from benday.models.pretrained.registry import all_architectures, kind_of, model_type_of
from benday.runtime.compiling.probing import types_in
from support.checkpoints import (
    STEPS,
    batch_for,
    direction_for,
    greedy_tokens,
    prompts_in,
    recorded,
    sketch,
    trainer_for,
    write_recorded,
)
from support.helpers import assert_same, run_onnxruntime
from support.vision import CHAT_MODELS, DUAL_MODELS

QUICK = ("RobertaForSequenceClassification", "Gemma3ForCausalLM", "T5ForConditionalGeneration gated")


def test_every_class_of_every_architecture_has_answers():
    cases = [*recorded().values(), *CHAT_MODELS.values(), *DUAL_MODELS.values()]

    def covered(architecture):
        configs = (text_config_of(each["config"]) for each in cases)
        own = [each for each in configs if all_architectures()[model_type_of(each)] is architecture]
        return {kind_of(each) for each in own}

    for model_type, architecture in all_architectures().items():
        kinds = set(architecture.classes(model_type).values())
        assert covered(architecture) == kinds - ({"base"} if model_type == "timm_wrapper" else set()), model_type


def cases(names):
    """The last case of each architecture always runs. The others are a sweep."""
    always = {recorded()[name]["config"].get("model_type"): name for name in names}.values()
    return [
        pytest.param(
            name, marks=[] if name in QUICK else [pytest.mark.slow, *[pytest.mark.sweep] * (name not in always)]
        )
        for name in names
    ]


@pytest.mark.parametrize("name", cases(list(recorded())))
def test_outputs_and_two_steps(name, tmp_path):
    case, model = recorded()[name], bd.load(write_recorded(tmp_path, name))
    batch, output = batch_for(case["config"], model.inputs), next(iter(model.outputs))
    direction = direction_for(batch, case["output"].shape)
    trainer, is_real = trainer_for(model, direction), direction != 0
    np.testing.assert_allclose(trainer.evaluate(batch)[output][is_real], case["output"][is_real], 1e-4, 1e-4)
    for _ in range(STEPS):
        trainer.step(batch)
    trainer.export(tmp_path / "tuned", format="transformers")
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "tuned"))
    assert {key: list(each.shape) for key, each in after.items()} == case["shapes"]
    for key in before.keys() - {*case["changed"], *trainer.parameters}:  # such as a multimodal model's other towers
        assert "tracked" in key or after[key].tobytes() == before[key].tobytes(), key
    found = np.array([sketch(key, after[key] - before[key]) for key in case["changed"]])
    sizes = np.maximum(case["changes"][:, :1], case["changes"][:, 0].max() / 100)
    np.testing.assert_allclose(found / sizes, case["changes"] / sizes, atol=1e-3)
    if not model.pretrained.towers and not model.expert_counts:
        assert set(model.parameters) <= set(case["shapes"])

    trainer.export(tmp_path / "tuned.onnx")
    expected = trainer.evaluate(batch)[output]
    np.testing.assert_allclose(
        run_onnxruntime(tmp_path / "tuned.onnx", batch)[output][is_real], expected[is_real], 1e-3, 1e-4
    )
    assert_same(bd.load(tmp_path / "tuned").parameters, trainer.parameters)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in recorded().items() if "tokens" in case])
@pytest.mark.sweep
def test_greedy_tokens(name, tmp_path):
    case, model = recorded()[name], bd.load(write_recorded(tmp_path, name))
    assert greedy_tokens(model, prompts_in(batch_for(case["config"], model.inputs)), start=2) == case["tokens"]


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("MistralForCausalLM", {"RecognizeAttention": 2, "GroupHeads": 2, "RecognizeRMSNorm": 5, "RecognizeSilu": 2}),
        ("ModernBertModel", {"RecognizeAttention": 3}),
        ("T5Model", {"RecognizeAttention": 4}),
    ],
)
def test_the_layers_of_an_onnx_export_become_whole_ops_again(name, ops, tmp_path):
    bd.load(write_recorded(tmp_path, name)).save(tmp_path / "saved.onnx")
    model = bd.load(tmp_path / "saved.onnx")
    applied = bd.Runner(model).plan({each: np.ones((2, 64), int) for each in model.inputs}).applied
    assert {key: applied[key] for key in ops} == ops


@pytest.mark.parametrize(
    ("both_ways", "edges"),
    [
        (True, [-90, -63, -45, -31, -22, -15, -11, *range(-7, 9), 12, 16, 23, 32, 46, 64, 91]),
        (False, [-112, -98, -86, -76, -66, -58, -51, -45, -39, -34, -30, -26, -23, -20, -18, *range(-15, 1)]),
    ],
)
def test_buckets_of_distance_change_where_transformers_do(both_ways, edges):
    offsets, buckets = np.arange(-128, 129), RelativePositionBias(32, 1, 32, 128, both_ways).bucket_of_offset
    assert offsets[1:][np.diff(buckets) != 0].tolist() == edges


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("BertModel", "attention_probs_dropout_prob"),
        pytest.param("BartModel", "encoder_layerdrop", marks=pytest.mark.slow),
        pytest.param("Dinov2Model", "drop_path_rate", marks=pytest.mark.slow),
    ],
)
def test_dropout_is_for_training_alone_also_in_a_saved_model(name, key, tmp_path):
    case = recorded()[name]
    bd.load(write_recorded(tmp_path, name, **{key: 0.5})).save(tmp_path / "saved.onnx")
    model = bd.load(tmp_path / "saved.onnx")
    batch = batch_for(case["config"], model.inputs)
    direction = direction_for(batch, case["output"].shape)
    trainer = trainer_for(model, direction)
    trainer.optimizer.lr = 0
    assert len({float(trainer.step(batch)["loss"]) for _ in range(8)}) > 1
    for results in (bd.Runner(model).run(batch), run_onnxruntime(tmp_path / "saved.onnx", batch)):
        np.testing.assert_allclose(results["last_hidden_state"] * direction, case["output"] * direction, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("BertModel", {"model_type": "mamba"}, "'mamba', and Benday builds bart, bert, .* ONNX"),
        ("BertModel", {"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice.*BertForMaskedLM"),
        ("BertModel", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("BertModel", {"auto_map": {"AutoModel": "modeling.Own"}}, "auto_map.*never runs"),
        ("BertModel", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("BertModel", {"hidden_act": "xielu"}, "activation 'xielu'"),
        ("BertModel", {"hidden_size": "16"}, "hidden_size"),
        ("BertModel", {"hidden_size": None}, r"shape \[23, None\].*Fix its config.json"),
        ("BertModel", {"num_attention_heads": 3}, "num_attention_heads = 3"),
        ("BertModel", {"hidden_dropout_prob": 1}, "dropout of 1"),
        ("BertModel", {"num_hidden_layers": 10**9}, r"'encoder.layer.2.attention.self.query.weight' is missing"),
        (
            "BertModel",
            {"intermediate_size": 7},
            r"'encoder.layer.0.intermediate.dense.weight' has the shape \[24, 16\]",
        ),
        ("BertModel", {"architectures": ["BertForTokenClassification"]}, "'classifier.weight' is missing"),
        ("GPT2Model", {"num_attention_heads": 4}, "num_attention_heads"),
        ("GPT2Model", {"n_layer": -1}, "n_layer"),
        ("GPT2Model", {"add_cross_attention": True}, "add_cross_attention"),
        ("LlamaModel", {"quantization_config": {"quant_method": "gptq"}}, "quantized by 'gptq'.*base_bits=4.*GGUF"),
        ("Phi3Model", {"auto_map": {"AutoModel": "modeling_other.Phi3Model"}}, "auto_map.*never runs"),
        ("Phi3Model", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type 'yarn' for Phi-3"),
        ("Phi3Model", {"partial_rotary_factor": 0.4}, "partial_rotary_factor = 0.4"),
        ("GraniteForCausalLM", {"logits_scaling": 0}, "logits_scaling"),
        ("LlamaModel", {"rope_scaling": {"rope_type": "mrope"}}, "rope_type 'mrope'"),
        ("LlamaModel", {"rope_parameters": {"rope_type": "linear", "factor": 2, "beta": 1}}, "beta"),
        ("LlamaModel", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("LlamaModel", {"is_causal": False}, "is_causal"),
        ("Qwen3Model", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("BartModel", {"normalize_before": True}, "normalize_before"),
        ("TimmWrapperForImageClassification resnet18", {"architecture": "resnet50_gn"}, "resnet50_gn"),
        ("TimmWrapperForImageClassification resnet18", {"model_args": {"output_stride": 8}}, "output_stride"),
    ],
)
def test_what_would_change_the_numbers_is_refused_by_name(name, settings, message, tmp_path):
    with pytest.raises(bd.ModelError, match=message):
        bd.load(write_recorded(tmp_path, name, **settings))


@pytest.mark.slow
def test_a_real_checkpoint_with_only_a_word_list_gives_transformers_scores(tmp_path):
    (path := tmp_path / "a.txt").write_text("A Film of modest charms.")
    found = bd.predict("hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english/model.safetensors", path)
    assert found["score_NEGATIVE"] == pytest.approx([1.16881e-4], rel=1e-3)


@pytest.mark.slow
def test_each_takes_a_batch_without_rows_as_a_rank_may_get(tmp_path):
    for name, case in recorded().items():
        model = bd.load(write_recorded(tmp_path / name, name))
        batch = {key: each[:0] for key, each in batch_for(case["config"], model.inputs).items()}
        output = next(iter(model.outputs))
        assert types_in(model, batch, [output])[output].shape == (0, *case["output"].shape[1:]), name
