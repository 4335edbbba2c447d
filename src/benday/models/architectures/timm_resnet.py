"""timm's ResNets and ResNeXts. Their configs give only a name, which stands for the settings."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from benday import nn
from benday.ir.types import Array
from benday.models.adapters import ArrayOf
from benday.models.pretrained.architecture import ImageArchitecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import (
    WithBackbone,
)
from benday.models.pretrained.layers import (
    Backbone,
    LabelLayer,
    dropout,
)
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.module import UNNAMED
from benday.nn.sequences.layout import SequenceLayout

NAME = re.compile(
    r"(?P<wide>wide_)?resne(?:t|xt)(?P<depth>\d+)(?P<variant>[cdst]?)(?(wide)_2)(?:_(?P<groups>\d+)x(?P<base>\d+)d)?"
)
#: The blocks of each stage. The shallow ones have no bottleneck.
BASIC = {"10": [1, 1, 1, 1], "18": [2, 2, 2, 2], "34": [3, 4, 6, 3]}
DEPTHS = BASIC | {"14": [1, 1, 1, 1], "26": [2, 2, 2, 2], "50": [3, 4, 6, 3], "101": [3, 4, 23, 3]}
DEPTHS |= {"152": [3, 8, 36, 3], "200": [3, 24, 36, 3]}
DEEP_STEM = {"stem_width": 32, "stem_type": "deep"}
VARIANTS: dict[str, dict[str, Any]] = {
    "": {"stem_width": 64, "stem_type": ""},
    "c": DEEP_STEM,
    "d": DEEP_STEM | {"avg_down": True},
    "s": DEEP_STEM | {"stem_width": 64},
    "t": DEEP_STEM | {"stem_type": "deep_tiered", "avg_down": True},
}
PLAIN = {"channels": [64, 128, 256, 512], "avg_down": False, "drop_rate": 0.0, "num_classes": 1000}


def _conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Return a convolution that keeps the image's size, but for the stride."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


class TimmBlock(nn.Module):
    def __init__(self, settings: Config, in_channels: int, planes: int, stride: int) -> None:
        self.has_bottleneck = settings["has_bottleneck"]
        self.out_channels = out_channels = 4 * planes if self.has_bottleneck else planes
        if self.has_bottleneck:
            groups = settings["cardinality"]
            width = planes * settings["base_width"] // 64 * groups
            self.conv1, self.bn1 = _conv(in_channels, width, 1), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = _conv(width, width, 3, stride, groups), nn.BatchNorm2d(width)
            self.conv3, self.bn3 = _conv(width, out_channels, 1), nn.BatchNorm2d(out_channels)
        else:
            self.conv1, self.bn1 = _conv(in_channels, planes, 3, stride), nn.BatchNorm2d(planes)
            self.conv2, self.bn2 = _conv(planes, planes, 3), nn.BatchNorm2d(planes)

        self.downsample: nn.Module = nn.Identity()
        if (in_channels != out_channels or stride != 1) and settings["avg_down"]:
            pool = nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False) if stride > 1 else nn.Identity()
            self.downsample = nn.Sequential(pool, _conv(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels))
        elif in_channels != out_channels or stride != 1:
            self.downsample = nn.Sequential(_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        result = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.has_bottleneck:
            result = self.bn3(self.conv3(result.relu()))
        return (result + self.downsample(x)).relu()


class TimmResNetModel(Backbone):
    def __init__(self, settings: Config, layers: Callable[[int], range]) -> None:
        width = settings["stem_width"]
        if settings["stem_type"]:
            first, channels = 3 * (width // 4) if settings["stem_type"] == "deep_tiered" else width, 2 * width
            self.conv1: nn.Module = nn.Sequential(
                *(_conv(settings["in_chans"], first, 3, 2), nn.BatchNorm2d(first), nn.ReLU()),
                *(_conv(first, width, 3), nn.BatchNorm2d(width), nn.ReLU()),
                _conv(width, channels, 3),
            )
        else:
            self.conv1, channels = _conv(settings["in_chans"], 64, 7, 2), 64
        self.bn1, self.stage_names = nn.BatchNorm2d(channels), []
        for stage, (planes, depth) in enumerate(zip(settings["channels"], settings["layers"], strict=True)):
            blocks = nn.Sequential()
            for number in layers(depth):
                block = TimmBlock(settings, channels, planes, stride=2 if stage and not number else 1)
                channels = block.out_channels
                blocks.append(block)
            self.stage_names.append(f"layer{stage + 1}")
            self.add_module(self.stage_names[-1], blocks)
        self.hidden_size = channels

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(pixel_values)).relu(), 3, 2, 1)
        for name in self.stage_names:
            x = getattr(self, name)(x)
        return x

    def pool(self, hidden: Tensor, layout: SequenceLayout | None) -> Tensor:
        return F.adaptive_avg_pool2d(hidden, 1).flatten(1)


class TimmClassifier(WithBackbone):
    def __init__(self, backbone: Backbone, dropout: nn.Dropout, fc: LabelLayer) -> None:
        super().__init__(UNNAMED, backbone)
        self.dropout, self.fc = dropout, fc

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.fc(self.dropout(self.backbone.pool(self.backbone(pixel_values), None)))


class TimmResNet(ImageArchitecture):
    """Builds timm's ResNets from a config."""

    model_types: ClassVar = {"timm_wrapper": "TimmWrapper"}
    prefix = "timm_model"
    defaults: ClassVar = {"architecture": "", "pretrained_cfg": {}, "model_args": {}}

    @classmethod
    def check(cls, config: Config) -> None:
        cls.settings_of(config)

    @staticmethod
    def settings_of(config: Config) -> Config:
        """Return the settings as the arguments of timm's class."""
        if not (name := NAME.fullmatch(config["architecture"])) or name["depth"] not in DEPTHS:
            raise config.refusal("architecture")
        config.require("global_pool", "avg")
        named = PLAIN | VARIANTS[name["variant"]] | {"layers": DEPTHS[name["depth"]]}
        named |= {"cardinality": int(name["groups"] or 1), "base_width": int(name["base"] or 64 << bool(name["wide"]))}
        named |= {"in_chans": config.get("pretrained_cfg", {}).get("input_size", [3])[0]}
        given = Config(config.get("model_args", {}), named | {"has_bottleneck": name["depth"] not in BASIC})
        for key in config.get("model_args", {}).keys() - named.keys():
            raise given.refusal(key)
        given.require("stem_type", "", "deep", "deep_tiered")
        return given

    @property
    def channels(self) -> int:
        return int(self.settings_of(self.config)["in_chans"])

    def backbone(self) -> Backbone:
        return TimmResNetModel(self.settings_of(self.config), self.config.layers)

    @property
    def label_count(self) -> int:
        return int(self.config.get("num_classes", self.settings_of(self.config)["num_classes"]))

    def for_image_classification(self) -> nn.Module:
        backbone, probability = self.backbone(), self.settings_of(self.config)["drop_rate"]
        return TimmClassifier(backbone, dropout(probability), self.label_layer(backbone.hidden_size))

    @classmethod
    def with_labels(cls, config: Mapping[str, Any], labels: list[str]) -> dict[str, Any]:
        """timm's way. It takes the number from `pretrained_cfg` to be that of the stored head."""
        count = {"num_classes": len(labels)}
        stale = ("id2label", "label2id", "label_names", "label_descriptions", "label_offset", "num_classes")
        outer, inner, given = (
            {key: value for key, value in section.items() if key not in stale}
            for section in (config, config.get("pretrained_cfg") or {}, config.get("model_args") or {})
        )
        return outer | count | {"label_names": labels, "pretrained_cfg": inner | count, "model_args": given}

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: ArrayOf
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        given = config.get("pretrained_cfg") or {}
        shape = [given.get("input_size", [3])[0], *size]
        sized = given if given.get("input_size") == shape else given | {"input_size": shape, "test_input_size": shape}
        return {**config, "pretrained_cfg": sized}, {}
