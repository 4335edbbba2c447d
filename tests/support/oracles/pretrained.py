"""Holds each architecture to transformers: outputs, greedy tokens, two steps, and each way out and back in.

--real compares the hub's checkpoints instead, and --record writes the answers that the tests hold Benday to.
"""

import argparse
import importlib.util
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import torch
import transformers as hf
from pretrained_cases import CASES
from safetensors.numpy import load_file

import benday as bd

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import checkpoints as tiny

TOLERANCE = 1e-3
WEIGHT_NORM = "parametrizations.weight.original"
REAL = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "FacebookAI/xlm-roberta-base": "XLMRobertaForMaskedLM",
    "sentence-transformers/all-mpnet-base-v2": "MPNetModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "BertForSequenceClassification",
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "GraniteMoeForCausalLM",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "google/flan-t5-small": "T5ForConditionalGeneration",
    "facebook/bart-large-mnli": "BartForSequenceClassification",
    "microsoft/resnet-50": "ResNetForImageClassification",
    "timm/resnet18.a1_in1k": "TimmWrapperForImageClassification",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "facebook/dinov2-small": "Dinov2Model",
}


def error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def opened(kind, source):
    config = json.loads((source / "config.json").read_text())
    eager = {"attn_implementation": "eager"} if config.get("model_type") == "gemma2" else {}  # the others have no cap
    if "experts" in json.dumps(config):  # their grouped product takes only some sizes
        eager["experts_implementation"] = "eager"
    module, facts = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **eager)
    assert not any(facts.values()), facts
    for name, layer in module.named_modules():
        is_of_whisper = config.get("model_type") == "whisper" and name.endswith("encoder.embed_positions")
        if is_of_whisper or "Sinusoidal" in type(layer).__name__:  # it is built frozen, but loading thaws it
            layer.requires_grad_(False)
        if name.endswith("feature_extractor"):  # as every recipe for wav2vec2 has it
            layer.requires_grad_(False)
    return module


def call(module, batch):
    """Return the main output, and what the config adds to a loss."""
    extra = {"interpolate_pos_encoding": True} if module.config.model_type == "vit" else {}
    if isinstance(module, peft.PeftModelForQuestionAnswering):  # which does not pass token_type_ids on
        module = module.get_base_model()
    results = module(**{name: torch.tensor(array) for name, array in batch.items()}, **extra)
    auxiliary = module.config.router_aux_loss_coef * results.aux_loss if "aux_loss" in results else 0
    if "start_logits" in results:  # its other output differs only in the head's row
        return results.start_logits, auxiliary
    return results.logits if "logits" in results else results.last_hidden_state, auxiliary


def infer(module, batch):
    return call(module.eval(), batch)[0].detach().numpy()


def greedy_tokens(module, prompt):
    settings = {"do_sample": False, "max_new_tokens": tiny.NEW_TOKENS, "decoder_start_token_id": 2}
    module.generation_config = hf.GenerationConfig(**settings)
    ids = torch.tensor([prompt])
    if "roberta" in module.config.model_type:  # `generate` would count positions from zero, as its forward does not
        for _ in range(tiny.NEW_TOKENS):
            ids = torch.cat([ids, module.eval()(ids).logits[:, -1:].argmax(2)], 1)
        return ids[0, -tiny.NEW_TOKENS :].tolist()
    return module.eval().generate(ids, attention_mask=torch.ones_like(ids))[0, -tiny.NEW_TOKENS :].tolist()


def run(model, batch):
    return bd.Runner(model).run(batch)[next(iter(model.outputs))]


def train(module, batch, direction):
    optimizer = torch.optim.SGD(module.parameters(), tiny.RATE)
    for _ in range(tiny.STEPS):
        optimizer.zero_grad()
        output, auxiliary = call(module.train(), batch)
        ((output * torch.tensor(direction)).sum() + auxiliary).backward()
        optimizer.step()


def tuned(model, batch, direction):
    trainer = tiny.trainer_for(model, direction)
    for _ in range(tiny.STEPS):
        trainer.step(batch)
    return trainer


def stored(module, folder):
    module.save_pretrained(folder)
    arrays = load_file(folder / "model.safetensors")
    for new, old in {"timm_model.": "", WEIGHT_NORM + "0": "weight_g", WEIGHT_NORM + "1": "weight_v"}.items():
        arrays = {name.replace(new, old): each for name, each in arrays.items()}
    return arrays


def compare(name, folder):
    """The relative errors, and what to record."""
    config, kind = CASES[name], getattr(hf, name.split()[0])
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {key: each.shape for key, each in stored(kind(hf.AutoConfig.from_pretrained(folder)), folder).items()}
    if name.endswith("Generation gated"):  # as Flan-T5's, which transformers reads but no longer makes
        shapes["lm_head.weight"] = shapes["shared.weight"]
    before = tiny.write_checkpoint(folder, config, shapes)
    module, model = opened(kind, folder), bd.load(folder)
    batch = tiny.batch_for(config, model.inputs)
    expected = infer(module, batch)
    direction = tiny.direction_for(batch, expected.shape)

    def off(found, wanted):
        return error(found[direction != 0], wanted[direction != 0])

    module.save_pretrained(folder / "new")
    errors = {
        "output": off(run(model, batch), expected),
        "new config": off(run(bd.load(folder / "new"), batch), expected),
    }
    facts = {"config": config, "shapes": shapes}
    if model.head_kind in ("causal-lm", "seq2seq-lm"):
        prompts = tiny.prompts_in(batch)
        facts["tokens"] = [greedy_tokens(module, prompt) for prompt in prompts]
        errors["tokens"] = float(tiny.greedy_tokens(model, prompts, start=2) != facts["tokens"])
    trainer = tuned(model, batch, direction)
    trainer.export(folder / "ours", format="transformers")
    ours = load_file(folder / "ours/model.safetensors")
    train(module, batch, direction)
    after, wanted = stored(module, folder / "after"), infer(module, batch)
    names = [key for key in shapes if "tracked" not in key and np.any([after[key], ours[key]] != before[key])]
    changes = {key: after[key] - before[key] for key in names}
    floor = max(map(np.linalg.norm, changes.values())) / 100  # a key's bias has only rounding for a gradient
    errors["steps"] = max(
        np.linalg.norm(ours[key] - after[key]) / max(np.linalg.norm(each), floor) for key, each in changes.items()
    )
    errors["transformers"] = max(
        off(infer(opened(kind, folder / "ours"), batch), wanted), off(run(bd.load(folder / "ours"), batch), wanted)
    )
    trainer.export(folder / "ours.onnx")
    errors["onnxruntime"] = off(onnxruntime.InferenceSession(folder / "ours.onnx").run(None, batch)[0], wanted)
    if not re.search("ResNet|Timm|Dinov2.* gated", name):
        errors |= compare_adapters(kind, folder, batch, direction, off)
    sketches = np.float32([tiny.sketch(key, each) for key, each in changes.items()])
    return errors, (facts | {"changed": names}, expected, sketches)


def compare_adapters(kind, folder, batch, direction, off, dora=False):
    trainer = tuned(bd.lora(bd.load(folder), rank=2, alpha=6, dora=dora), batch, direction)
    trainer.export(folder / "adapter", format="peft")
    wanted = next(each for name, each in trainer.evaluate(batch).items() if name != "loss")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        theirs = peft.PeftModel.from_pretrained(opened(kind, folder), folder / "adapter")
    errors = {"to PEFT": max(off(infer(theirs, batch), wanted), off(run(bd.load(folder / "adapter"), batch), wanted))}
    settings = {"r": 3, "lora_alpha": 5, "use_rslora": True, "init_lora_weights": False, "lora_dropout": 0.1}
    task_type = json.loads((folder / "adapter/adapter_config.json").read_text())["task_type"]
    module = opened(kind, folder)
    layers = (name for name, each in module.named_modules() if type(each).__name__ in ("Linear", "Conv1D"))
    targets = [name for name in layers if re.search(r"\.\d+\.", name) and not re.search("vision|visual", name)]
    if bare := [
        name
        for name, _ in module.named_parameters()
        if re.search(r"experts\.\w+_proj$|(gate|router)\.weight$", name) and name.removesuffix(".weight") not in targets
    ]:
        settings |= {"target_parameters": bare, "lora_dropout": 0}
    theirs = peft.get_peft_model(module, peft.LoraConfig(task_type, target_modules=targets, use_dora=dora, **settings))
    theirs.save_pretrained(folder / "theirs")
    errors["from PEFT"] = off(run(bd.load(folder / "theirs"), batch), infer(theirs, batch))
    if not dora and not bare:
        with_dora = compare_adapters(kind, folder, batch, direction, off, dora=True)
        errors |= {f"DoRA {name}": error for name, error in with_dora.items()}
    return errors


def compare_real(name):
    model, module = (
        bd.load(f"hf://{name}/model.safetensors"),
        getattr(hf, REAL[name]).from_pretrained(name, dtype=torch.float32),
    )
    if "pixel_values" in model.inputs:
        batch = {"pixel_values": np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)}
        return {"output": error(run(model, batch), infer(module, batch))}
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = tokenizer(
        ["Ada Lovelace wrote the first program, in London. " * 15, "A dull film."], padding=True, return_tensors="np"
    )
    batch = {key: given["input_ids" if key == "decoder_input_ids" else key] for key in model.inputs}
    found, expected = run(model, batch), infer(module, batch)
    real = batch["attention_mask"] != 0 if found.ndim == 3 else ...
    return {"output": error(found[real], expected[real])}


def record(records):
    """Write those cases' answers, and keep the earlier answers of the others."""
    cases = {name: case for name, case in tiny.recorded().items() if name in CASES}
    cases |= {
        name: facts | {"output": output, "changes": changes} for name, (facts, output, changes) in records.items()
    }
    arrays = {f"{name} {key}": case[key] for name, case in cases.items() for key in ("output", "changes")}
    described = {name: {key: case[key] for key in case.keys() - {"output", "changes"}} for name, case in cases.items()}
    np.savez_compressed(
        tiny.RECORDED, cases=np.frombuffer(json.dumps(described, sort_keys=True).encode(), np.uint8), **arrays
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names to compare; by default all")
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    names = [
        each for each in (REAL if arguments.real else CASES) if any(part in each for part in arguments.names or [""])
    ]
    if not importlib.util.find_spec("timm"):
        print("timm is not installed, so its models are left out.")
        names = [each for each in names if not each.lower().startswith("timm")]
    records, failed = {}, 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                errors, records[name] = (compare_real(name), None) if arguments.real else compare(name, Path(folder))
                holds, shown = (
                    all(each < TOLERANCE for each in errors.values()),
                    [f"{key} {each:.0e}" for key, each in errors.items()],
                )
            except Exception as failure:
                holds, shown = False, [repr(failure)[:500]]
        failed += not holds
        print(f"{'ok  ' if holds else 'FAIL'} {name}: {', '.join(shown)}", flush=True)
    print(f"{len(names) - failed} of {len(names)} hold, with transformers {hf.__version__} and PEFT {peft.__version__}")
    if arguments.record and not failed and not arguments.real:
        record(records)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
