"""IBM's Granite with a mixture of experts for a feed-forward layer."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from benday import nn
from benday.models.architectures.granite import Granite
from benday.models.architectures.llama import LlamaAttention, LlamaModel, LlamaSettings
from benday.models.gguf.layout import experts_in_gguf
from benday.models.pretrained.expert_files import ExpertFiles
from benday.models.pretrained.experts import ExpertSettings, SparseMoeBlock
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout
from benday.nn.sequences.rope import Rotation


class GraniteMoeLayer(nn.Module):
    def __init__(
        self, settings: LlamaSettings, layer_type: str, experts: ExpertSettings, residual_scale: float
    ) -> None:
        self.input_layernorm = settings.norm(settings.hidden_size)
        self.self_attn = LlamaAttention(settings, layer_type)
        self.post_attention_layernorm = settings.norm(settings.hidden_size)
        self.block_sparse_moe = SparseMoeBlock(experts, router_name="router")
        self.residual_scale = residual_scale

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, layout, cache) * self.residual_scale
        return x + self.block_sparse_moe(self.post_attention_layernorm(x)) * self.residual_scale


class GraniteMoe(Granite):
    """Builds Granite MoE from a config."""

    model_types: ClassVar = {"granitemoe": "GraniteMoe"}
    defaults: ClassVar = {
        **Granite.defaults,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "router_aux_loss_coef": 0.001,
    }
    expert_files = ExpertFiles(
        file_names={
            "router.weight": "router.layer.weight",
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
        }
    )
    gguf: ClassVar = replace(
        Granite.gguf,
        name="granitemoe",
        modules={**Granite.gguf.modules, **experts_in_gguf("model.layers.{}.block_sparse_moe", "router")},
        settings={
            **Granite.gguf.settings,
            "num_local_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
        },
    )

    def backbone(self) -> LlamaModel:
        config, settings = self.config, self.settings()
        experts = ExpertSettings(
            count=config["num_local_experts"],
            per_token=config["num_experts_per_tok"],
            hidden_size=settings.hidden_size,
            intermediate_size=settings.intermediate_size,
            activation=settings.activation,
        )
        layer = partial(GraniteMoeLayer, experts=experts, residual_scale=float(config["residual_multiplier"]))
        return LlamaModel(settings, layer)
