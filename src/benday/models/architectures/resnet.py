"""transformers' ResNet."""

from typing import ClassVar

from benday import nn
from benday.models.pretrained.architecture import ImageArchitecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import WithBackbone
from benday.models.pretrained.layers import Backbone, LabelLayer, activation
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout


class ResNetConvLayer(nn.Module):
    """It keeps the image's size, but for the stride."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        self.convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))


class ResNetBlock(nn.Module):
    def __init__(self, config: Config, in_channels: int, out_channels: int, stride: int) -> None:
        if config["layer_type"] == "bottleneck":
            inner = out_channels // 4
            first_stride, second_stride = (stride, 1) if config["downsample_in_bottleneck"] else (1, stride)
            layers = [
                ResNetConvLayer(in_channels, inner, 1, first_stride),
                ResNetConvLayer(inner, inner, 3, second_stride),
                ResNetConvLayer(inner, out_channels, 1),
            ]
        else:
            layers = [
                ResNetConvLayer(in_channels, out_channels, 3, stride),
                ResNetConvLayer(out_channels, out_channels, 3),
            ]
        self.layer, self.activation = nn.ModuleList(layers), activation(config["hidden_act"])
        changes_shape = in_channels != out_channels or stride != 1
        self.shortcut = ResNetConvLayer(in_channels, out_channels, 1, stride) if changes_shape else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        first, *others = self.layer
        result = first(x)
        for layer in others:  # transformers has ReLU between them, whatever the config says
            result = layer(result.relu())
        return self.activation(result + self.shortcut(x))


class ResNetModel(Backbone):
    def __init__(self, config: Config) -> None:
        channels, self.activation = config["embedding_size"], activation(config["hidden_act"])
        self.embedder = nn.Sequential({"embedder": ResNetConvLayer(config["num_channels"], channels, 7, 2)})
        stages = nn.Sequential()
        for stage, (width, depth) in enumerate(zip(config["hidden_sizes"], config["depths"], strict=True)):
            blocks, stride = nn.Sequential(), 2 if stage or config["downsample_in_first_stage"] else 1
            for block in config.layers(depth):
                blocks.append(ResNetBlock(config, channels, width, 1 if block else stride))
                channels = width
            stages.append(nn.Sequential({"layers": blocks}))
        self.encoder, self.hidden_size = nn.Sequential({"stages": stages}), channels

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.encoder(F.max_pool2d(self.activation(self.embedder(pixel_values)), 3, 2, 1))

    def pool(self, hidden: Tensor, layout: SequenceLayout | None = None) -> Tensor:
        return F.adaptive_avg_pool2d(hidden, 1)


class ResNetClassifier(WithBackbone):
    def __init__(self, prefix: str, backbone: Backbone, classifier: LabelLayer) -> None:
        super().__init__(prefix, backbone)
        self.classifier = nn.Sequential(nn.Flatten(), classifier)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.classifier(self.backbone.pool(self.backbone(pixel_values), None))


class ResNet(ImageArchitecture):
    """Builds transformers' ResNet from a config."""

    model_types: ClassVar = {"resnet": "ResNet"}
    prefix = "resnet"
    defaults: ClassVar = {
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }

    def backbone(self) -> Backbone:
        self.config.require("layer_type", "basic", "bottleneck")
        return ResNetModel(self.config)

    def for_image_classification(self) -> nn.Module:
        backbone = self.backbone()
        return ResNetClassifier(self.prefix, backbone, self.label_layer(backbone.hidden_size))
