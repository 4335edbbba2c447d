"""Tiny models of images and texts, with their processors, and images and conversations for them.

tests/support/oracles/vision.py gives transformers the same, and records its answers.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from support.checkpoints import random_for, write_checkpoint
from support.text_models import write_tokenizer

RECORDED = Path(__file__).parent / "recorded" / "vision.json"
SPECIALS = [
    *("<unk>", "<pad>", "<end>", "<turn>", "<image>", "<open>", "<close>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
#: Two line breaks are one token, as in Gemma's tokenizer, so the text around an image changes its tokens.
TOKENS = [*SPECIALS, *"abcdefghijklmnopqrstuvwxyz ?:\n", "\n\n"]
IMAGE_ID = TOKENS.index("<image>")
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
RATE, STEPS, NEW_TOKENS = 0.01, 2, 6

TEXT = {"vocab_size": len(TOKENS), "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 12}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 3}
ENCODER = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = ENCODER | {"image_size": 12, "patch_size": 2}
QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 16, "num_position_embeddings": 25}
ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
DELTA_NET = {f"linear_{name}": 4 for name in ("value_head_dim", "num_value_heads")}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "rms_norm_eps": 1e-2, "full_attention_interval": 2}
DELTA_NET |= {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
SPLITTING = {"size": {"longest_edge": 30}, "max_image_size": {"longest_edge": 12}}
NATIVE = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "merge_size": 2}
NATIVE |= {"size": {"shortest_edge": 64, "longest_edge": 600}}
#: For a narrower image, Pillow 13 makes its two passes in another order than older releases, and rounds differently.
TALL = (22, 30)
SQUARE = {"size": {"height": 12, "width": 12}}
QWEN_MARKER = "<open><image><close>"


def _chat_model(model_type, stem, text, vision, processor, marker, **more):
    config = {"model_type": model_type, "architectures": [f"{stem}ForConditionalGeneration"]}
    config |= {"text_config": TEXT | text, "vision_config": vision, **more}
    return {"config": config, "processor": processor, "marker": marker}


def _smolvlm(model_type, stem):
    processor = SPLITTING | {"image_processor_type": f"{stem}ImageProcessor"}
    ids = {"image_token_id": IMAGE_ID, "pad_token_id": 128_002}
    return _chat_model(model_type, stem, {"model_type": "llama"}, PATCHES, processor, "<image>", scale_factor=3, **ids)


def _qwen(model_type, stem, text, tower=None):
    vision = QWEN_TOWER | (tower or {})
    return _chat_model(model_type, stem, text, vision, NATIVE, QWEN_MARKER, image_token_id=IMAGE_ID)


CHAT_MODELS = {
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "gemma3": _chat_model(
        "gemma3",
        "Gemma3",
        {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5},
        PATCHES | {"vision_use_head": False},
        SQUARE | {"image_processor_type": "Gemma3ImageProcessor"},
        "<open>",
        mm_tokens_per_image=9,
        boi_token_index=5,
        eoi_token_index=6,
        image_token_index=IMAGE_ID,
    ),
    "qwen3_vl": _qwen("qwen3_vl", "Qwen3VL", {"rope_parameters": ROPE}, {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": _qwen("qwen3_5", "Qwen3_5", DELTA_NET),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "Qwen3_5Moe", DELTA_NET | EXPERTS),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM"),
}


def _dual_model(model_type, stem, processor, **more):
    text = ENCODER | {"vocab_size": len(TOKENS), "max_position_embeddings": 16, "eos_token_id": TOKENS.index("<close>")}
    config = {"model_type": model_type, "architectures": [f"{stem}Model"], "text_config": text}
    processor = processor | {"image_processor_type": f"{stem}ImageProcessor"}
    return {"config": config | {"vision_config": PATCHES, **more}, "processor": processor}


DUAL_MODELS = {
    "clip": _dual_model("clip", "CLIP", {"size": 12, "crop_size": 12}, projection_dim=10),
    "siglip": _dual_model("siglip", "Siglip", SQUARE),
}


def template_for(name):
    """That of `smolvlm` shows only lists of parts."""
    parts = (
        "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )
    parts = parts.replace("MARKER", CHAT_MODELS[name]["marker"])
    content = (
        parts if name == "smolvlm" else "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    turns = "{% for m in messages %}<turn>{{ m.role[0] + '\n' }}" + content + "<end>{% endfor %}"
    return turns + "{% if add_generation_prompt %}<turn>{{ 'a\n' }}{% endif %}"


@cache
def recorded():
    return json.loads(RECORDED.read_text())


def write_model(name, folder="m", shapes=None):
    case = (CHAT_MODELS | DUAL_MODELS)[name]
    write_checkpoint(folder, case["config"], shapes or recorded()[name]["shapes"])
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(TOKENS)}, "merges": [["\n", "\n"]]}
    template = "$A" if name in CHAT_MODELS else "<open> $A <close>"
    parts = {"model": model | {"unk_token": "<unk>"}, "pre_tokenizer": None, "decoder": {"type": "Fuse"}}
    write_tokenizer(Path(folder, "tokenizer.json"), TOKENS, SPECIALS, "<unk>", template, **parts)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "<end>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(case["processor"]))
    if name in CHAT_MODELS:
        Path(folder, "chat_template.jinja").write_text(template_for(name))
    return folder


def write_image(path, width, height, colour=None):
    """Noise, or a noisy field of one of the `COLOURS`."""
    pixels = random_for(Path(path).name).integers(0, 256, (height, width, 3))
    pixels = pixels // 8 + COLOURS[colour] if colour else pixels
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return str(path)


def user(*parts):
    """A part that ends in .png is an image."""
    content = [
        {"type": "image", "path": part} if part.endswith(".png") else {"type": "text", "text": part} for part in parts
    ]
    return {"role": "user", "content": content}


def answer(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def conversations():
    """One image, images in two turns with one of them twice, a long prompt, and no image."""
    sizes = {"wide.png": (41, 17), "tall.png": TALL, "small.png": (5, 6), "square.png": (22, 22)}
    wide, tall, small, square = (write_image(name, *size) for name, size in sizes.items())
    return [
        [user(wide, "what is it?"), answer("a line")],
        [user("this", tall, small), answer("two"), user("and\n", wide, "?"), answer("one more")],
        [user("so " * 80, square, "and", tall), answer("long")],
        [user("no image"), answer("none")],
    ]


def captions():
    sizes = [(41, 17), (7, 11), (12, 12), TALL]
    texts = ["a line", "two", "one more of it", "z"]
    return [{"image": write_image(f"{n}.png", *size), "text": texts[n]} for n, size in enumerate(sizes)]


def coloured(count, folder):
    """Return the path and the colour of each of so many images, which have many sizes."""
    colours = list(COLOURS) * count
    return [
        (write_image(f"{folder}/{folder}{n}.png", 8 + n % 7 * 3, 8 + n % 5 * 4, colours[n]), colours[n])
        for n in range(count)
    ]
