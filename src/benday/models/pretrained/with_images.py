"""From a multimodal model's text model to one that sees images, and to its vision tower as a model of its own."""

from dataclasses import replace

from benday.base.errors import ModelError
from benday.formats.pretrained import ImageInput
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.modules.traced import TracedModule
from benday.models.pretrained.building import with_head
from benday.models.pretrained.calls import tower_in
from benday.models.pretrained.registry import trusting
from benday.models.pretrained.vision import (
    VisionArchitecture,
    image_input_of,
    tower_tensors,
    vision_architectures,
    vision_of,
)
from benday.models.pretrained.weights import Weights
from benday.models.pretrained.writing import require_pretrained
from benday.nn.operations.sizes import concrete


def require_vision(model: Model) -> VisionArchitecture:
    with trusting("config.json"):
        vision = vision_of(model.pretrained)
    if vision is None:
        raise ModelError(
            f"Images need a vision-language model of the type {', '.join(sorted(vision_architectures()))}, loaded from "
            "its safetensors. Give one, or leave the images out."
        )
    return vision


def with_images(model: Model, image_input: ImageInput = "features") -> ModuleModel:
    """Return the model with inputs for images. One that has its tower among its modules keeps it there."""
    require_vision(model)
    model, source = require_pretrained(model)
    if image_input_of(source) in (image_input, "tiles"):
        return model
    assert source.towers is not None
    wanted = replace(source, towers=replace(source.towers, image_input=image_input))
    result = with_head(model, wanted, seed=None, keeps_labels=True)
    for key, value in model.metadata.items():
        result.set_metadata(key, value)
    return result


def tower_of(model: Model) -> ModuleModel:
    """Return the vision tower as a frozen model, with one output."""
    vision, (model, source) = require_vision(model), require_pretrained(model)
    assert source.towers is not None
    with trusting("config.json"):
        if image_input_of(source) == "tiles":
            tower = tower_in(model.to_module())
        else:
            tower, weights = vision.tower(), Weights(tower_tensors(source.towers), {}, "model", {})
            for name, parameter in tower.named_parameters():
                parameter.share(weights.take([name], concrete(parameter.shape), is_of_head=False))
        return ModuleModel(TracedModule(tower, vision.tower_inputs())).with_module(tower.requires_grad_(False))


def require_text_alone(model: Model, format: str) -> None:
    """Refuse a format that has no place for a vision tower."""
    if image_input_of(model.pretrained) != "none":
        raise ModelError(
            f"The format {format!r} has no place for a vision tower. Write the format 'transformers' or 'peft'. From "
            "such a folder, `benday export` converts the text model alone."
        )
