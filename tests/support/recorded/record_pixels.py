"""Records what transformers' image processors and timm's transforms make of one picture. Run it with both installed."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benday.data.processors.image_configs import FAMILIES

CHANGES = {
    "ConvNext, cropped": {"size": 224, "crop_pct": 0.9},
    "DeiT, older": {"size": 40, "crop_size": 33, "image_mean": [0.1, 0.2, 0.3]},
    "EfficientNet, offset": {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False, "resample": 0},
    "MobileViT, older": {"size": 288, "do_flip_channels": True, "resample": 2},
    "PoolFormer, oblong": {"size": {"height": 30, "width": 50}, "crop_size": {"height": 30, "width": 50}},
    "ViT, plain": {"size": {"height": 20, "width": 31}, "do_normalize": False, "do_rescale": False},
}
CASES = {
    case: {"image_processor_type": f"{case.split(',')[0]}ImageProcessor", **CHANGES.get(case, {})}
    for case in (*FAMILIES, *CHANGES)
}
TIMM_CASES = {
    "timm, defaults": {"num_classes": 2},
    "timm, odd margins": {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bilinear", "std": [0.5] * 3},
    "timm, squashed": {"input_size": [3, 32, 32], "crop_pct": 0.9, "crop_mode": "squash", "interpolation": "lanczos"},
    "timm, oblong": {"input_size": [3, 48, 24], "crop_pct": 0.95},
    "timm, bordered": {"input_size": [3, 32, 32], "crop_pct": 1.15},
}


def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 90, 3), np.uint8))


def sampled(pixels):
    rows, columns = (np.linspace(0, extent - 1, 7).astype(int) for extent in pixels.shape[1:])
    return pixels[:, rows][:, :, columns].astype(np.float32)


def main():
    import transformers
    from timm.data import create_transform, resolve_data_config

    found = {}
    for case, settings in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
            processor = getattr(transformers, f"{settings['image_processor_type']}Pil").from_pretrained(folder)
        pixels = processor(picture(), return_tensors="np")["pixel_values"][0]
        found |= {case: sampled(pixels), f"{case} shape": pixels.shape}
    for case, settings in TIMM_CASES.items():
        pixels = create_transform(**resolve_data_config(pretrained_cfg=settings))(picture()).numpy()
        found |= {case: sampled(pixels), f"{case} shape": pixels.shape}
    np.savez_compressed(Path(__file__).with_name("pixels.npz"), **found)


if __name__ == "__main__":
    main()
