"""How PEFT names and shapes an adapter, which differs for experts and routers.

Those are bare parameters in transformers, so PEFT lists them as `target_parameters`. It wraps the module that has them
once for each, and the inner wrapper's tensors are under `base_layer`. The factors of all experts are joined along
their rank.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benday.base.errors import ModelError
from benday.ir.types import Array
from benday.models.adapters import Factors
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.building import weight_named
from benday.nn import Module
from benday.nn.layers.experts import Router

#: Before this version, PEFT took an expert's outputs for its inputs.
FIRST_VERSION_FOR_EXPERTS = (0, 19)


class Target(NamedTuple):
    """An adapter as PEFT has it."""

    name: str  # in its config
    in_file: str  # what the names of its tensors start with
    lora_a: Array
    lora_b: Array
    is_parameter: bool


def target_of(adapter: Factors, all_adapters: Sequence[Factors], layer: Module) -> Target:
    module, down, up = adapter.module, adapter.down, adapter.up
    if down.ndim == 2:
        is_router = isinstance(layer, Router)
        return Target(f"{module}.weight" if is_router else module, module, down.T, up.T, is_router)
    owner = module.rpartition(".")[0]
    is_inner = module.endswith("gate_up_proj") and any(other.module == f"{owner}.down_proj" for other in all_adapters)
    lora_a, lora_b = down.swapaxes(1, 2).reshape(-1, down.shape[1]), up.T.reshape(up.shape[2], -1)
    return Target(module, f"{owner}.base_layer" if is_inner else owner, lora_a, lora_b, is_parameter=True)


def read_target(
    in_file: str, lora_a: Array, lora_b: Array, model: ModuleModel, settings: Mapping[str, Any]
) -> tuple[str, Factors]:
    """Return the name that PEFT's config has for an adapter, and its factors with a scale of one."""
    owner = in_file.removesuffix(".base_layer")
    if weight_named(f"{owner.rpartition('.experts.')[0]}.experts.down_proj.weight", model):
        raise _in_old_form(in_file)
    if not (down_weight := weight_named(f"{owner}.down_proj.weight", model)) or down_weight not in model.expert_counts:
        is_parameter = any(
            f".{in_file}.weight".endswith(f".{name}") for name in settings.get("target_parameters") or ()
        )
        return f"{in_file}.weight" if is_parameter else in_file, Factors(in_file, lora_a.T, lora_b.T, 1)
    version = settings.get("peft_version")
    if version and tuple(map(int, version.split(".")[:2])) < FIRST_VERSION_FOR_EXPERTS:
        raise _in_old_form(in_file)
    experts, (rows, inputs) = model.expert_counts[down_weight], model.matrix(down_weight).shape
    is_down = (lora_a.shape[1], len(lora_b)) == (inputs, rows // experts)
    module = f"{owner}.down_proj" if is_down else f"{owner}.gate_up_proj"
    down, up = lora_a.reshape(experts, -1, lora_a.shape[1]).swapaxes(1, 2), lora_b.reshape(len(lora_b), -1, experts).T
    return module, Factors(module, down, up, 1)


def _in_old_form(module: str) -> ModelError:
    return ModelError(
        f"The adapter holds {module!r} as older versions of PEFT held experts, which Benday does not read. Merge it "
        "into its base with the version that wrote it, and give that model."
    )
