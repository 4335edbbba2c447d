"""Qwen3-MoE and Qwen3.5-MoE: their dense relatives with a mixture of experts for a feed-forward layer."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from benday import nn
from benday.models.architectures.llama import LlamaMLP, LlamaModel, LlamaSettings
from benday.models.architectures.qwen import Qwen3
from benday.models.architectures.qwen3_5 import Qwen3_5
from benday.models.gguf.layout import Settings, experts_in_gguf, unlike_llama_cpp, without
from benday.models.pretrained.config import Config
from benday.models.pretrained.expert_files import ExpertFiles
from benday.models.pretrained.experts import ExpertSettings, SparseMoeBlock
from benday.models.pretrained.rotary import FULL, SLIDING
from benday.nn import Tensor

EXPERT_DEFAULTS = {"num_experts_per_tok": 8, "output_router_logits": False, "router_aux_loss_coef": 0.001}
EXPERTS_IN_GGUF = experts_in_gguf("model.layers.{}.mlp", "gate")
EXPERT_SETTINGS_IN_GGUF = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


def _expert_count(config: Config) -> int:
    return int(config.get("num_local_experts", config["num_experts"]))


def _expert_settings(config: Config, settings: LlamaSettings, normalizes: bool) -> ExpertSettings:
    return ExpertSettings(
        count=_expert_count(config),
        per_token=config["num_experts_per_tok"],
        hidden_size=settings.hidden_size,
        intermediate_size=config["moe_intermediate_size"],
        activation=settings.activation,
        normalizes=normalizes,
    )


class Qwen3Moe(Qwen3):
    """Builds Qwen3-MoE from a config."""

    model_types: ClassVar = {"qwen3_moe": "Qwen3Moe"}
    defaults: ClassVar = {
        **Qwen3.defaults,
        **EXPERT_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
    expert_files = ExpertFiles(are_apart=True)
    gguf: ClassVar = replace(
        Qwen3.gguf,
        name="qwen3moe",
        modules={**Qwen3.gguf.modules, **EXPERTS_IN_GGUF},
        settings={**Qwen3.gguf.settings, **EXPERT_SETTINGS_IN_GGUF},
    )

    def layer_type(self, layer: int) -> str:
        return SLIDING if self.config["use_sliding_window"] and self.config["sliding_window"] else FULL

    def has_experts(self, layer: int) -> bool:
        return (
            layer not in self.config.get("mlp_only_layers", []) and not (layer + 1) % self.config["decoder_sparse_step"]
        )

    def backbone(self) -> LlamaModel:
        settings = self.settings()
        model, experts = LlamaModel(settings), _expert_settings(self.config, settings, self.config["norm_topk_prob"])
        for number, layer in enumerate(model.layers):
            if self.has_experts(number):
                layer.add_module("mlp", SparseMoeBlock(experts))
        return model

    def gguf_settings(self) -> dict[str, Any]:
        for key, implemented in {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}.items():
            if self.config.get(key, implemented) != implemented:
                raise unlike_llama_cpp(key, self.config[key])
        return super().gguf_settings() | {"expert_count": _expert_count(self.config)}

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        return super().config_from_gguf(settings, tensor_names) | {"norm_topk_prob": True}


class MoeBlockWithSharedExpert(SparseMoeBlock):
    """One more expert takes every token, with a gate of its own."""

    def __init__(self, experts: ExpertSettings, shared: LlamaSettings) -> None:
        super().__init__(experts)
        self.shared_expert = LlamaMLP(shared)
        self.shared_expert_gate = nn.Linear(shared.hidden_size, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)


class Qwen3_5Moe(Qwen3_5):
    """Builds the text model of Qwen3.5-MoE from a config."""

    model_types: ClassVar = {"qwen3_5_moe_text": "Qwen3_5MoeText"}
    multimodal_types: ClassVar = {"qwen3_5_moe": "qwen3_5_moe_text"}
    other_classes: ClassVar = {"Qwen3_5MoeForCausalLM": "causal-lm"}
    missing_heads = ("sequence-classification", "token-classification")
    defaults: ClassVar = {
        **Qwen3_5.defaults,
        **EXPERT_DEFAULTS,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    expert_files = ExpertFiles(are_apart=True)
    gguf: ClassVar = replace(
        Qwen3_5.gguf,
        name="qwen35moe",
        modules={
            **Qwen3_5.gguf.modules,
            **EXPERTS_IN_GGUF,
            "model.layers.{}.mlp.shared_expert.gate_proj": "blk.{}.ffn_gate_shexp",
            "model.layers.{}.mlp.shared_expert.up_proj": "blk.{}.ffn_up_shexp",
            "model.layers.{}.mlp.shared_expert.down_proj": "blk.{}.ffn_down_shexp",
            "model.layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
        },
        settings={
            **without(Qwen3_5.gguf.settings, "intermediate_size"),
            **EXPERT_SETTINGS_IN_GGUF,
            "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        },
        squeezed={**Qwen3_5.gguf.squeezed, "ffn_gate_inp_shexp": 0},
    )

    def backbone(self) -> LlamaModel:
        model, settings = super().backbone(), self.settings()
        experts = _expert_settings(self.config, settings, normalizes=True)
        shared = replace(settings, intermediate_size=self.config["shared_expert_intermediate_size"])
        for layer in model.layers:
            layer.add_module("mlp", MoeBlockWithSharedExpert(experts, shared))
        return model

    def gguf_settings(self) -> dict[str, Any]:
        return super().gguf_settings() | {"expert_count": _expert_count(self.config)}
