"""timm's ResNets and ResNeXts. Their configs give only a name, which stands for the settings."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from benday.ir.types import Array, Shape
from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config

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


class TimmResNet(Architecture):
    model_types: ClassVar = {"timm_wrapper": "TimmWrapper"}
    prefix = "timm_model"
    defaults: ClassVar = {"architecture": "", "pretrained_cfg": {}, "model_args": {}}

    @classmethod
    def check(cls, config: Config) -> None:
        cls.settings_of(config)

    @staticmethod
    def settings_of(config: Config) -> Config:
        """As the arguments of timm's class."""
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

    @cached_property
    def settings(self) -> Config:
        return self.settings_of(self.config)

    def normalized(self, names: tuple[str, str], x: Symbol, shape: Shape, stride: int = 1, groups: int = 1) -> Symbol:
        return self.batch_norm(names[1], self.convolution(names[0], x, shape, stride, groups), shape[1])

    def stem(self) -> tuple[Symbol, int]:
        s, relu = self.settings, self.op.Relu
        x, width = self.pixels(s["in_chans"]), s["stem_width"]
        if not s["stem_type"]:
            return self.normalized(("conv1", "bn1"), x, (s["in_chans"], 64, 7), 2), 64
        first = 3 * (width // 4) if s["stem_type"] == "deep_tiered" else width
        x = relu(self.normalized(("conv1.0", "conv1.1"), x, (s["in_chans"], first, 3), 2))
        x = relu(self.normalized(("conv1.3", "conv1.4"), x, (first, width, 3)))
        return self.normalized(("conv1.6", "bn1"), x, (width, 2 * width, 3)), 2 * width

    def block(self, x: Symbol, inputs: int, planes: int, stride: int) -> tuple[Symbol, int]:
        s, y, outputs = self.settings, x, planes
        steps = [((inputs, planes, 3), stride, 1), ((planes, planes, 3), 1, 1)]
        if s["has_bottleneck"]:
            groups, width, outputs = s["cardinality"], planes * s["base_width"] // 64 * s["cardinality"], 4 * planes
            steps = [((inputs, width, 1), 1, 1), ((width, width, 3), stride, groups), ((width, outputs, 1), 1, 1)]
        for number, step in enumerate(steps, 1):
            y = self.normalized((f"conv{number}", f"bn{number}"), self.op.Relu(y) if number > 1 else y, *step)
        if (inputs != outputs or stride != 1) and s["avg_down"]:
            x = self.op.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1) if stride > 1 else x
            x = self.normalized(("downsample.1", "downsample.2"), x, (inputs, outputs, 1))
        elif inputs != outputs or stride != 1:
            x = self.normalized(("downsample.0", "downsample.1"), x, (inputs, outputs, 1), stride)
        return self.op.Relu(y + x), outputs

    def body(self) -> Symbol:
        x, self.width = self.stem()
        x = self.op.MaxPool(self.op.Relu(x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, (planes, depth) in enumerate(zip(self.settings["channels"], self.settings["layers"], strict=True)):
            for layer in range(depth):
                with self.inside(f"layer{stage + 1}.{layer}"):
                    x, self.width = self.block(x, self.width, planes, 2 if stage and not layer else 1)
        return x

    def other_outputs(self, hidden: Symbol) -> dict[str, Symbol]:
        return {"pooler_output": self.op.Flatten(self.op.GlobalAveragePool(hidden))}

    @property
    def label_count(self) -> int:
        return int(self.config.get("num_classes", self.settings["num_classes"]))

    def classify_image(self) -> Symbol:
        pooled = self.other_outputs(self.features(prefix=""))["pooler_output"]
        return self.label_scores("fc", self.dropout(pooled, self.settings["drop_rate"]), self.width)

    @classmethod
    def with_labels(cls, config: Mapping[str, Any], labels: list[str]) -> dict[str, Any]:
        """timm's way. It takes the number from `pretrained_cfg` to be that of the stored head."""
        count = {"num_classes": len(labels)}
        stale = ("id2label", "label2id", "label_names", "label_descriptions", "label_offset", "num_classes")
        outer, inner, given = (
            {key: value for key, value in each.items() if key not in stale}
            for each in (config, config.get("pretrained_cfg") or {}, config.get("model_args") or {})
        )
        return outer | count | {"label_names": labels, "pretrained_cfg": inner | count, "model_args": given}

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: Callable[[str], Array]
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        given = config.get("pretrained_cfg") or {}
        shape = [given.get("input_size", [3])[0], *size]
        sized = given if given.get("input_size") == shape else given | {"input_size": shape, "test_input_size": shape}
        return {**config, "pretrained_cfg": sized}, {}
