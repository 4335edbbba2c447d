"""The benchmark's models. Each exists as a PyTorch module and as an ONNX file with the same weights."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from random_models import write_random_model

FOLDER = Path(__file__).parent.parent / "build" / "benchmarks"
RATE = 1e-4
SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANKS = {"lora": 8, "lora-long": 8, "qwen3": 16, "hybrid": 16, "experts": 16}
TOKENS = {"minilm": (8, 128), "gpt2": (4, 128), "lora": (2, 256), "lora-long": (1, 2048), "qwen3": (1, 512)}
TOKENS |= {"hybrid": (1, 512), "experts": (1, 512)}
#: Eight layers with random weights. The vocabulary is small, so that the layers and not the head take the time.
EIGHT_LAYERS = {"num_hidden_layers": 8, "hidden_size": 1024, "vocab_size": 32768, "tie_word_embeddings": True}
RANDOM_CONFIGS = {
    "hybrid": EIGHT_LAYERS  # those of Qwen3.5-0.8B
    | {"model_type": "qwen3_5_text", "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    | {"linear_num_value_heads": 16},
    "experts": EIGHT_LAYERS  # Qwen3-MoE's, in the sizes of Granite 3.1 1B-A400M
    | {"model_type": "qwen3_moe", "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True},
}


@dataclass
class Workload:
    name: str
    title: str
    steps_per_turn: int = 1  # a turn must be long enough to time
    races_torch_compile: bool = field(default=True, kw_only=True)

    @property
    def path(self):
        return FOLDER / (self.name if self.name in LORA_RANKS else f"{self.name}.onnx")

    def batch(self, step):
        random = np.random.default_rng(step)
        if self.name == "mlp":
            return {"x": random.normal(size=(32, 784)).astype(np.float32), "labels": random.integers(10, size=32)}
        if self.name == "resnet":
            return {
                "x": random.normal(size=(8, 3, 224, 224)).astype(np.float32),
                "labels": random.integers(1000, size=8),
            }
        ids = random.integers(1000, 30000, TOKENS[self.name])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self.name == "minilm":
            return inputs | {"token_type_ids": np.zeros_like(ids), "labels": random.integers(2, size=8)}
        return inputs | {"labels": random.integers(1000, 30000, ids.shape)}


@dataclass(kw_only=True)
class Family(Workload):
    """A module of families.py. It takes one array, of numbers or of tokens, and scores ten classes."""

    shape: tuple
    labelled_axes: tuple = (0,)  # of that array
    tokens: int = 0

    def batch(self, step):
        random = np.random.default_rng(step)
        x = random.integers(self.tokens, size=self.shape) if self.tokens else random.normal(size=self.shape).astype("f")
        return {"x": x, "labels": random.integers(10, size=[self.shape[axis] for axis in self.labelled_axes])}


PIXELS, POSITIONS = (0, 2, 3), (0, 1)
WORKLOADS = {
    each.name: each
    for each in (
        Workload("mlp", "MLP 784-256-128-10, batch 32", steps_per_turn=200),
        Workload("minilm", "MiniLM-L6 classifier, 8 x 128"),
        Workload("gpt2", "distilgpt2, tied head, 4 x 128"),
        Workload("resnet", "ResNet-18, training BatchNorm, 8 x 224 x 224"),
        Workload("lora", "LoRA on ten layers of SmolLM2-135M, 2 x 256"),
        # The other contenders together take about 19 GiB.
        Workload("qwen3", "LoRA of rank 16 on Qwen3-0.6B's shapes, 1 x 512", races_torch_compile=False),
        Workload("hybrid", "LoRA of rank 16 on eight Qwen3.5 layers, 1 x 512", races_torch_compile=False),
        Workload("experts", "LoRA of rank 16 on eight layers of 32 experts, 1 x 512", races_torch_compile=False),
        Family("unet", "U-Net, GroupNorm and SiLU, 4 x 128 x 128", shape=(4, 3, 128, 128), labelled_axes=PIXELS),
        Family("lstm", "Two-layer bidirectional LSTM of 256, 32 x 100", shape=(32, 100, 128), labelled_axes=POSITIONS),
    )
}
#: These run only when they are named, or with --search.
SEARCHED = {
    each.name: each
    for each in (
        Workload("lora-long", "LoRA on ten layers of SmolLM2-135M, 1 x 2,048"),
        Family("gru", "Two-layer GRU of 256, 32 x 100", shape=(32, 100, 128), labelled_axes=POSITIONS),
        Family("conv1d", "Dilated 1-D convolutions, 16 x 1,024", shape=(16, 4, 1024)),
        Family("conv3d", "3-D convolutions, InstanceNorm, 2 x 32 x 64 x 64", shape=(2, 1, 32, 64, 64)),
        Family("depthwise", "MobileNetV2's blocks, 16 x 128 x 128", shape=(16, 3, 128, 128)),
        Family("grouped", "ResNeXt's blocks, 32 groups, 8 x 128 x 128", shape=(8, 3, 128, 128)),
        Family("large-kernels", "ConvNeXt's blocks, 8 x 128 x 128", shape=(8, 3, 128, 128)),
        Family("small-images", "16 to 64 channels, 128 x 32 x 32", shape=(128, 3, 32, 32)),
        Family("transposed", "Transposed convolutions, 32 x 64 x 64", shape=(32, 3, 64, 64), labelled_axes=PIXELS),
        Family("windowed", "Swin's shifted windows, 8 x 112 x 112", shape=(8, 3, 112, 112)),
        Family("long", "Causal attention, 1 x 4,096", shape=(1, 4096), labelled_axes=POSITIONS, tokens=1000),
        Family("embeddings", "200,000 embeddings of 128, 512 x 26", shape=(512, 26), tokens=200_000),
        Family("one-row", "A decoder of 512, 1 x 16", 4, shape=(1, 16), labelled_axes=POSITIONS, tokens=1000),
        Family("powers", "MLP of 2,048, batch 512", shape=(512, 2048)),
    )
}
KNOWN = WORKLOADS | SEARCHED


def head_weights():
    return np.random.default_rng(0).normal(0, 0.02, (2, 384)).astype(np.float32), np.zeros(2, np.float32)


def ten_layers():
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(SMALL_LLAMA, num_hidden_layers=10, use_cache=False, dtype="float32")


def torch_module(name, base_dtype="float32"):
    import torch
    from families import MODULES
    from torch import nn

    class Classifier(nn.Module):
        def __init__(self):
            from transformers import BertModel

            super().__init__()
            options = {"add_pooling_layer": False, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            self.encoder = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **options)
            self.head = nn.Linear(384, 2)
            self.head.weight.data, self.head.bias.data = map(torch.from_numpy, head_weights())

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.head(self.encoder(input_ids, attention_mask, token_type_ids).last_hidden_state[:, 0])

    class LanguageModel(nn.Module):
        def __init__(self):
            from peft import LoraConfig, get_peft_model
            from transformers import AutoModelForCausalLM, GPT2LMHeadModel

            super().__init__()
            if rank := LORA_RANKS.get(name):
                base = AutoModelForCausalLM.from_pretrained(KNOWN[name].path, use_cache=False, dtype=base_dtype)
                targets = {"target_modules": "all-linear"}
                if name == "experts":  # as in Benday, the routers stay as they are
                    targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
                    targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
                self.model = get_peft_model(base, LoraConfig(r=rank, lora_alpha=2 * rank, **targets))
                return
            options = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
            self.model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **options)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask).logits

    def normalized(inputs, outputs, size, stride):
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.first, self.second = normalized(inputs, outputs, 3, stride), normalized(outputs, outputs, 3, 1)
            self.shortcut = normalized(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()

    torch.manual_seed(0)
    if name in MODULES:
        return MODULES[name]()
    if name == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    if name == "resnet":
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
        return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    return (Classifier if name == "minilm" else LanguageModel)().train()


def write_onnx(workload):
    """MiniLM is the hub's own file with a head added, and LoRA's base a checkpoint. PyTorch exports the others."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    if workload.name == "qwen3":
        write_random_model("qwen3-0.6b", workload.path)
        return
    if workload.name in RANDOM_CONFIGS:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        config = AutoConfig.for_model(**RANDOM_CONFIGS[workload.name])
        AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(workload.path)
        return
    if workload.name in LORA_RANKS:
        ten_layers().save_pretrained(workload.path)
        return
    if workload.name == "minilm":
        from huggingface_hub import hf_hub_download

        import benday as bd

        b = bd.Builder(bd.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
        head = map(b.parameter, ("head.weight", "head.bias"), head_weights())
        first_token = b.op.Gather(b["last_hidden_state"], 0, axis=1)
        b.build(b.op.Gemm(first_token, *head, transB=1, name="logits")).save(workload.path)
        return
    import torch

    inputs = {name: torch.from_numpy(array) for name, array in workload.batch(0).items() if name != "labels"}
    axes = {name: {0: "batch", 1: "length"} if workload.name == "gpt2" else {0: "batch"} for name in inputs}
    torch.onnx.export(
        torch_module(workload.name),
        tuple(inputs.values()),
        workload.path,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes=axes,
        dynamo=False,
        training=torch.onnx.TrainingMode.EVAL if workload.name in ("mlp", "gpt2") else torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
    )


def ensure_exported(workload):
    if not workload.path.exists():
        subprocess.run([sys.executable, Path(__file__).with_name("contender.py"), "export", workload.name], check=True)
