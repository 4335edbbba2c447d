"""Holds the models of images and texts to transformers: tokens, pixels, outputs, greedy tokens, two steps and adapters.

--record writes the answers that the tests hold Benday to, and --real compares SmolVLM and SigLIP from the hub instead.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers as hf
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

import benday as bd

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import vision
from support.checkpoints import sketch
from support.vision_jobs import changes_after_steps, first_batch, greedy_tokens, rows_in, tiles_in

TOLERANCE = 1e-3
SMOLVLM, SIGLIP = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/siglip-base-patch16-224"


def error(found, expected):
    return float(np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected))


def opened(kind, folder):
    eager = {"experts_implementation": "eager"} if "Moe" in kind.__name__ else {}
    module, facts = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **eager)
    assert not any(facts.values()), facts
    return module


def stored(module):
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        return load_file(Path(folder, "model.safetensors"))


def written(name, case):
    """Write the tiny model with the shapes that transformers gives it. Return its class and those."""
    kind = getattr(hf, case["config"]["architectures"][0])
    Path("config.json").write_text(json.dumps(case["config"]))
    shapes = {key: array.shape for key, array in stored(kind(hf.AutoConfig.from_pretrained("."))).items()}
    vision.write_model(name, shapes=shapes)
    return kind, shapes


def pillow_processor(folder):
    name = json.loads(Path(folder, "preprocessor_config.json").read_text())["image_processor_type"]
    return getattr(hf, f"{name}Pil").from_pretrained(folder)


def chat_processor(name, folder="m"):
    """The processors of videos need torchvision, so these are made without."""
    tokens = {"image_token": "<image>", "boi_token": "<open>", "eoi_token": "<close>"}
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    parts = {
        "image_processor": pillow_processor(folder),
        "tokenizer": tokenizer,
        "chat_template": tokenizer.chat_template,
    }
    with mock.patch.object(hf.ProcessorMixin, "check_argument_for_proper_class"):
        if name == "gemma3":
            return hf.Gemma3Processor(**parts, image_seq_length=9)
        return hf.Qwen3VLProcessor(**parts) if "qwen" in name else hf.Idefics3Processor(**parts, image_seq_len=4)


def processed(processor, messages, awaits_answer=False):
    text = processor.apply_chat_template(messages, add_generation_prompt=awaits_answer)
    paths = [part["path"] for message in messages for part in message["content"] if part["type"] == "image"]
    images = {"images": [[Image.open(path) for path in paths]]} if paths else {}
    return dict(processor(text=[text], **images, return_tensors="pt", add_special_tokens=False))


def as_tiles(pixels):
    """Return a processor's pixels as [tiles, 3, side, side]. Qwen's are patches, with each frame twice."""
    if pixels.ndim > 2:
        return pixels.reshape(-1, *pixels.shape[-3:]).numpy()
    return pixels.reshape(-1, 2, 2, 3, 2, 2, 2)[:, :, :, :, 0].permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, 4, 4).numpy()


def scored_logits(module, rows, labels):
    """Each conversation runs by itself, so that no padding can hide a fault."""
    by_row = (module(**inputs).logits[0] for inputs in rows)
    return torch.cat([logits[np.flatnonzero(own[1:] >= 0)] for logits, own in zip(by_row, labels, strict=True)])


def steps(module, loss_of):
    before, optimizer = stored(module), torch.optim.SGD(module.parameters(), vision.RATE)
    for _ in range(vision.STEPS):
        optimizer.zero_grad()
        loss_of(module.train()).backward()
        optimizer.step()
    return {name: array - before[name] for name, array in stored(module).items()}


def flat(arrays):
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def sketches(changes):
    return np.round([sketch(name, changes[name]) for name in sorted(changes)], 7).tolist()


def with_random_adapters(module):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv", "fc1"], init_lora_weights=False)
    return peft.get_peft_model(module, config).eval()


def compare_chat(name):
    kind, shapes = written(name, vision.CHAT_MODELS[name])
    processor, conversations, errors = chat_processor(name), vision.conversations(), {}
    rows, data = [processed(processor, own) for own in conversations], [{"messages": own} for own in conversations]
    job, batch = first_batch("m", data, task="chat", train_vision=True)
    ids, labels = [inputs["input_ids"][0].tolist() for inputs in rows], batch["labels"]
    assert rows_in(batch) == ids, (rows_in(batch)[0], ids[0])
    pixels = np.concatenate([as_tiles(inputs["pixel_values"]) for inputs in rows if "pixel_values" in inputs])
    errors["pixels"] = error(tiles_in(batch), pixels)

    def ours(model, batch):
        return bd.Runner(model).run(batch)["logits"][:, :-1][labels[:, 1:] >= 0]

    def loss_of(module):
        targets = torch.tensor(labels[:, 1:][labels[:, 1:] >= 0])
        return torch.nn.functional.cross_entropy(scored_logits(module, rows, labels), targets)

    module = opened(kind, "m")
    logits = scored_logits(module, rows, labels).detach().numpy()
    record = {"shapes": shapes, "ids": ids, "pixels": sketch("pixels", pixels), "logits": sketch("logits", logits)}
    errors["logits"] = error(ours(job.model, batch), logits)
    module.generation_config = hf.GenerationConfig(do_sample=False, max_new_tokens=vision.NEW_TOKENS)
    prompts = (processed(processor, own[:-1], awaits_answer=True) for own in conversations)
    record["greedy"] = [module.generate(**inputs)[0, -vision.NEW_TOKENS :].tolist() for inputs in prompts]
    errors["greedy"] = float(greedy_tokens("m", [own[:-1] for own in conversations]) != record["greedy"])

    for key, train_vision in (("frozen tower", False), ("whole", True)):
        module = opened(kind, "m")
        for weight_name, weight in module.named_parameters():
            weight.requires_grad = train_vision or any(part in weight_name for part in ("text_", "language_", "lm_"))
        changes = steps(module, loss_of)
        record[key] = sketches(changes)
        errors[key] = error(flat(changes_after_steps("m", data, task="chat", train_vision=train_vision)), flat(changes))
        errors[f"{key} written"] = error(loss_of(opened(kind, "stepped")).item(), bd.evaluate("stepped", data)["loss"])

        job = bd.prepare("m", data, task="chat", validation=data, lora=2, train_vision=train_vision)
        loss = bd.finetune(job, "adapter", steps=3, lr=0.03, format="peft", precision="float32")["validation"]["loss"]
        with warnings.catch_warnings(action="error"):
            adapted = peft.PeftModel.from_pretrained(opened(kind, "m"), "adapter")
        errors[f"{key} adapter"] = error(loss_of(adapted).item(), loss)

    (adapted := with_random_adapters(opened(kind, "m"))).save_pretrained("theirs")
    job, batch = first_batch("theirs", data, task="chat")
    errors["their adapter"] = error(ours(job.model, batch), scored_logits(adapted, rows, labels).detach().numpy())
    bd.export("theirs", "merged")
    errors["merged"] = error(loss_of(opened(kind, "merged")).item(), loss_of(adapted).item())
    return errors, record


def compare_dual(name):
    (kind, shapes), data = written(name, vision.DUAL_MODELS[name]), vision.captions()
    tokenizer, errors = hf.AutoTokenizer.from_pretrained("m"), {}
    padding = {"padding": "max_length", "max_length": 16} if name == "siglip" else {"padding": True}
    inputs = dict(tokenizer([row["text"] for row in data], return_tensors="pt", **padding))
    inputs |= pillow_processor("m")([Image.open(row["image"]) for row in data], return_tensors="pt")
    job, batch = first_batch("m", data)
    inputs = {key: inputs[key] for key in job.model.inputs}
    errors["inputs"] = max(error(batch[key], inputs[key].numpy()) for key in inputs)

    def loss_of(module):
        return module(**inputs, return_loss=True).loss

    module = opened(kind, "m")
    expected, found = module(**inputs), bd.Runner(job.model).run(batch)
    errors["outputs"] = max(error(found[key], expected[key].detach().numpy()) for key in found)
    record = {"shapes": shapes, "logits": expected.logits_per_image.tolist(), "loss": loss_of(module).item()}
    changes = steps(module, loss_of)
    record["whole"] = sketches(changes)
    errors["steps"] = error(flat(changes_after_steps("m", data)), flat(changes))
    errors["written"] = error(loss_of(opened(kind, "stepped")).item(), loss_of(module).item())
    job = bd.prepare("m", data, validation=data, lora=2)
    loss = bd.finetune(job, "adapter", steps=3, lr=0.03, format="peft", precision="float32")["validation"]["loss"]
    with warnings.catch_warnings(action="error"):
        errors["adapter"] = error(loss_of(peft.PeftModel.from_pretrained(opened(kind, "m"), "adapter")).item(), loss)
    (adapted := with_random_adapters(opened(kind, "m"))).save_pretrained("theirs")
    errors["their adapter"] = error(bd.evaluate("theirs", data)["loss"], loss_of(adapted).item())
    return errors, record


def drawing(path, size, colour):
    image = Image.new("RGB", size, "skyblue")
    ImageDraw.Draw(image).ellipse((size[0] // 6, size[1] // 5, size[0] // 2, size[1] * 2 // 3), fill=colour)
    image.save(path)
    return path


def compare_real():
    paths = [drawing("red.png", (640, 300), "red"), drawing("green.png", (200, 333), "green")]
    conversations = [[vision.user(path, "Describe image 12."), vision.answer("A circle.")] for path in paths]
    data, source = [{"messages": own} for own in conversations], SMOLVLM
    for is_tuned in (False, True):
        processor = hf.AutoProcessor.from_pretrained(source)
        module = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        module = peft.PeftModel.from_pretrained(module, source) if is_tuned else module
        model = bd.load(source if is_tuned else f"hf://{source}")
        for messages in conversations:
            job, batch = first_batch(model, [{"messages": messages}], task="chat")
            inputs, ids = processed(processor, messages), batch["input_ids"][0].tolist()
            logits = error(bd.Runner(job.model).run(batch)["logits"], module(**inputs).logits[:, : len(ids)].numpy())
            prompt = processed(processor, messages[:1], awaits_answer=True)
            new = module.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            texts = (
                processor.decode(new, skip_special_tokens=True).strip(),
                *bd.generate(model, messages[:1], max_new_tokens=24, exact=True),
            )
            same = ids == inputs["input_ids"][0, : len(ids)].tolist()
            print(f"SmolVLM, tuned {is_tuned}: {len(ids)} tokens are equal: {same}, logits {logits:.0e}, {texts}")
        if not is_tuned:
            job = bd.prepare(model, data, task="chat", lora=4, image_size=512, train_vision=True)
            bd.finetune(job, source := "adapter", steps=2, lr=1e-4, format="peft")

    texts, processor = ["A red circle.", "a green circle"], hf.AutoProcessor.from_pretrained(SIGLIP)
    inputs = processor(text=texts, images=list(map(Image.open, paths)), padding="max_length", return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(SIGLIP)(**inputs)
    for key, given in (("text_embeds", texts), ("image_embeds", paths)):
        print(f"SigLIP: {key} {error(bd.predict(f'hf://{SIGLIP}', given)['embeddings'], expected[key].numpy()):.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*vision.CHAT_MODELS, *vision.DUAL_MODELS])
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--real", action="store_true")
    arguments, records, worst = parser.parse_args(), {}, 0
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if arguments.real:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            return compare_real()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            errors, records[name] = (compare_chat if name in vision.CHAT_MODELS else compare_dual)(name)
        print(name, ", ".join(f"{key} {value:.0e}" for key, value in errors.items()), flush=True)
        worst = max(worst, *errors.values())
    if arguments.record:
        entries = (f"{json.dumps(name)}: {json.dumps(record, default=float)}" for name, record in records.items())
        vision.RECORDED.write_text("{\n" + ",\n".join(entries) + "\n}\n")
    return int(not worst < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
